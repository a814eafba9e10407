"""wls, bayes and the estimator of a bare feeder: three priors over one solver. See docs/estimator.md."""
