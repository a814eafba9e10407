"""Tells broken meters from real events.

A step whose readings surprise the prior is solved again and again. Each time, the likeliest
explanation is adopted: a reading is wrong and is left out, or a device has really left its usual
range and gets a wide prior.
"""

from dataclasses import dataclass

import numpy as np

from pydsse.estimator.explanations import Explanations, Neighbours
from pydsse.estimator.problem import FAILED_STEP, Problem
from pydsse.estimator.screening import Screen
from pydsse.physics.posterior import Observations, PointEstimate, Posterior

MAX_PASSES = 16


@dataclass(frozen=True)
class Suspects:
    step: np.ndarray
    channel: np.ndarray
    expected: np.ndarray
    sigmas: np.ndarray


class Safeguards:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._screen = problem, Screen(problem)
        self._explanations = Explanations(problem, self._screen)

    def review(self, given: Observations, found: PointEstimate, blocks: bool = True) -> Suspects:
        """Mends `given` and `found` where they need it. Steps inform each other only within a block."""
        values, alarms = given.values, self._screen.alarms(given.values, found)
        score = found.score.copy(order="F") if alarms.any() else found.score
        suspects = self._mend(given, found, score, np.flatnonzero(alarms), None)
        # Only now, since a real event also biases the voltages nearby until it is followed.
        biased = self._screen.biased(given.values, found) if blocks else None
        if biased is None:
            return suspects
        given.values = values
        return self._mend(given, found, score, np.flatnonzero(alarms | biased.any(axis=1)), biased)

    def _mend(
        self,
        given: Observations,
        found: PointEstimate,
        score: np.ndarray,
        rows: np.ndarray,
        biased: np.ndarray | None,
    ) -> Suspects:
        if not len(rows):
            return Suspects(rows, rows, np.zeros(0), np.zeros(0))
        part = given[rows]
        values, part.slack = part.values, np.zeros((len(rows), len(self._problem.prior.mean)))
        final = self._screen.wild(values)  # these get no second chance
        if biased is not None:
            final |= biased[rows]
        rejected, forgiven = final.copy(), np.zeros_like(final)
        (expected, sigmas), judged = np.zeros((2, *values.shape)), found.score[rows]

        active = np.arange(len(rows))
        for turn in range(MAX_PASSES):
            part.values = np.where(rejected, np.nan, values)
            latest = self._problem.evidence(part[active])
            judged[active] = latest.score
            expected[active], sigmas[active], precision = self._screen.left_out(
                values[active], rejected[active], latest
            )
            if turn == MAX_PASSES - 1:
                break
            back = (
                rejected[active]
                & ~final[active]
                & ~forgiven[active]
                & (np.abs(sigmas[active]) < self._screen.limit - 0.5)
            )
            evidence = np.where(rejected[active], 0, sigmas[active])
            wrong, spread = self._explanations.likeliest(
                values[active],
                expected[active],
                evidence,
                precision,
                Neighbours(given.values, score, rows[active]),
                latest,
                turn,
            )
            wrong |= (
                ~(latest.change < FAILED_STEP)[:, None]
                & ~rejected[active]
                & self._screen.wild(values[active], 0.5 ** (turn + 1))
            )
            grown = self._explanations.with_company(np.maximum(part.slack[active], spread))
            changed = (
                back.any(axis=1)
                | wrong.any(axis=1)
                | (grown > part.slack[active]).any(axis=1)
                | (~(latest.change < FAILED_STEP) & (turn < 6))
            )
            rejected[active], part.slack[active] = (rejected[active] & ~back) | wrong, grown
            forgiven[active] |= back
            if not len(active := active[changed]):
                break

        solve = self._problem.solve_with_error_bars if isinstance(found, Posterior) else self._problem.solve
        found.replace_rows(rows, solve(part))
        found.score[rows] = judged
        given.values = given.values.copy(order="F")
        given.values[rows] = part.values
        given.slack = np.zeros((len(given.values), len(self._problem.prior.mean)))
        given.slack[rows] = part.slack
        step, channel = np.nonzero(rejected)
        return Suspects(rows[step], channel, expected[step, channel], sigmas[step, channel])
