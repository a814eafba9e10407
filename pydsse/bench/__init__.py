"""Times pydsse beside its peers, in one run and on equal results."""
