"""What is done with a model of any kind: train, store, estimate and evaluate."""
