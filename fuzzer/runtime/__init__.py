"""The code that generated files carry copies of. It needs only torch."""
