"""The network's state as a Markov chain. Only the likeliest of its many states are followed from step to step."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.switching.changes import NORMAL, Change, State, mean_hours, physical
from pydsse.estimator.switching.evidence import Evidence
from pydsse.estimator.switching.model import Model
from pydsse.estimator.switching.proposals import Proposals

MOST_STATES = 24
MARGIN = 12.0  # log-odds behind the likeliest state, beyond which one is dropped

Odds = dict[State, float]  # log-probabilities
QUIET: Odds = {NORMAL: 0.0}


@dataclass(frozen=True)
class _Step:
    earlier: list[State]
    states: list[State]
    origin: np.ndarray  # (earlier, states): the probability of each earlier state, given a state
    probability: np.ndarray  # given the steps so far


class Search:
    """`odds` are of the last step so far. Steps count from the first evidence on, and one at which nothing stirs is not kept."""

    def __init__(self, model: Model, odds: Odds = QUIET) -> None:
        self._model, self.odds, self._done = model, odds, 0
        self.reported: set[int] = set()  # the steps at which a switch reports a change
        self._steps: dict[int, _Step] = {}
        self.contradicting: dict[
            tuple[int, State], np.ndarray
        ] = {}  # the meters that do, by step and network

    def advance(self, evidence: Evidence) -> None:
        proposals = Proposals(self._model, evidence)
        for step in range(len(evidence.hours)):
            if step in proposals.stirring or NORMAL not in self.odds or len(self.odds) > 1:
                self._steps[self._done + step] = self._stepped(evidence, proposals, step)
        self.reported.update((self._done + np.flatnonzero(evidence.is_reported)).tolist())
        self._done += len(evidence.hours)

    def _stepped(self, evidence: Evidence, proposals: Proposals, step: int) -> _Step:
        earlier, leader = list(self.odds), max(self.odds, key=self.odds.__getitem__)
        proposed = proposals.at(step, leader)
        promise = proposals.promise.get(step, {})
        pairs = [
            (old, new)
            for old in earlier
            for new in self._successors(old, proposed if old in (leader, NORMAL) else [])
        ]
        states = list(dict.fromkeys(new for _, new in pairs))
        column = {state: k for k, state in enumerate(states)}
        is_restoring = {old: evidence.contact.comes_back(step, old) for old in earlier}
        joint = np.full((len(earlier), len(states)), -np.inf)
        for (old, new), shown in zip(pairs, evidence.of_transitions(step, pairs), strict=True):
            joint[earlier.index(old), column[new]] = (
                self._log_prior(old, new, evidence.hours[step], is_restoring[old]) + shown
            )
        for row, old in zip(joint, earlier, strict=True):
            if old and not self._model.meters.inside(old).any():
                # Loads that dropped by themselves come back too. So that step ends an outage, and does not prove it.
                row -= max(np.logaddexp.reduce(row[[state <= old for state in states]]), 0)
            row += self.odds[old]
        before = np.logaddexp.reduce(joint, axis=0)
        odds = before + [evidence.contact.of_state(step, state) for state in states]

        hope = odds + [max((promise.get(change, 0) for change in state), default=0) for state in states]
        kept = np.union1d(
            np.argsort(-hope, kind="stable")[:MOST_STATES],
            np.argsort(-odds, kind="stable")[: MOST_STATES // 4],
        )
        kept = kept[hope[kept] > odds.max() - MARGIN]
        states = [states[k] for k in kept]
        odds = odds[kept] + evidence.of_networks(step, states, odds[kept], promise)
        odds -= np.logaddexp.reduce(odds)
        self.odds = dict(zip(states, odds.tolist(), strict=True))
        for network in set(map(physical, states)) - {NORMAL}:
            self.contradicting[self._done + step, network] = np.flatnonzero(
                evidence.contact.contradicting(step, network)
            )
        return _Step(earlier, states, np.exp(joint[:, kept] - before[kept]), np.exp(odds))

    def _successors(self, state: State, proposals: list[Change]) -> list[State]:
        """One change may end and one begin. So may all that there are, and all the outages that are proposed."""
        rests = [state, *(state - {change} for change in sorted(state)), NORMAL]
        found = [
            *rests,
            *(rest | {change} for rest in rests for change in proposals if self._adds_to(rest, change)),
        ]
        for rest in rests:
            for change in proposals:
                if change.kind == "outage" and self._adds_to(rest, change):
                    found.append(rest := rest | {change})
        return list(dict.fromkeys(found))

    def _adds_to(self, state: State, change: Change) -> bool:
        """No element changes twice, and no section goes dark inside or around another."""
        for other in state:
            if (change.closed == other.closed >= 0) or change[1:3] == other[1:3]:
                return False
            if {change.kind, other.kind} <= {"outage", "silence"}:
                behind = self._model.changes.nodes_behind
                if change.kind == other.kind and (behind(change) & behind(other)).any():
                    return False
        return True

    def _log_prior(self, old: State, new: State, hours: float, is_restoring: bool) -> float:
        found = 0.0
        for change in sorted(old | new):
            ending = -np.expm1(-min(hours / mean_hours(change), 10))
            if change not in old:
                changes = self._model.changes
                staged = (
                    is_restoring
                    * assumed.STAGED_PROBABILITY
                    * sum(changes.share_within(change, each) for each in sorted(old - new))
                )
                found += np.log(changes.starts_an_hour(change) * mean_hours(change) * ending + staged)
            else:
                found += np.log(1 - ending if change in new else ending)
        return found

    def filtered(self) -> dict[int, dict[State, float]]:
        """By step: each state's probability, given the steps up to it."""
        return {
            k: dict(zip(each.states, each.probability.tolist(), strict=True))
            for k, each in self._steps.items()
        }

    def smoothed(self) -> dict[int, dict[State, float]]:
        """Likewise, given all steps."""
        found: dict[int, dict[State, float]] = defaultdict(dict)
        probability = np.zeros(0)
        for k, each in reversed(self._steps.items()):
            later = self._steps.get(k + 1)
            probability = each.probability if later is None else later.origin @ probability
            found[k] = dict(zip(each.states, probability.tolist(), strict=True))
        return dict(sorted(found.items()))
