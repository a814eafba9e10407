"""The papers' networks, with their training."""
