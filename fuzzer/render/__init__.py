"""Writes repro.py, report.md, the page and workarounds.py."""
