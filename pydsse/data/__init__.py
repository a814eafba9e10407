"""Scenarios, and the datasets that are generated from them."""
