"""One prior and one set of sensors, made ready for the solver."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from pydsse.estimator.controls import Knowledge
from pydsse.estimator.equations import SOURCE_VARIABLES, Wiring, regulator_table
from pydsse.estimator.prior import Prior, turned
from pydsse.metering.channels import Channels
from pydsse.metering.quantities import ANGLES
from pydsse.metering.sensors import Sensors
from pydsse.physics.posterior import Gaussian, Observations, PointEstimate, Posterior

EXACT = 1e-5  # of a channel's scale: the least sigma, which keeps exact readings that repeat each other apart
# What a Gauss-Newton step leaves is about its square. Exact readings deserve a further step.
TOLERANCE, EXACT_TOLERANCE = 3e-3, 3e-5
FAILED_STEP = 0.01


def channel_scale(channels: Channels, prior: Prior, device: np.ndarray) -> np.ndarray:
    """The size of what each channel measures."""
    feeder, size = channels.feeder, prior.size
    volts, typical = feeder.base_volts[channels.node], float(np.median(size)) if len(size) else 1.0
    kva = np.where(device >= 0, np.append(size, 0)[device], typical)
    kva[np.isin(channels.node, feeder.source_nodes) | (channels.place == "terminal")] = max(
        size.sum() / 3, typical
    )
    return np.select(
        [channels.of("p", "q"), channels.of("i"), channels.of(*ANGLES)],
        [kva, 1000 * kva / volts, np.degrees(1)],
        volts,
    )


class Problem:
    def __init__(self, prior: Prior, sensors: Sensors, wiring: Wiring) -> None:
        self.prior, self.sensors, self.wiring, channels = prior, sensors, wiring, sensors.channels
        self.scale = channel_scale(channels, prior, wiring.device)
        self.is_voltage, self.is_control = channels.of("v", "vang", "vre", "vim"), channels.place == "control"
        excess = sum(
            (share * channels.of(quantity) for quantity, share in prior.excess.items()),
            np.zeros(len(channels)),
        )
        self.model_error = self.is_voltage * prior.model_error[channels.node] * self.scale
        added = (EXACT**2 + excess**2 * (wiring.device < 0)) * self.scale**2 + self.model_error**2
        added[self.is_control] = 1e200  # the solver takes them as the state
        is_exact = (
            (sensors.absolute / self.scale + sensors.share < 2e-4) & ~self.is_control & ~channels.of(*ANGLES)
        )
        self.tolerance = EXACT_TOLERANCE if is_exact.any() else TOLERANCE

        noise = np.zeros((len(channels) + wiring.more_channels, 4))
        noise[: len(channels), :3] = np.column_stack([sensors.absolute, sensors.share, added])
        regulators = {
            name: column[wiring.regulators] for name, column in regulator_table(channels.feeder).items()
        }
        noise[len(channels) :, 2] = np.pad(
            regulators["band"] ** 2 / 12, (0, len(channels.feeder.floating_pairs))
        )
        self._relay_volts, self._relay_control = regulators["vreg"], regulators["control"].astype(int)

        turn, source = np.exp(1j * prior.turn), slice(0, SOURCE_VARIABLES)
        free_mean, free_covariance = (
            np.zeros(SOURCE_VARIABLES + len(wiring.doubtful), complex),
            np.zeros((SOURCE_VARIABLES + len(wiring.doubtful), 3)),
        )
        free_mean[source] = turn * (prior.free_mean[source] @ [1, 1j])
        free_mean[0] += turn - 1
        free_covariance[source] = turned(prior.free_variance[source] @ [[1, 0, 0], [0, 0, 1]], turn)
        factors, own = (
            (prior.factors[:, :0], prior.variance) if prior.independent else (prior.factors, prior.own)
        )
        self.gaussian = Gaussian(
            prior.mean, np.ascontiguousarray(factors), own, free_mean, free_covariance, noise
        )

    def snapshot(
        self, values: np.ndarray, time: pd.DatetimeIndex, known: Knowledge, rows: slice | np.ndarray
    ) -> Observations:
        """`values` and `time` are those of the `rows`, and `known` is of all steps."""
        more = np.full((self.wiring.more_channels, len(values)), np.nan).T
        more[:, : len(self._relay_volts)] = np.where(
            known.by_relay[rows][:, self._relay_control], self._relay_volts, np.nan
        )
        given, state = Observations(values, more, shift=self.prior.shift(time)), known.state[rows]
        if len(self.wiring.doubtful) or (state != self.sensors.channels.feeder.state).any():
            given.state = state.copy()
        if len(self.wiring.doubtful):
            given.free_slack = np.pad(
                known.variance[rows][:, self.wiring.doubtful], ((0, 0), (SOURCE_VARIABLES, 0))
            )
        return given

    def solve(self, given: Observations) -> PointEstimate:
        return self.wiring.conditioner.solution(self.gaussian, given, self.tolerance)

    def posterior(self, given: Observations, strain: bool = False) -> Posterior:
        return self.wiring.conditioner.posterior(self.gaussian, given, self.tolerance, strain)

    def evidence(self, given: Observations) -> Posterior:
        """For judging readings. Loads that rise together would look like broken meters to a prior that ignores it."""
        gaussian = replace(self.gaussian, factors=self.prior.factors, own=self.prior.own)
        return self.wiring.conditioner.posterior(gaussian, given, self.tolerance, strain=True)

    def solve_with_error_bars(self, given: Observations) -> Posterior:
        """Independent loads' errors cancel, and real ones do not. So the bars count the correlation even where the estimate does not."""
        gaussian = self.gaussian
        if self.prior.independent:  # the loads' own variances already hold a part of what the factors add
            gaussian = replace(gaussian, factors=0.85 * self.prior.factors, ignores_factors=True)
        return self.wiring.conditioner.posterior(gaussian, given, self.tolerance)

    def _probe(self, values: np.ndarray, slack: np.ndarray | None = None) -> Posterior:
        given = Observations(values[None], np.full((1, self.wiring.more_channels), np.nan))
        given.slack = None if slack is None else slack[None]
        controls = self.prior.free_variance[SOURCE_VARIABLES:, 0][self.wiring.doubtful]
        given.free_slack = np.pad(controls, (SOURCE_VARIABLES, 0))[None]
        return self.posterior(given)

    @cached_property
    def usual(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation under the prior alone."""
        count = len(self.scale)
        blind = self._probe(np.full(count, np.nan))
        return np.nan_to_num(blind.expected[0, :count]), np.sqrt(
            np.nan_to_num(blind.variance[0, :count]).clip(0)
        )

    def prediction_variance(self, slack: np.ndarray | None = None) -> np.ndarray:
        """How well all the other readings predict each one."""
        count, full = len(self.scale), self._probe(self.usual[0], slack)
        declared = full.sigma[0, :count] ** 2
        return np.nan_to_num(declared / redundancy(full.variance[0, :count], declared) - declared)

    def calibrate_scores(self) -> None:
        self.gaussian.noise[: len(self.scale), 3] = self.prediction_variance()


def redundancy(posterior_variance: np.ndarray, noise_variance: np.ndarray) -> np.ndarray:
    """The share of an error in a reading that shows in its residual."""
    return np.clip(1 - posterior_variance / noise_variance, 1e-10, 1)
