"""Findings on disk, and the scripts and reports made from them."""
