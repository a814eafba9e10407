"""Scores every reconfiguration at once, from the multipliers of one solve of the usual network.

A change would move the readings by a pattern d. With C their covariance and r their residual, C⁻¹r is each reading's
multiplier, dᵀC⁻¹r the change's score and dᵀC⁻¹d its information.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.problem import Problem
from pydsse.estimator.smoother import with_survey_prior
from pydsse.estimator.switching.changes import Change, Changes, changed_elements
from pydsse.grid.matrices import GROUND
from pydsse.metering.channels import Channels
from pydsse.metering.measure import Snapshots, measure, wrapped
from pydsse.physics.posterior import Observations


class Screen:
    """For the rows of one problem."""

    def __init__(self, problem: Problem, changes: Changes) -> None:
        listed = list(changes.reconfigurations)
        patterns = _patterns(problem.channels, problem.prior.devices.mean, listed)
        patterns[:, (problem.equations.device >= 0) | problem.is_report] = 0
        # A small share of each pattern keeps the solve linear.
        small = 0.01 / np.abs(patterns / problem.channel_size).max(axis=1, initial=1.0, keepdims=True)
        values = problem.usual + np.vstack([0 * problem.usual, small * patterns])
        given = problem.usual_steps(values * problem.meters.gain + problem.meters.offset)
        given = with_survey_prior(given, problem, np.zeros((len(given), len(changes.feeder.controls)), bool))
        multipliers = _multipliers(problem, given)
        parts = (multipliers[1:] - multipliers[0]) / small * patterns
        information = parts.sum(axis=1)
        visible = information > 2 * assumed.LASTING_EVIDENCE
        self.changes = [change for change, kept in zip(listed, visible, strict=True) if kept]
        self._patterns = patterns[visible]
        self._parts = (np.abs(parts) * (information / np.abs(parts).sum(axis=1).clip(1e-30))[:, None])[
            visible
        ]

    def log_ratios(self, problem: Problem, given: Observations) -> np.ndarray:
        """(rows, changes): about how much likelier each makes the row than no change, or than one wrong reading."""
        given = replace(given, values=np.where(problem.implausible(given.values), np.nan, given.values))
        multipliers = _multipliers(problem, given)
        score = multipliers @ self._patterns.T
        information = (multipliers != 0) @ self._parts.T + 1e-9
        spread = assumed.PATTERN_SPREAD**2
        found = (2 * score - information + spread * score**2) / (1 + spread * information) - np.log1p(
            spread * information
        )
        one_reading = (multipliers**2 * problem.prediction_variance)[:, problem.equations.device < 0].max(
            axis=1, initial=0
        )
        return np.where(found > 0.5 * one_reading[:, None], found / 2, 0)


def _multipliers(problem: Problem, given: Observations) -> np.ndarray:
    found = problem.linearised(given, ("expected", "noise_variance"))
    multipliers = problem.residual(given.values, found.expected) / found.noise_variance
    return np.nan_to_num(multipliers)


def _patterns(channels: Channels, power: np.ndarray, changes: list[Change]) -> np.ndarray:
    """(changes, channels): what each does to the readings, with the devices as impedances at this kVA.

    A change touches few nodes, so its voltages follow from the usual network's factors.
    """
    feeder, size = channels.feeder, len(channels.feeder.nodes)
    branches, sources = feeder.branches, feeder.sources
    count = len(branches.device)
    across = scipy.sparse.csr_matrix(
        (np.tile([1.0, -1.0], count), (np.arange(count).repeat(2), branches.ends.ravel())), (count, size + 1)
    )[:, :size]
    kva = (power / np.bincount(branches.device, minlength=len(power)))[branches.device]
    shunts = across.T @ scipy.sparse.diags(1000 * kva.conj() / branches.base_volts**2) @ across
    shunts = shunts + sources.admittance.at_base()
    factors = scipy.sparse.linalg.splu(
        (feeder.admittance + shunts + scipy.sparse.diags(1.0 * ~feeder.energised)).tocsc()
    )
    injected = sources.scaled + sources.fixed
    voltages = np.tile(factors.solve(injected), (len(changes) + 1, 1))
    for row, change in zip(voltages[1:], changes, strict=True):
        after = changed_elements(feeder, frozenset([change]))
        nodes = np.concatenate([each.nodes.ravel() for each in after])
        added = scipy.linalg.block_diag(
            *(each.primitive - feeder.elements[each.name].primitive for each in after)
        )
        wired = nodes != GROUND
        nodes, added = nodes[wired], added[np.ix_(wired, wired)]
        impedance = factors.solve(np.equal.outer(np.arange(size), nodes) + 0j)
        row -= impedance @ np.linalg.solve(np.eye(len(nodes)) + added @ impedance[nodes], added @ row[nodes])

    steps = len(voltages)
    currents = (injected - (shunts @ voltages.T).T)[:, feeder.ports]
    powers = np.tile(power, (steps, 1))
    values = measure(
        channels,
        Snapshots(voltages, currents, powers, powers, np.tile(feeder.state, (steps, 1)), np.ones(steps)),
    )
    element = np.where(channels.place == "element", channels.index, -1)
    element[channels.place == "terminal"] = feeder.terminals.element[
        channels.index[channels.place == "terminal"]
    ]
    values[1:][np.equal.outer([change.opened for change in changes], element)] = 0
    patterns = values[1:] - values[0]
    return np.nan_to_num(np.where(channels.of("vang", "iang"), wrapped(patterns), patterns))
