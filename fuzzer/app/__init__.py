"""Records the torch calls of a script that knows nothing of us."""
