"""One ordinary supervisor for each device of a Ray cluster, with one corpus."""
