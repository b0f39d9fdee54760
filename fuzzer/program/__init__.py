"""Programs, outcomes and rules as plain data. Nothing here imports torch."""
