"""Scenarios, and the datasets that are simulated from them."""
