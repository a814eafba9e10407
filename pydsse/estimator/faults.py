"""Heavy tails. A broken meter, a device far from its usual power and a source that sags are weighed on one scale.

Each is a rare, wider component of a mixture. A step whose readings surprise the prior is solved again and again, and
each time adopts the changes of component that raise its posterior probability most. All gains are in log-odds.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.problem import Problem
from pydsse.physics.posterior import Observations, Posterior

MAX_PASSES = 12
LEAST_GAIN = 0.5  # a change that gains less is not worth another solve
_JUDGING = ("expected", "expected_variance", "noise_variance", "score", "log_determinant", "count")


@dataclass
class Faults:
    """The steps that were judged, and what was found there. Each array has a row for each of `steps`."""

    steps: np.ndarray
    rejected: np.ndarray  # by channel
    widening: np.ndarray  # by device and source variable: an added variance
    expected: np.ndarray  # by channel, from the other readings
    sigmas: np.ndarray

    @classmethod
    def none(cls, problem: Problem, steps: np.ndarray | None = None) -> "Faults":
        steps = np.zeros(0, int) if steps is None else steps
        shape = len(steps), len(problem.channels)
        widening = np.zeros((len(steps), problem.jumps.shape[1]))
        return cls(steps, np.zeros(shape, bool), widening, np.zeros(shape), np.zeros(shape))

    def __getitem__(self, which: np.ndarray | np.bool) -> "Faults":
        return Faults(*(array[which] for array in vars(self).values()))

    def put(self, which: np.ndarray, other: "Faults") -> None:
        for name, array in vars(self).items():
            array[which] = getattr(other, name)

    def mask(self, steps: int) -> np.ndarray:
        """(steps, channels): the readings that are left out."""
        rejected = np.zeros((steps, self.rejected.shape[1]), bool)
        rejected[self.steps] = self.rejected
        return rejected

    def applied_to(self, given: Observations, rows: np.ndarray) -> Observations:
        """`rows` are where these steps are in `given`."""
        if self.rejected.any():
            values = given.values.copy(order="F")
            values[rows] = np.where(self.rejected, np.nan, values[rows])
            given = replace(given, values=values)
        if self.widening.any():
            widening = np.zeros((len(given), self.widening.shape[1]))
            widening[rows] = self.widening
            given = replace(given, widening=widening)
        return given


def fits_poorly(misfit: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Far beyond what chi-square allows, since real loads have heavier tails."""
    count = np.maximum(count, 1)
    return misfit / count > 2 + 8 * np.sqrt(2 / count)


def solve_robustly(
    problem: Problem,
    given: Observations,
    wanted: Iterable[str],
    *,
    decided: bool,
    earlier: Faults | None = None,
    broken: np.ndarray | None = None,
    screens: bool = True,
) -> tuple[Posterior, Faults]:
    """`earlier` is where to start from, and `broken` (steps, channels) the probability that a meter is.

    `screens` judges only the steps that look surprising beside a usual one, which depends on the other steps' channels.
    """
    wanted = tuple(dict.fromkeys((*wanted, "surprise", "count")))
    earlier = earlier or Faults.none(problem)
    found = problem.solve(earlier.applied_to(given, earlier.steps), wanted, decided)
    doubted = ~found.converged | (found.surprise > 1) | fits_poorly(found.misfit, found.count) | (not screens)
    if broken is not None:
        doubted |= ((broken > assumed.GROSS_PROBABILITY) & ~earlier.mask(len(given))).any(axis=1)
    if not doubted.any():
        return found, earlier

    faults = Faults.none(problem, np.union1d(earlier.steps, np.flatnonzero(doubted)))
    faults.put(np.searchsorted(faults.steps, earlier.steps), earlier)
    again = np.flatnonzero(doubted[faults.steps])
    before = faults[again]
    after, _ = _likeliest(
        problem, given[before.steps], before, decided, None if broken is None else broken[before.steps]
    )
    faults.put(again, after)
    changed = after[
        (after.rejected != before.rejected).any(axis=1) | (after.widening != before.widening).any(axis=1)
    ]
    mended = changed.applied_to(given[changed.steps], np.arange(len(changed.steps)))
    found.replace_rows(changed.steps, problem.solve(mended, wanted, decided))
    return found, faults[faults.rejected.any(axis=1) | faults.widening.any(axis=1)]


