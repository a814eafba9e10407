"""The lasting quantities that vary smoothly, and their prior, which is learned from the feeder as a whole."""

import numpy as np

from pydsse.calibration import beliefs
from pydsse.calibration.demand import Demand
from pydsse.calibration.impedances import Impedances
from pydsse.calibration.patches import Patches, Tree
from pydsse.calibration.regression import Regression, damped, inverse
from pydsse.estimator import assumptions as assumed
from pydsse.grid.feeder import Feeder

_SPREADS = {
    "primary": assumed.PRIMARY_IMPEDANCE_SPREAD,
    "service": assumed.SERVICE_IMPEDANCE_SPREAD,
    "transformer": beliefs.TRANSFORMER_SPREAD,
    "reactance": beliefs.REACTANCE_SPREAD,
    "asymmetry": beliefs.ASYMMETRY_SPREAD,
    "slope": beliefs.SLOPE_SPREAD,
    "swing": assumed.OWN_SPREAD,
}
_KINDS = list(_SPREADS)
_ASYMMETRY = _KINDS.index("asymmetry")
_WIDEST = 2.0  # times the assumed spread: the tails end there, since no wire is thirty times its drawn length
_CENTRED = 3  # the first kinds, whose mean is learned too
_LOGARITHMS = 4  # likewise, those that are logarithms of factors


class Parameters:
    """Those of the impedances; then one for each device, its kvar's slope or else its swing.

    An impedance's is Student's t about the centre of its kind, and the others are Gaussian.
    """

    def __init__(
        self,
        feeder: Feeder,
        tree: Tree,
        patches: Patches,
        impedances: Impedances,
        demand: Demand,
        meters: np.ndarray,
    ) -> None:
        """`meters` are the buses of the voltage meters."""
        element = impedances.element[impedances.wire]
        far, is_line = tree.far[element], feeder.elements.kind[element] == "line"
        kinds = np.where(tree.is_low[far], np.where(is_line, "service", "transformer"), "primary")
        kinds = np.where(impedances.part == "scale", kinds, impedances.part)
        kinds = np.concatenate([kinds, np.where(demand.has_p, "slope", "swing")])
        self.kind = np.array([_KINDS.index(kind) for kind in kinds.tolist()])
        self.first_device = len(element)

        shows = impedances.matters[impedances.wire] & ((tree.counts(meters)[far] > 0) | tree.in_loop[far])
        shows &= (impedances.part != "reactance") | (2 * demand.has_q.sum() > demand.has_p.sum())
        is_guessed = np.where(
            demand.has_p, ~demand.has_q, patches.is_whole
        )  # a swing follows the day's course
        self.patch = np.concatenate(
            [
                np.where(shows, patches.feeding_bus[far], -1),
                np.where(feeder.live_devices & is_guessed, patches.at_bus[tree.device_bus], -1),
            ]
        )
        self.values, self._weight = np.zeros(len(kinds)), np.ones(len(kinds))
        self._is_fitted = np.zeros(len(kinds), bool)
        self._assumed = np.array(list(_SPREADS.values())) ** 2
        self.centre, self._square = np.zeros(len(_KINDS)), self._assumed.copy()
        self.variance = self._square[self.kind]  # of the posterior
        self.covariances: dict[
            int, tuple[np.ndarray, np.ndarray]
        ] = {}  # by patch: its parameters, and theirs
        self._curvatures: dict[int, np.ndarray] = {}  # of each patch's marginal likelihood, by the centres

    @property
    def of_impedances(self) -> np.ndarray:
        return self.values[: self.first_device]

    @property
    def of_devices(self) -> np.ndarray:
        return self.values[self.first_device :]

    def prior(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and the variance of the Gaussian that now stands for the t."""
        return self.centre[self.kind[which]], self._square[self.kind[which]] / self._weight[which]

    def update(self, patch: int, which: np.ndarray, fit: Regression) -> None:
        is_logarithm = self.kind[which] < _LOGARITHMS
        self._is_fitted[which] = True
        self.values[which] += np.where(is_logarithm, damped(fit.step), fit.step)
        self.variance[which], self.covariances[patch] = np.diag(fit.covariance), (which, fit.covariance)
        member = self.kind[which, None] == np.arange(_CENTRED)
        pull = member / self.prior(which)[1][:, None]
        self._curvatures[patch] = member.T @ pull - pull.T @ fit.covariance @ pull

    def learn(self) -> None:
        """Newton's step for the centres, and MacKay's for the spreads."""
        fitted = np.flatnonzero(self._is_fitted)
        kind, (mean, variance) = self.kind[fitted], self.prior(fitted)
        off = self.values[fitted] - mean
        gradient = np.bincount(kind, off / variance, len(_KINDS))[:_CENTRED]
        precision = 1 / beliefs.KIND_SPREAD**2
        doubt = inverse(sum(self._curvatures.values()) + precision * np.eye(_CENTRED))
        self.centre[:_CENTRED] += doubt @ (gradient - precision * self.centre[:_CENTRED])

        known = np.bincount(kind, 1 - self.variance[fitted] / variance, len(_KINDS))
        squares = np.bincount(kind, self._weight[fitted] * off**2, len(_KINDS))
        self._square = (squares + assumed.PRIOR_WEIGHT * self._assumed) / (known + assumed.PRIOR_WEIGHT)
        self._square[_ASYMMETRY] = min(
            self._square[_ASYMMETRY], self._assumed[_ASYMMETRY]
        )  # geometry bounds it
        degrees = beliefs.TAIL_DEGREES
        weight = (degrees + 1) / (degrees + (off**2 + self.variance[fitted]) / self._square[kind])
        weight = np.maximum(weight, np.minimum(self._square / (_WIDEST**2 * self._assumed), 1)[kind])
        self._weight[fitted] = np.where(fitted < self.first_device, weight, 1)
