"""Channels, sensors, the measurement function, noise and gaps, and users' tables."""
