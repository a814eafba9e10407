"""A solved window as an Estimate."""

import numpy as np
import pandas as pd
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.events import incidents_table
from pydsse.estimator.faults import fits_poorly
from pydsse.estimator.interface import FAILED, NO_READINGS, OK, POOR_FIT, Estimate
from pydsse.estimator.smoother import Result, Solved
from pydsse.physics.posterior import Posterior

POINT = ("voltages", "drawn", "count")
ERROR_BARS = ("v_variance", "angle_variance", "power_variance", "modulus_variance")
USUALLY_LEFT_OUT = 0.05  # a share of a step's readings. Far more than that is no run of broken meters
UNLIKELY = 1e-3

_NO_SUSPECTS = pd.DataFrame(
    {
        "time": pd.DatetimeIndex([]),
        "channel": pd.Series([], dtype=str),
        "reading": [],
        "expected": [],
        "sigmas": [],
    }
)


def estimate_of(result: Result, uncertainty: bool) -> Estimate:
    steps = result.levels[-1]
    feeder, time = steps.problem.channels.feeder, steps.table.time
    rows = _rows_of_steps(result.levels)
    misfit, count = np.zeros((2, len(time)))
    poor, failed, heard = np.zeros((3, len(time)), bool)
    for solved, row in zip(result.levels, rows, strict=True):
        share = 1 / np.bincount(row)[row]
        misfit += share * solved.found.misfit[row]
        count += share * solved.found.count[row]
        poor |= _leaves_out_too_many(solved)[row]
        failed |= ~solved.found.converged[row]
        heard |= solved.found.count[row] > 0
    count = np.maximum(count, 1)
    poor |= fits_poorly(misfit, count)
    silent = np.flatnonzero(~heard)
    heard[silent] = ~np.isnan(steps.table.values[silent]).all(axis=1)
    for solved in result.means:
        heard[np.searchsorted(steps.table.last_step, solved.table.last_step)] = True
    code = np.select([failed, poor, ~heard], [FAILED, POOR_FIT, NO_READINGS], OK)

    voltages, power = steps.found.voltages, steps.found.drawn
    voltages[failed] = power[failed] = np.nan
    sigmas = _sigmas(result.levels, rows, failed) if uncertainty else {}
    return Estimate(
        feeder,
        time,
        voltages,
        code,
        np.array(result.decisions.state),
        power=power,
        fit=misfit / count,
        suspects=_suspects(result),
        incidents=incidents_table(time[:0], []),
        network=np.full(len(time), feeder),
        **sigmas,
    )


def _rows_of_steps(levels: list[Solved]) -> list[np.ndarray]:
    rows = [np.arange(len(levels[-1].table))]
    for solved in levels[:0:-1]:
        rows.insert(0, np.asarray(solved.table.parent)[rows[0]])
    return rows


def _leaves_out_too_many(solved: Solved) -> np.ndarray:
    """Of the voltages, or of the other readings."""
    faults, poor = solved.faults, np.zeros(len(solved.table), bool)
    present = ~np.isnan(solved.table.values[faults.steps]) & ~solved.problem.is_report
    for kind in (solved.problem.is_voltage, ~solved.problem.is_voltage) if len(faults.steps) else ():
        left_out, total = faults.rejected[:, kind].sum(axis=1), present[:, kind].sum(axis=1)
        poor[faults.steps] |= scipy.special.bdtrc(left_out - 1, total, USUALLY_LEFT_OUT) < UNLIKELY
    return poor


def _student_scale(found: Posterior) -> np.ndarray:
    """Some steps are livelier than others. With Student's t for a whole row, that leaves its estimate and scales its variances.

    They never shrink, since meters that are better than declared would pass for a calm step.
    """
    return np.maximum((assumed.STEP_DEGREES + found.misfit) / (assumed.STEP_DEGREES + found.count), 1)


