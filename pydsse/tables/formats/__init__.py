"""The formats that readings come in."""
