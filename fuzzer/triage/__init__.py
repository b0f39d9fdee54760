"""Confirm, shrink and explain a failure, knowing only: run this, and give me the outcome."""