def log_probability(problem: Problem, given: Observations) -> np.ndarray:
    """Of each step's readings in a survey, together with their likeliest faults. Where no solve settles, one step of it serves."""
    _, found = _likeliest(problem, given, Faults.none(problem, np.arange(len(given))), False, None)
    if len(failed := np.flatnonzero(~np.isfinite(found))):
        step = problem.linearised(given[failed], ("log_determinant", "count"))
        step.change[:] = 0
        found[failed] = step.log_evidence
    return found


def _likeliest(
    problem: Problem, given: Observations, start: Faults, decided: bool, broken: np.ndarray | None
) -> tuple[Faults, np.ndarray]:
    """And each step's log-probability with them.

    Meters that are filled with zeros agree with each other, so that is tried as a second starting point.
    """
    everything = np.arange(len(given))
    best = start[everything]
    best.rejected |= problem.implausible(given.values)
    zeros = (given.values == 0) & ~problem.is_report
    second = best[everything]
    log_probability = _Search(problem, given, best, decided, broken).run()

    rows = np.flatnonzero((zeros.sum(axis=1) > 1) & (best.rejected.any(axis=1) | best.widening.any(axis=1)))
    if len(rows):
        second = second[rows]
        second.rejected |= zeros[rows]
        second.widening[:] = 0
        search = _Search(
            problem, given[rows], second, decided, None if broken is None else broken[rows], filled=True
        )
        if_filled = search.run() + np.log(assumed.DEAD_PROBABILITY)
        better = if_filled > log_probability[rows]
        best.put(rows[better], second[better])
        log_probability[rows[better]] = if_filled[better]
    return best, log_probability


