"""Kirchhoff's law and the power flow: the only code that calls the extension."""
