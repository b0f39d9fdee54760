"""Runs the fuzzer every night."""
