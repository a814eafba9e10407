"""Estimates as tables, files and a summary."""
