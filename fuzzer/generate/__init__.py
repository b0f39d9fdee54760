"""From strategies to an endless, fairly shared stream of valid programs."""
