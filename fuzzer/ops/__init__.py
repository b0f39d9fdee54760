"""Which callables may run, and the facts about each."""
