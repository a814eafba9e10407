"""Users' files to Readings."""
