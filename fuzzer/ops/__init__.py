"""Which callables may run, how each is judged, and the code that reproducers share."""