def _log_normal(error: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return -0.5 * (error**2 / variance + np.log(2 * np.pi * variance))


class _Search:
    """Climbs from `faults`, which it changes. With `filled`, a zero is as likely to be a filler as a reading."""

    def __init__(
        self,
        problem: Problem,
        given: Observations,
        faults: Faults,
        decided: bool,
        broken: np.ndarray | None,
        filled: bool = False,
    ) -> None:
        self._problem, self._given, self._faults = problem, given, faults
        self._decided, self._broken, self._filled = decided, broken, filled

    def run(self) -> np.ndarray:
        """Returns each step's log-probability where it last converged."""
        faults, problem = self._faults, self._problem
        log_probability = np.full(len(self._given), -np.inf)
        active = np.arange(len(self._given))
        for turn in range(MAX_PASSES):
            now, given = faults[active], self._given[active]
            found = problem.judge(now.applied_to(given, np.arange(len(active))), _JUDGING, self._decided)
            row, channel, gain, log_density = self._reading_gains(given.values, now, found, active)
            reached = found.log_evidence + problem.log_prior_of(now.widening).sum(axis=1)
            np.add.at(reached, row, np.where(now.rejected[row, channel], log_density, 0))
            log_probability[active] = np.where(found.converged, reached, log_probability[active])
            changed = np.zeros(len(active), bool)
            if turn < MAX_PASSES - 1:
                changed = self._adopt(now, found, row, channel, gain)
                failed = ~found.converged
                now.rejected[failed] |= problem.implausible(given.values[failed], 0.5 ** (turn + 1))
                changed |= failed & (turn < MAX_PASSES // 2)
            faults.put(active, now)
            if not len(active := active[changed]):
                break
        return log_probability

    def _reading_gains(
        self, values: np.ndarray, now: Faults, found: Posterior, active: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """For each reading worth asking about: its row and channel, the gain of leaving it out or back in, and a fault's log-density."""
        problem = self._problem
        residual = problem.residual(values, found.expected)
        redundancy = found.noise_variance * found.redundancy
        worth_asking = (residual**2 > 4 * redundancy) & found.converged[:, None]
        row, channel = np.nonzero(now.rejected | worth_asking)

        out, noise = now.rejected[row, channel], found.noise_variance[row, channel]
        share = redundancy[row, channel] / noise
        error = residual[row, channel] / np.where(
            out, 1, share
        )  # against a prediction from the other readings
        variance = np.where(out, noise + found.expected_variance[row, channel].clip(0), noise / share)
        value = values[row, channel]
        now.expected[row, channel] = value - error
        now.sigmas[row, channel] = error / np.sqrt(variance)

        is_counted = problem.channels.is_energy[channel] & (
            np.abs(error) < assumed.PLAUSIBLE_SIZES * problem.channel_size[channel]
        )
        probability = np.where(is_counted, assumed.GROSS_ENERGY_PROBABILITY, assumed.GROSS_PROBABILITY)
        if self._broken is not None:
            probability = np.maximum(probability, self._broken[active[row], channel])
        width = problem.gross_width[channel] + np.sqrt(variance)
        density = probability * width / np.pi / (width**2 + error**2)
        flipped = np.exp(_log_normal(2 * value - error, variance))
        density += assumed.FLIPPED_PROBABILITY * problem.is_signed[channel] * flipped
        if self._filled:
            density += 0.5 * (value == 0) / np.sqrt(2 * np.pi * variance)
        log_density = np.log(density + 1e-300)
        # Now and then a sound meter uses all its declared error, or one of the many devices behind it jumps.
        is_own = problem.equations.device[channel] >= 0
        straying = assumed.OWN_JUMP[1] * np.where(is_own, problem.prior.devices.jump_rate, 1)
        strayed = (
            noise
            + problem.declared_variance[channel] * ~is_own
            + assumed.OWN_JUMP[0] ** 2 * (variance - noise)
        )
        as_solved = _log_normal(error, variance)
        healthy = np.log1p(-probability) + np.logaddexp(
            as_solved, np.log(straying) + _log_normal(error, strayed)
        )
        gain = np.where(out, healthy - log_density, (log_density > healthy) * (log_density - as_solved))
        return row, channel, np.nan_to_num(gain), np.nan_to_num(log_density)

    def _jump_gains(self, now: Faults, found: Posterior) -> tuple[np.ndarray, ...]:
        """For the variables worth asking about: the row, the variable, the gain of its best other variance, and that."""
        p, q, pp, _, qq = found.score.transpose(2, 0, 1)
        worth_asking = (p**2 > 6 * pp) | (q**2 > 6 * qq) | (now.widening > 0)
        row, variable = np.nonzero(worth_asking & found.converged[:, None])
        p, q, pp, pq, qq = found.score[row, variable].T
        pp, qq = pp.clip(0), qq.clip(0)
        q, pq, qq = np.where(
            variable < len(self._problem.size), [q, pq, qq], 0
        )  # the source jumps in magnitude alone
        options, present = self._problem.jumps[:, variable], now.widening[row, variable]
        change = options - present
        a, b, d = 1 + change * pp, change * pq, 1 + change * qq
        determinant = np.maximum(a * d - b**2, 1e-12)
        gain = 0.5 * (change * (d * p**2 - 2 * b * p * q + a * q**2) / determinant - np.log(determinant))
        log_prior = self._problem.jump_log_prior[:, variable]
        at_present = np.take_along_axis(log_prior, (options == present).argmax(axis=0)[None], axis=0)
        gain = np.where(change == 0, -np.inf, gain + log_prior - at_present)
        best = gain.argmax(axis=0)[None]
        return row, variable, *(np.take_along_axis(each, best, axis=0)[0] for each in (gain, options))

    def _adopt(
        self, now: Faults, found: Posterior, row: np.ndarray, channel: np.ndarray, reading_gain: np.ndarray
    ) -> np.ndarray:
        """Makes each step's best change, and those that can hardly be its rivals. Returns the steps that changed.

        A device and its own readings are one group, which makes one change at a time. Another reading's surprise
        may only be the echo of a larger one, so it waits unless it is about as large.
        """
        owner, variables = self._problem.equations.device, now.widening.shape[1]
        out = now.rejected[row, channel]
        jump_row, variable, jump_gain, variance = self._jump_gains(now, found)
        steps = np.concatenate([row, jump_row])
        gain = np.concatenate([reading_gain, jump_gain])
        group = np.concatenate([np.where(owner[channel] < 0, variables + channel, owner[channel]), variable])
        is_reading = np.arange(len(steps)) < len(row)
        is_return = np.append(out, np.zeros(len(jump_row), bool))

        order = np.lexsort((-gain, steps))
        order = order[gain[order] > LEAST_GAIN]
        keys = steps * (variables + len(owner)) + group
        order = order[np.sort(np.unique(keys[order], return_index=True)[1])]
        best = order[np.searchsorted(steps[order], steps[order])]
        surprised = np.isin(keys[order], keys[: len(row)][~out & (owner[channel] >= 0)])
        alike = is_reading[order] & is_reading[best] & (gain[order] > 0.5 * gain[best])
        local = surprised & (group[best] < len(self._problem.size))
        chosen = order[(order == best) | alike | local | (is_return[order] & is_return[best])]

        readings, jumps = chosen[is_reading[chosen]], chosen[~is_reading[chosen]] - len(row)
        now.rejected[row[readings], channel[readings]] = ~out[readings]
        now.widening[jump_row[jumps], variable[jumps]] = variance[jumps]
        return np.bincount(steps[chosen], minlength=len(now.steps)) > 0
