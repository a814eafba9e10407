"""The estimator on a switched network."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pydsse.estimator.smoother import Problems
from pydsse.estimator.switching.changes import State, switched
from pydsse.physics.solver import Solver


class Network:
    """`usual` are the problems of the script's own network."""

    def __init__(self, usual: Problems, state: State) -> None:
        self._usual, self._state = usual, state
        feeder = usual.sensors.channels.feeder
        self.feeder = switched(feeder, state) if state else feeder

    @cached_property
    def problems(self) -> Problems:
        if not self._state:
            return self._usual
        prior, sensors = self._usual.prior, self._usual.sensors
        table = self.feeder.control_table
        is_changed = np.isin(table.element, [(each.opened, each.closed) for each in self._state]) & (
            table.kind != "tap"
        )
        controls = replace(
            prior.controls, usual=np.where(is_changed, self.feeder.state, prior.controls.usual)
        )
        sensors = replace(sensors, channels=replace(sensors.channels, feeder=self.feeder))
        return Problems(replace(prior, controls=controls), sensors, self._usual.meters, usual=self._usual)

    @cached_property
    def magnitudes(self) -> np.ndarray:
        """(nodes,) volts at the devices' mean powers."""
        prior = self.problems.prior
        found = Solver(self.feeder).solve(prior.devices.mean, state=prior.controls.usual, tolerance=1e-5)
        return np.nan_to_num(np.abs(found.voltages[0]))
