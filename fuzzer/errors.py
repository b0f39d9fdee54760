"""The one exception that users see."""


class UsageError(Exception):
    """Bad input or a bad set-up. The command prints its text as one line, and exits with 2."""
