"""The probabilistic estimator, and the interface that networks share with it."""
