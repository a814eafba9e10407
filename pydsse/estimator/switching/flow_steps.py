"""A section that goes off takes its load out of every flow that feeds it, from one step to the next."""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.prior import Process
from pydsse.estimator.smoother import Problems
from pydsse.estimator.switching.changes import Changes, State


class Step(NamedTuple):
    before: np.ndarray  # the flows
    after: np.ndarray
    hours: float
    volatility: float


class FlowSteps:
    """For the snapshots of real power and of current on lines and at the source. `columns` are those channels."""

    def __init__(self, problems: Problems, changes: Changes) -> None:
        sensors, self._changes, self._devices = problems.sensors, changes, problems.prior.devices
        channels, branches = sensors.channels, changes.feeder.branches
        at_source = (channels.place == "node") & np.isin(channels.node, changes.feeder.source_nodes)
        self.columns = np.flatnonzero(
            channels.of("p", "i") & (at_source | np.isin(channels.place, ("terminal", "element")))
        )
        self._share = 1 / np.bincount(branches.device)[branches.device]
        self._carries = np.zeros((len(self.columns), len(branches.device)))  # for each kW of a device
        for row, channel in zip(self._carries, self.columns.tolist(), strict=True):
            row += self._share * _carried(problems, changes, channel)
        self._mean = self._devices.mean.real[branches.device]
        self._sensors, self._noise = sensors[self.columns], problems.meters.noise[self.columns]

        runs, places = changes.sections.runs, changes.branch_places
        self._lost = runs.totals(places, (self._carries * self._mean).T)
        own = runs.totals(places, self._share * self._devices.own[branches.device, 0])
        shared = runs.totals(places, self._share[:, None] * self._devices.factors.real[branches.device])
        load = runs.totals(places, self._share * self._mean)
        self._relative_variance = np.minimum((own.clip(0) + (shared**2).sum(axis=1)) / (load**2 + 1e-12), 1)
        self._covariances: dict[float, np.ndarray] = {}
        # A section that is lost in the meters' own noise is not worth a solve.
        noise = self._sensors.sigma(self._carries @ self._mean) ** 2 * self._noise + 1e-12
        self.is_visible = (self._lost**2 / noise).sum(axis=1) > 1

    def _covariance(self, hours: float) -> np.ndarray:
        """Of the flows' change over so long, with no switching."""
        if hours not in self._covariances:
            devices, owner = self._devices, self._changes.feeder.branches.device
            by_device = np.add.reduceat(self._carries, np.flatnonzero(np.diff(owner, prepend=-1)), axis=1)
            own = by_device * np.sqrt(devices.own[:, 0] * _change_variance(devices.own_process, hours))
            shared = (
                by_device @ devices.factors.real * np.sqrt(_change_variance(devices.factor_process, hours))
            )
            self._covariances[hours] = own @ own.T + shared @ shared.T
        return self._covariances[hours]

    def _variance(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return self._noise * (self._sensors.sigma(before) ** 2 + self._sensors.sigma(after) ** 2) + 1e-6

    def volatility(
        self, flows: np.ndarray, hours: np.ndarray, before: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For the steps after a first row of `flows`: a mask of those with a change that comes once in a hundred.

        And, from `before` on, the running mean of the logarithm by which the changes exceed the prior's. It follows
        the time of day and the clouds.
        """
        change, usual = np.nan_to_num(np.diff(flows, axis=0)), self._carries @ self._mean
        misfit, count = np.zeros(len(hours)), np.maximum(np.count_nonzero(change, axis=1), 1)
        for each in np.unique(_rounded(hours)).tolist() if len(usual) else ():
            steps = _rounded(hours) == each
            precision = np.linalg.inv(self._covariance(each) + np.diag(self._variance(usual, usual)))
            misfit[steps] = (np.einsum("ti,ij->tj", change[steps], precision) * change[steps]).sum(axis=1)
        excess = np.log(np.where(misfit > 0, misfit / scipy.special.chdtri(count, 0.5), 1)).tolist()
        weight = 1 / assumed.VOLATILITY_STEPS
        running = np.array(
            list(itertools.accumulate(excess, lambda mean, new: mean + weight * (new - mean), initial=before))
        )
        return misfit > scipy.special.chdtri(count, 0.01) * np.exp(running[:-1].clip(0)), running

    def of_sections(self, step: Step, sections: np.ndarray) -> np.ndarray:
        """The log-likelihood ratio that each went off."""
        return self._log_ratio(step, self._lost[sections], self._relative_variance[sections])

    def of_transitions(self, step: Step, pairs: list[tuple[State, State]]) -> np.ndarray:
        """Likewise, from one state to another."""
        changes = self._changes
        lost = {
            state: self._carries @ (self._mean * changes.cut_off(state, changes.branch_places))
            for state in {state for pair in pairs for state in pair}
        }
        variance = [
            max(self._relative_variance[changes.section_of(each)] for each in old ^ new) for old, new in pairs
        ]
        return self._log_ratio(
            step, np.array([lost[new] - lost[old] for old, new in pairs]), np.array(variance)
        )

    def _log_ratio(self, step: Step, lost: np.ndarray, relative_variance: np.ndarray) -> np.ndarray:
        """Both under Student's t. The load that is `lost` is known only to within its relative variance."""
        before, after, hours, volatility = step
        present = ~np.isnan(after - before)
        if not present.any():
            return np.zeros(len(lost))
        covariance = self._covariance(float(_rounded(hours))) + np.diag(self._variance(before, after))
        factor = np.linalg.cholesky(np.exp(max(volatility, 0)) * covariance[np.ix_(present, present)])
        white = np.linalg.solve(factor, np.vstack([before - after, lost])[:, present].T)
        drop, lost = white[:, 0], white[:, 1:]
        size, left = (lost**2).sum(axis=0), drop[:, None] - lost
        widening = 1 + relative_variance * size
        misfit = (left**2).sum(axis=0) - relative_variance * (lost * left).sum(axis=0) ** 2 / widening
        degrees = assumed.FLOW_STEP_DEGREES
        return (degrees + len(drop)) / 2 * np.log(
            (degrees + drop @ drop) / (degrees + misfit.clip(0))
        ) - np.log(widening) / 2


def _rounded(hours: np.ndarray | float) -> np.ndarray:
    """To a few distinct values."""
    return 2 ** (np.round(4 * np.log2(np.clip(hours, 1e-4, 1e3))) / 4)


def _change_variance(process: Process, hours: float) -> np.ndarray:
    """Each of two steps is half their difference from their mean."""
    return 4 * np.maximum(process.variance(0.0) - process.variance(2 * hours), 0)


def _carried(problems: Problems, changes: Changes, channel: int) -> np.ndarray:
    """By branch: what a channel shows for each kW that it draws."""
    channels, tree, feeder = problems.sensors.channels, changes.tree, changes.feeder
    ends = feeder.branches.ends
    on_phase = tree.is_phase[ends]
    position = np.append(tree.start, -1)[ends]
    nodes, sign = channels.node[[channel]], -1.0
    if channels.place[channel] != "node":
        rows = channels.terminal_rows(channel)
        metered, others = (
            feeder.terminals.node[rows],
            feeder.elements[int(feeder.terminals.element[rows[0]])].nodes[1:],
        )
        others = np.unique(others[tree.is_phase[np.minimum(others, tree.size)]])
        onward = others[np.isin(tree.parent[others], metered)]
        nodes, sign = (onward, 1.0) if len(onward) else (metered[np.isin(tree.parent[metered], others)], -1.0)
    fed = np.zeros(ends.shape, bool)
    for node in nodes:
        fed |= (position >= tree.start[node]) & (position < tree.stop[node])
    share = (fed & on_phase).sum(axis=1) / np.maximum(on_phase.sum(axis=1), 1)
    return share * (
        1000 / feeder.base_volts[channels.node[channel]] if channels.quantity[channel] == "i" else sign
    )
