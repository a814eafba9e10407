"""Training: one loop for every network, and the entry point for every model."""
