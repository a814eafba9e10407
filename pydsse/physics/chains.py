"""The native recursions over time and over the feeder's tree, on NumPy arrays. csrc/chains/ describes each."""

from dataclasses import dataclass

import numpy as np

from pydsse.physics.native import extension, threads


def _dense(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float64)


@dataclass(frozen=True)
class Filtered:
    """Each step's prior from the earlier steps, in information form, and the belief after the last."""

    precision: np.ndarray
    vector: np.ndarray
    belief: tuple[np.ndarray, np.ndarray]  # a mean and a covariance
    log_likelihood: float


def filter_latent(
    correlation: np.ndarray,
    information: np.ndarray,
    vector: np.ndarray,
    jump_probability: float,
    belief: tuple[np.ndarray, np.ndarray] | None = None,
) -> Filtered:
    """`correlation` (steps, n) is each entry's with the step before. The next two are each step's evidence."""
    steps, size = correlation.shape
    mean, covariance = (np.zeros(size), np.eye(size)) if belief is None else map(np.copy, belief)
    precision, prior_vector = np.empty((steps, size, size)), np.empty((steps, size))
    log_likelihood = extension.filter_latent(
        correlation=_dense(correlation),
        information=_dense(information),
        information_vector=_dense(vector),
        jump_probability=jump_probability,
        precision=precision,
        vector=prior_vector,
        covariance=covariance,
        mean=mean,
    )
    return Filtered(precision, prior_vector, (mean, covariance), log_likelihood)


@dataclass(frozen=True)
class DeviceChain:
    """Each device's own deviation: a slow process and white noise, with `own` (devices, 3) between them.

    Evidence is (steps, 4, devices): the information of P and of Q, then their information vector.
    A Gaussian is (5, devices): the means of P and Q, then PP, PQ and QQ.
    """

    own: np.ndarray
    white: np.ndarray  # (devices,) a share
    memory: np.ndarray  # (devices,) hours
    jump_probability: float

    def stationary(self) -> np.ndarray:
        return np.vstack([np.zeros((2, len(self.own))), self.own.T * (1 - self.white)])

    def given_the_others(
        self, hours: np.ndarray, evidence: np.ndarray, belief: np.ndarray, smooths: bool, kept: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """A Gaussian for each step, from the earlier steps or from all others, and the belief after `kept` steps."""
        belief, result = np.array(belief, order="C"), np.empty((len(hours), 5, len(self.own)))
        self._run(hours, evidence, belief, smooths, kept, result, None)
        return result, belief

    def log_likelihood(self, hours: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        found = np.empty(len(self.own))
        self._run(hours, evidence, _dense(self.stationary()), False, 0, None, found)
        return found

    def _run(
        self,
        hours: np.ndarray,
        evidence: np.ndarray,
        belief: np.ndarray,
        smooths: bool,
        kept: int,
        result: np.ndarray | None,
        log_likelihood: np.ndarray | None,
    ) -> None:
        extension.smooth_devices(
            threads(),
            evidence=_dense(evidence),
            hours=_dense(hours),
            own=_dense(self.own.T),
            white=_dense(self.white),
            memory=_dense(self.memory),
            jump_probability=self.jump_probability,
            smooths=smooths,
            kept=kept,
            belief=belief,
            result=result,
            log_likelihood=log_likelihood,
        )


def smooth_discrete(
    likelihood: np.ndarray,
    renewal: np.ndarray,
    usual: np.ndarray,
    start: np.ndarray,
    moves: np.ndarray | None = None,
    smooths: bool = True,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each step's belief from the earlier steps, the likelihood of the later ones, and the log-likelihood of all.

    `likelihood` is (steps, states), and `moves` (3, steps, states) the probabilities of staying, rising and falling.
    """
    predicted, later = np.empty(likelihood.shape), np.ones(likelihood.shape)
    log_likelihood = extension.smooth_discrete(
        likelihood=_dense(likelihood),
        moves=None if moves is None else _dense(moves),
        renewal=_dense(renewal),
        usual=_dense(usual),
        start=_dense(start),
        predicted=predicted,
        later=later if smooths else None,
    )
    return predicted, later, log_likelihood


@dataclass(frozen=True)
class Walk:
    mean: np.ndarray  # of each node
    variance: np.ndarray
    increment_square: np.ndarray  # expected
    log_likelihood: float


def walk_tree(parent: np.ndarray, variance: np.ndarray, information: np.ndarray, vector: np.ndarray) -> Walk:
    """Each node is its `parent`, which is earlier or −1, plus an increment of this `variance`."""
    mean, left, square = np.empty((3, len(parent)))
    log_likelihood = extension.walk_tree(
        parent=parent,
        variance=_dense(variance),
        information=_dense(information),
        information_vector=_dense(vector),
        mean=mean,
        posterior_variance=left,
        increment_square=square,
    )
    return Walk(mean, left, square, log_likelihood)
