"""Fits, compares and words rules. Nothing here runs a program."""
