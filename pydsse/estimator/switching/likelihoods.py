"""The rows of one clock, solved on a network only where the search asks for it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator import faults
from pydsse.estimator.clocks import Table
from pydsse.estimator.controls import Reports
from pydsse.estimator.problem import Problem
from pydsse.estimator.smoother import survey_observations
from pydsse.estimator.switching.changes import NORMAL, State
from pydsse.estimator.switching.contact import UNCLEAR, ZERO
from pydsse.estimator.switching.model import Model
from pydsse.physics.posterior import Observations

LEAST_ROWS = 8  # to solve at once. A network that has been asked for longer gets more


class Rows:
    """`steps` are those that the rows speak for. `reports` and `status` have a row for each, and NaN for no report."""

    def __init__(
        self, model: Model, table: Table, steps: np.ndarray, reports: Reports, status: np.ndarray
    ) -> None:
        self._model, self.steps, self.hours, self._reports = model, steps, table.hours, reports
        # That these meters lack supply is the evidence of contact.
        unusable = np.pad((status == UNCLEAR) | (status == ZERO), ((0, 0), (0, 1)))
        if unusable.any():
            table = replace(
                table,
                values=np.where(unusable[:, model.meters.of_channel[table.columns]], np.nan, table.values),
            )
        self._table, self._usual = table, model.problems.of(table)
        self.screen = model.screen(self._usual)
        self._known: dict[tuple[object, State], dict[int, np.ndarray]] = {}

    def row_of(self, step: int) -> int | None:
        row = int(np.searchsorted(self.steps, step))
        return row if row < len(self.steps) and self.steps[row] == step else None

    def gains(self, state: State, rows: slice) -> np.ndarray:
        """(rows, the screen's changes): about what each would add to this network's log-likelihood, beyond any doubt."""
        return self.screen.log_ratios(*self._observed(state, rows)) - assumed.LASTING_EVIDENCE

    def gains_at(self, state: State, row: int) -> np.ndarray:
        return self._remembered(self.gains, state, row)

    def log_likelihood(self, state: State, row: int) -> float:
        return float(self._remembered(self._log_likelihoods, state, row))

    def _remembered(self, solve: Callable[[State, slice], np.ndarray], state: State, row: int) -> np.ndarray:
        known = self._known.setdefault((solve.__name__, state), {})
        if row not in known:
            known.update(enumerate(solve(state, slice(row, row + max(LEAST_ROWS, len(known) // 2))), row))
        return known[row]

    def _observed(self, state: State, rows: slice) -> tuple[Problem, Observations]:
        table = self._table[rows]
        if state != NORMAL:
            table = replace(table, values=np.where(self._cut_off(state), np.nan, table.values))
        problem, reports = self._model.network(state).problems.of(table), self._reports
        latest = np.where(np.isnan(reports.latest[rows]), problem.prior.controls.usual, reports.latest[rows])
        return problem, survey_observations(problem, table, Reports(reports.state[rows], latest))

    def _cut_off(self, state: State) -> np.ndarray:
        return self._model.meters.cut_off(state)[self._table.columns]

    def _log_likelihoods(self, state: State, rows: slice) -> np.ndarray:
        """With the likeliest faults. It is given the powers that read zero, which are no proof of an outage."""
        problem, given = self._observed(state, rows)
        idle = (given.values == 0) & (problem.equations.device >= 0)
        # With no readings, that leaves the network's own constant.
        only_idle = replace(given, values=np.where(idle, 0, np.nan))
        found = problem.judge(only_idle, ("log_determinant", "count"), decided=False).log_evidence
        if len(some := np.flatnonzero(idle.any(axis=1) | ~np.isfinite(found))):
            found[some] = faults.log_probability(problem, only_idle[some])
        whole = faults.log_probability(problem, given)
        if any(
            change.closed >= 0 for change in state
        ):  # power on a new path may meet errors of the script that no history showed
            error = (
                assumed.PRIMARY_IMPEDANCE_SPREAD * (problem.usual - self._usual.usual) * problem.is_voltage
            )
            noise = error**2 + (
                np.zeros(given.values.shape) if given.added_noise is None else given.added_noise
            )
            whole = np.logaddexp(
                whole, faults.log_probability(problem, replace(given, added_noise=noise))
            ) - np.log(2)
        found = whole - found
        # A meter that is heard in a dead section is elsewhere in truth, and fits there as well as usual.
        heard = self._cut_off(state) & (np.abs(self._table.values[rows]) > 0)
        if heard.any():
            found -= heard @ (1 + np.log(2 * np.pi * self._usual.prediction_variance.clip(1e-30))) / 2
        return np.nan_to_num(found, nan=-1e12, neginf=-1e12, posinf=-1e12)
