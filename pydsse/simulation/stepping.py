"""Solves a scenario's steps: natively where it can, with OpenDSS where it must."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from pydsse.errors import FeederError, PydsseWarning, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.measure import Snapshots
from pydsse.physics.solver import Solver

TOLERANCE = 1e-11  # so that Y·V = I holds to round-off
# Some load models jump at the edge of their band, where the iteration can cycle. A nudge leaves the edge.
NUDGES = (0.999, 1.002, 0.995)


class Simulation(ExitStack):
    """With `live`, regulators and capacitor controls move. `nudged` counts the steps whose loads had to be moved."""

    def __init__(self, feeder: Feeder, live: bool) -> None:
        super().__init__()
        self._feeder = feeder
        self._opendss = None
        self._done = 0
        self.nudged = 0
        self.solver = "opendss" if feeder.unmodelled else "native"
        if live or feeder.unmodelled:
            from pydsse.opendss.simulator import open_simulator

            self._opendss = self.enter_context(open_simulator(feeder, live))
            if reasons := (*feeder.unmodelled, *self._opendss.device_controls):
                self.solver = "opendss"
                warnings.warn(
                    f"OpenDSS solves every step, because of {some_of(reasons)}", PydsseWarning, stacklevel=2
                )
            elif not self._opendss.has_moving_controls:
                self._opendss = None

    def solve(self, power: np.ndarray, source: np.ndarray, tick: Callable[[int], None]) -> Snapshots:
        """The next steps. `power` is changed where a step had to be nudged, or a control moved a device."""
        state = np.tile(self._feeder.state, (len(power), 1)).copy()
        results = []
        if opendss := self._opendss:
            for k in range(len(power)):
                tick(self._done + k)
                if not opendss.solve(power[k], source[k]):
                    self._nudge(power, k, lambda trial, k=k: opendss.solve(trial, source[k]))  # type: ignore[misc]
                state[k] = opendss.state()
                if self.solver == "opendss":
                    results.append(opendss.results())
                    power[k] = opendss.set_points()
        voltages, currents, drawn = (
            map(np.array, zip(*results, strict=True)) if results else self._natively(power, source, state)
        )
        self._done += len(power)
        tick(self._done)
        return Snapshots(voltages, currents, power, drawn, state, source)

    def _natively(self, power: np.ndarray, source: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, ...]:
        solver = Solver.of(self._feeder)
        found = solver.solve(power, source, state, TOLERANCE, with_currents=True)
        for k in np.flatnonzero(~found.converged).tolist():

            def retry(trial: np.ndarray, k: int = k) -> bool:
                one = solver.solve(trial, source[k], state[k], 100 * TOLERANCE, with_currents=True)
                found.voltages[k] = one.voltages[0]
                found.currents[k] = one.currents[0]
                found.drawn[k] = one.drawn[0]
                return bool(one.converged[0])

            if not retry(power[k]):
                self._nudge(power, k, retry)
        return found.voltages, found.currents, found.drawn

    def _nudge(self, power: np.ndarray, k: int, solves: Callable[[np.ndarray], bool]) -> None:
        for factor in NUDGES:
            if solves(power[k] * factor):
                power[k] *= factor
                self.nudged += 1
                return
        raise FeederError(
            f"step {self._done + k:,} has no power flow solution at {power[k].real.sum():,.0f} kW; check the profiles' unit and sign"
        )
