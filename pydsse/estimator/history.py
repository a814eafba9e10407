"""The steps of meter history that a prior is learned from."""

from dataclasses import replace

import numpy as np

from pydsse.estimator.controls import Travel, known_controls
from pydsse.estimator.equations import SOURCE_VARIABLES, Wiring
from pydsse.estimator.gross_errors import gross_errors
from pydsse.estimator.prior import Prior
from pydsse.estimator.problem import Problem
from pydsse.estimator.safeguards import Safeguards
from pydsse.metering.readings import Readings
from pydsse.physics.posterior import Observations, Posterior

MAX_VALUES = 4_000_000  # of steps × nodes, in one pass
RUN = 8  # steps are taken in runs, so that each has neighbours in time


def _spread_over(steps: np.ndarray, most: int) -> np.ndarray:
    """At most so many, in runs at scattered places: a regular stride could meet one hour of each day."""
    if len(steps) <= most:
        return steps
    edges = np.linspace(0, len(steps), most // RUN + 1).astype(int)
    return steps[
        (np.random.default_rng(0).integers(edges[:-1], edges[1:] - RUN + 1)[:, None] + np.arange(RUN)).ravel()
    ]


class History:
    """`values` holds the steps that the loads are learned from, and `few` indexes those for the network."""

    def __init__(
        self,
        readings: Readings,
        prior: Prior,
        steps: np.ndarray,
        for_loads: int,
        for_network: int,
        live: bool,
    ) -> None:
        self._readings, self.sensors, self.feeder = (
            readings,
            readings.sensors,
            readings.sensors.channels.feeder,
        )
        limit = max(MAX_VALUES // len(self.feeder.nodes), 240)
        self._steps = _spread_over(steps, min(for_loads, limit))
        self.few = _spread_over(np.arange(len(self._steps)), min(for_network, limit // 2))
        self.values, self.time = np.asfortranarray(readings.values[self._steps]), readings.time[self._steps]
        self.travel = Travel.of(self.feeder)
        reported = np.isin(
            np.arange(len(self.feeder.controls)),
            self.sensors.channels.index[self.sensors.channels.place == "control"],
        )
        self.unreported = ~reported & ~self.travel.is_switch & live
        in_doubt = self.unreported | known_controls(readings, prior, self.travel).variance.any(axis=0)
        self.wiring = Wiring(self.sensors.channels, np.flatnonzero(in_doubt))
        self.free = np.r_[
            :SOURCE_VARIABLES, SOURCE_VARIABLES + self.wiring.doubtful
        ]  # rows of Prior.free_mean
        self._drop_absurd()

    def _drop_absurd(self) -> None:
        """Readings far outside their own channel's range, such as those a thousand times too large."""
        sample = np.sort(self.values[self.few], axis=0)
        count = (~np.isnan(sample)).sum(axis=0)
        low, middle, high = (
            np.take_along_axis(sample, (share * count).astype(int)[None], 0)[0] for share in (0.05, 0.5, 0.95)
        )
        size = np.maximum(np.abs(low), np.abs(high))
        channels = self.sensors.channels  # an angle has no median, so the safeguards judge it
        self.values[gross_errors(channels, self.values - middle, size) & ~channels.of("vang")] = np.nan

    def given(self, prior: Prior, rows: np.ndarray | slice) -> tuple[Problem, Observations]:
        problem = Problem(prior, self.sensors, self.wiring)
        known = known_controls(self._readings, prior, self.travel)
        return problem, problem.snapshot(self.values[rows], self.time[rows], known, self._steps[rows])

    def solve(self, prior: Prior, rows: np.ndarray | slice) -> Posterior:
        problem, given = self.given(prior, rows)
        return problem.posterior(given)

    def clean(self, prior: Prior, enough: float) -> float:
        """Drops the readings that the safeguards reject, if a trial finds enough. Returns their share."""
        for rows in (self.few[:64], np.arange(len(self.values))):
            problem, given = self.given(replace(prior, excess={}), rows)
            present = (~np.isnan(given.values)).sum()
            suspects = Safeguards(problem).review(given, problem.solve(given), blocks=False)
            if (share := len(suspects.step) / present) < enough:
                return share
        self.values[suspects.step, suspects.channel] = np.nan
        return share
