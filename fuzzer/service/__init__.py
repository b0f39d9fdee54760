"""Runs the fuzzer every night under systemd."""