def _sigmas(levels: list[Solved], rows: list[np.ndarray], failed: np.ndarray) -> dict[str, np.ndarray]:
    """The clocks' errors are independent of each other, and of the errors that last."""
    problem = levels[-1].problem
    feeder, lasting = problem.channels.feeder, problem.prior.lasting

    def sigma(name: str, more: np.ndarray) -> np.ndarray:
        def variance(solved: Solved) -> np.ndarray:
            array = getattr(solved.found, name).view(np.float64)
            array *= _student_scale(solved.found)[:, None]
            return array

        total = variance(levels[-1])
        total += more
        for solved, row in zip(levels[:-1], rows, strict=False):
            total += variance(solved)[row]
        total[failed] = np.nan
        return np.sqrt(total, out=total)

    per_unit = (lasting.voltage + lasting.source * feeder.phase_nodes) * feeder.energised
    moduli, pairs = sigma("modulus_variance", lasting.of_moduli(feeder)), len(feeder.supply.pairs.ends)
    power = sigma("power_variance", lasting.power.ravel())
    power[:, ~feeder.live_devices.repeat(2)] = 0
    angle = sigma("angle_variance", lasting.angle)
    return {
        "v_sigma": sigma("v_variance", per_unit * feeder.base_volts**2),
        "vang_sigma": np.degrees(angle, out=angle),
        "pair_sigma": moduli[:, :pairs],
        "i_sigma": moduli[:, pairs:],
        "p_sigma": power[:, ::2],
        "q_sigma": power[:, 1::2],
    }


def _suspects(result: Result) -> pd.DataFrame:
    steps = result.levels[-1].table
    parts = [_left_out(solved, solved.table.own) for solved in result.levels if len(solved.faults.steps)]
    parts += [_left_out(solved, solved.problem.is_voltage) for solved in result.means]
    parts += _wrong_reports(result)
    if not any(len(part[0]) for part in parts):
        return (
            _NO_SUSPECTS.copy(deep=False)
            if steps.time.tz is None
            else _NO_SUSPECTS.assign(time=steps.time[:0])
        )
    step, column, name, reading, expected, sigmas = map(np.concatenate, zip(*parts, strict=True))
    table = {
        "time": steps.time[np.searchsorted(steps.last_step, step)],
        "channel": pd.array(name, dtype=str),
        "reading": reading,
        "expected": expected,
        "sigmas": sigmas,
    }
    return pd.DataFrame(table).iloc[np.lexsort((column, step))].reset_index(drop=True)


def _cells(solved: Solved, row: np.ndarray, channel: np.ndarray) -> tuple[np.ndarray, ...]:
    table, names = solved.table, solved.problem.channels.names
    named = np.array([names[k] for k in channel.tolist()], object)
    return table.last_step[row], table.columns[channel], named, table.values[row, channel]


def _left_out(solved: Solved, listed: np.ndarray | None) -> tuple[np.ndarray, ...]:
    faults, rejected = solved.faults, solved.faults.rejected
    if listed is not None:
        rejected = rejected & np.broadcast_to(listed, solved.table.values.shape)[faults.steps]
    judged, channel = np.nonzero(rejected)
    row = faults.steps[judged]
    # A shorter row was judged with its parent's residual taken off.
    taken_off = solved.table.values[row, channel] - solved.given.values[row, channel]
    return (
        *_cells(solved, row, channel),
        faults.expected[judged, channel] + taken_off,
        faults.sigmas[judged, channel],
    )


def _wrong_reports(result: Result) -> list[tuple[np.ndarray, ...]]:
    solved = result.levels[-1]
    columns = np.flatnonzero(solved.problem.is_report)
    if not len(columns):
        return []
    control = solved.problem.channels.index[columns]
    state, step = (
        result.decisions.state[:, control],
        solved.problem.channels.feeder.control_table.step[control],
    )
    row, which = np.nonzero(np.abs(solved.table.values[:, columns] - state) > step / 2)
    return [(*_cells(solved, row, columns[which]), state[row, which], np.full(len(row), np.inf))]
