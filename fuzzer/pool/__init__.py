"""Starts, watches and ends workers, and runs programs through them."""
