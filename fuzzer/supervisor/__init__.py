"""The night's loop, which owns the findings, and the threads that work for it."""
