"""Outputs that appear whole, and the stored formats."""
