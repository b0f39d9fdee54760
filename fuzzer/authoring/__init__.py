"""Helps people write strategies. It runs torch on the CPU, in this process."""
