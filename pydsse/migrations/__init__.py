"""Brings what an earlier version stored up to the present format, in memory. The files are never changed."""
