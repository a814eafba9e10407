"""The few changes that are worth following, by the scores that cost no solve of their own."""

import itertools
from collections import defaultdict

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.switching.changes import HOURS_A_YEAR, NORMAL, Change, State, physical
from pydsse.estimator.switching.evidence import Evidence
from pydsse.estimator.switching.likelihoods import Rows
from pydsse.estimator.switching.model import Model

WORTH_A_LOOK = -8.0  # log-odds
MOST_PROPOSALS = 6  # of outages at one step, and of other changes


class Proposals:
    """`stirring` are the steps that have any. `promise` has, by step, the log-odds that a solve or a later step holds for each."""

    def __init__(self, model: Model, evidence: Evidence) -> None:
        self._model, self._evidence = model, evidence
        self.promise: dict[int, dict[Change, float]] = defaultdict(dict)
        self._outages: dict[int, list[Change]] = defaultdict(list)
        self._others: dict[int, list[Change]] = defaultdict(list)
        self._is_outage = np.zeros(len(evidence.hours), bool)  # likelier than not, before any solve
        self._propose_outages()
        if model.changes.reconfigurations:
            self._propose_others()
        self.stirring = self._outages.keys() | self._others.keys()

    def _promised(self, step: int, change: Change, log_odds: float) -> range:
        """The steps at which a change that shows at this one may have begun."""
        steps = range(max(step + 1 - self._evidence.reach, 0), step + 1)
        for each in steps:
            self.promise[each][change] = max(self.promise[each].get(change, 0), log_odds)
        return steps

    def _log_start(self, step: np.ndarray | int, yearly: np.ndarray) -> np.ndarray:
        return np.log(yearly / HOURS_A_YEAR * np.minimum(self._evidence.hours[step], assumed.OUTAGE_HOURS))

    def _propose_outages(self) -> None:
        changes, flows = self._model.changes, self._evidence.flows
        step, section, gain = self._evidence.contact.of_sections()
        odds = self._log_start(step, changes.sections.rate[section]) + gain
        notable = flows.notable
        after_notable = np.convolve(notable, np.ones(self._evidence.reach))[: len(notable)] > 0
        silences: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(changes.sections)))
        for k in np.flatnonzero((odds > WORTH_A_LOOK) | after_notable[step] & (gain > 0)).tolist():
            for each in self._promised(int(step[k]), changes.at(section[k], "outage"), gain[k]):
                silences[each][section[k]] = max(silences[each][section[k]], gain[k])
            self._promised(int(step[k]), changes.at(section[k], "silence"), gain[k])
        self._is_outage[step[odds > -WORTH_A_LOOK]] = True

        steps = np.union1d(np.flatnonzero(notable), list(silences)).astype(int)
        for at, unheard in zip(steps.tolist(), self._evidence.contact.unheard(steps), strict=True):
            candidates = np.flatnonzero(unheard | (silences[at] > 0))
            silence = silences.pop(at)[candidates]
            odds = self._log_start(at, changes.sections.rate[candidates]) + silence
            odds += flows.of_sections(at, candidates, silence > 0)
            for k in _best(odds):
                kinds = ("outage", "silence") if silence[k] else ("outage",)
                self._outages[at] += [changes.at(candidates[k], kind) for kind in kinds]

    def _propose_others(self) -> None:
        for clock in self._evidence.clocks:
            if clock.screen.changes:
                gains = clock.gains(NORMAL, slice(None))
                for row in np.flatnonzero(gains.max(axis=1) > 0).tolist():
                    step = int(clock.steps[row])
                    for change, gain in self._screened(clock, step, gains[row]):
                        for each in self._promised(step, change, gain):
                            self._others[each].append(change)

    def _screened(self, clock: Rows, step: int, gains: np.ndarray) -> list[tuple[Change, float]]:
        yearly = np.array([self._model.changes.reconfigurations[change] for change in clock.screen.changes])
        return [(clock.screen.changes[k], gains[k]) for k in _best(self._log_start(step, yearly) + gains)]

    def at(self, step: int, leader: State) -> list[Change]:
        """The changes that may begin at a step. An outage would pass for all kinds of others on the usual network."""
        changes, found = self._model.changes, self._outages.get(step, [])
        outages = frozenset(change for change in self._model.visible(leader) if change.kind == "outage")
        if self._evidence.contact.comes_back(step, physical(leader)):
            sections = itertools.islice(
                self._evidence.contact.still_dark(step, physical(leader)), MOST_PROPOSALS
            )
            found = [
                *(changes.at(section, "outage") for section in sections),
                *found,
                *self._others.get(step, []),
            ]
        elif outages and changes.reconfigurations:
            for clock in self._evidence.clocks:
                if clock.screen.changes and (row := clock.row_of(step)) is not None:
                    screened = dict(self._screened(clock, step, clock.gains_at(outages, row)))
                    self.promise[step] |= screened
                    found = [*found, *screened]
        elif not self._is_outage[step : step + self._evidence.reach].any():
            found = [*found, *self._others.get(step, [])]
        return list(dict.fromkeys(found))


def _best(log_odds: np.ndarray) -> list[int]:
    order = np.argsort(-log_odds, kind="stable")[:MOST_PROPOSALS]
    return order[log_odds[order] > WORTH_A_LOOK].tolist()
