"""Feeders as plain arrays, and the only code that talks to OpenDSS."""
