"""Corrections to a feeder from its own meters, their proof, and places for new meters."""
