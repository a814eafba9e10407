"""Refuses readings that are plainly in the wrong unit or sign, or have P and Q swapped.

Such a mistake affects a whole kind of channel, so each kind is compared with the feeder's base case, and a
few wrong meters are left to the estimator. The base case is only a rough guide: nominal loads can be several
times off, and generation that the model lacks reverses P by day.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels
from pydsse.metering.measure import base_case, measure, wrapped
from pydsse.metering.quantities import QUANTITY
from pydsse.metering.readings import Readings
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.reader import read_readings
from pydsse.tables.recent import KEPT
from pydsse.tables.sensor_file import SensorFile

SAMPLED_STEPS = 48
MOST = 0.75  # of a kind's channels
DAYLIGHT_HOURS = 16
TOO_LARGE, TOO_SMALL = 60, 1 / 200  # times the base case

_SCALE = "they need a scale of {}"
_SIGN = (
    "have the opposite sign: consumption is positive, so generation and the source read negative; "
    + _SCALE.format(-1)
)


@dataclass(frozen=True)
class _Kinds:
    """Indices of the channels whose base-case value is large enough to compare with."""

    expected: np.ndarray
    volts: list[np.ndarray]  # by quantity and voltage level
    angles: list[np.ndarray]
    powers: dict[tuple[str, str], np.ndarray]  # by quantity, and load, generator or flow
    pairs: list[np.ndarray]  # (2, meters) P and Q, of loads and of flows, where P is the larger
    taps: np.ndarray


@lru_cache(KEPT)
def _kinds(channels: Channels) -> _Kinds:
    feeder, is_power = channels.feeder, channels.of("p", "q")
    base = base_case(feeder)
    expected = measure(channels, base)[0]
    real = measure(replace(channels, quantity=np.where(is_power, "p", channels.quantity)), base)[0]
    size, level = np.abs(expected), feeder.base_volts[channels.node]
    on_phase = feeder.phase_nodes[channels.node]

    at_source = (channels.place == "node") & np.isin(channels.index, feeder.source_nodes)
    flow = at_source | np.isin(channels.place, ("terminal", "element"))
    role = np.where(flow, "flow", np.where(real > 0, "load", "generator"))
    role[
        (channels.place == "device")
        & np.isin(channels.index, np.flatnonzero(feeder.device_kind == "storage"))
    ] = "storage"
    usable = (size > 0.05) & (size > 0.05 * np.abs(real)) & (on_phase | ~flow)
    powers = {
        (quantity, each): np.flatnonzero(channels.of(quantity) & (role == each) & usable)
        for quantity in "pqi"
        for each in ("load", "generator", "flow")
    }
    q_of = {channels.meter[k]: k for k in np.flatnonzero(channels.of("q"))}
    pairs = []
    for each in ("load", "flow"):
        both = [(k, q_of[channels.meter[k]]) for k in powers["p", each] if channels.meter[k] in q_of]
        pairs.append(np.array([(p, q) for p, q in both if size[p] > 1.3 * size[q]], int).reshape(-1, 2).T)

    volts, octave = [], np.round(np.log2(level))
    for quantities in (("v",), ("vre", "vim")):
        chosen = channels.of(*quantities) & on_phase & (size > 0.4 * level)
        volts += [np.flatnonzero(chosen & (octave == each)) for each in np.unique(octave[chosen])]
    angles = [np.flatnonzero(channels.of(quantity) & on_phase & (size > 20)) for quantity in ("vang", "iang")]
    return _Kinds(expected, volts, angles, powers, pairs, np.flatnonzero(channels.of("tap")))


class _Sample:
    """Some steps of the readings, and what they say of each channel."""

    def __init__(self, readings: Readings) -> None:
        self._readings, steps = readings, len(readings)
        self.channels, self.kinds = readings.sensors.channels, _kinds(readings.sensors.channels)
        self._rows: np.ndarray | slice = slice(None)
        if steps > SAMPLED_STEPS:  # golden-ratio spacing cannot fall in step with the day
            self._rows = np.unique((np.arange(SAMPLED_STEPS) * (5**0.5 - 1) / 2 % 1 * steps).astype(int))
        self.values = readings.values[self._rows]
        self.count = (~np.isnan(self.values)).sum(axis=0)
        self.typical = self.values[0]
        if len(self.values) > 1:
            middle = np.maximum(self.count - 1, 0)[None] // 2
            self.typical = np.take_along_axis(np.sort(self.values, axis=0), middle, axis=0)[0]
        self.ratio = self.typical / self.kinds.expected

    @cached_property
    def clock_hours(self) -> float:
        """How far around the clock the steps reach."""
        hours = np.sort(self._readings.time.asi8[self._rows] / 3.6e9 % 24)
        return float(24 - np.diff(hours, append=hours[0] + 24).max())

    @property
    def has_night(self) -> bool:
        return self.clock_hours > DAYLIGHT_HOURS

    def most(self, kind: np.ndarray, wrong: np.ndarray, at_least: int = 2) -> bool:
        """`wrong` marks channels of `kind`. A lone one counts only where there is little else."""
        count = np.count_nonzero(wrong)
        if not count or count < min(at_least, np.count_nonzero(self.count) / 4):
            return False
        return bool(count >= MOST * np.count_nonzero(self.count[kind]))

    def persists(self, holds: np.ndarray, count: np.ndarray) -> np.ndarray:
        """The columns that hold in nearly all of their `count` steps, or for longer than the sun can shine."""
        share = min(0.9, DAYLIGHT_HOURS / max(self.clock_hours, 1))
        return holds.sum(axis=0) >= np.maximum(share * count, 1)

    def finding(self, wrong: np.ndarray, problem: str) -> str:
        names, k = self.channels.names, wrong[0]
        return (
            f"{some_of((names[k] for k in wrong), 3)} {problem} "
            f"({names[k]} reads about {self.typical[k]:.4g}, and the model's base case has {self.kinds.expected[k]:.4g})"
        )


def read_plausible(
    sources: Source | Sequence[Source],
    feeder: Feeder,
    sensors: Source | None,
    layout: Layout | None,
    known: SensorFile | None = None,
) -> Readings:
    readings = read_readings(sources, feeder, sensors, layout, known)
    check_plausible(readings, layout, "A sensors file can rename and scale them")
    return readings


def check_plausible(readings: Readings, layout: Layout | None, remedy: str) -> None:
    if layout and not layout.unit_check:
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        sample = _Sample(readings)
        units = [*_voltages(sample), *_angles(sample), *_taps(sample), *_sizes(sample)]
        findings = units + ([*_swaps(sample)] or [*_signs(sample)])
    if findings:
        raise InputError(
            f"{'. '.join(findings[:4])}. {remedy}; if they are right as they are, give --no-unit-check"
        )


def _voltages(sample: _Sample) -> Iterator[str]:
    for kind in sample.kinds.volts:
        # The parts of a phasor also turn with the angle reference.
        low, high = (0.7, 1.35) if sample.channels.quantity[kind[0]] == "v" else (0.03, 30)
        ratio = np.abs(sample.ratio[kind])
        for wrong in ((ratio > 0) & (ratio < low), ratio > high):
            if sample.most(kind, wrong):
                base = sample.channels.feeder.base_volts[sample.channels.node[kind[wrong][0]]]
                yield sample.finding(kind[wrong], _voltage_unit(float(np.median(ratio[wrong])), base))
        if low > 0.5 and sample.most(kind, wrong := sample.ratio[kind] < 0):
            yield sample.finding(kind[wrong], "have the wrong sign for a magnitude")


def _voltage_unit(ratio: float, base: float) -> str:
    scales = {
        "kilovolts": 1000,
        "per unit": base,
        "per cent": base / 100,
        "volts on a 120 V base": base / 120,
        "millivolts": 0.001,
        "line-to-line kilovolts": 1000 / 3**0.5,
    }
    causes = {
        f"look like {unit}, not volts; {_SCALE.format(f'{scale:.6g}')}": scale
        for unit, scale in scales.items()
    }
    for factor in (3**0.5, 2):
        causes[
            f"look like line-to-line volts, {factor:.3g} times those to ground; name both nodes, as in v:bus.1.2"
        ] = 1 / factor
        causes[
            f"look like volts to ground, 1/{factor:.3g} of those between lines; name one node, as in v:bus.1"
        ] = factor
    cause = min(causes, key=lambda each: abs(np.log(ratio * causes[each])))
    if abs(np.log(ratio * causes[cause])) < 0.15:
        return cause
    return f"are {ratio:.3g} times the model's volts; check their unit, and that they are for this feeder"


def _angles(sample: _Sample) -> Iterator[str]:
    for kind in sample.kinds.angles:
        read, expected = sample.typical[kind], sample.kinds.expected[kind]
        slack = np.where(sample.channels.quantity[kind] == "vang", 15, 45)
        if sample.most(
            kind, wrong := (np.abs(read) < 6.3) & (np.abs(wrapped(np.degrees(read) - expected)) < slack), 1
        ):
            yield sample.finding(kind[wrong], f"look like radians, not degrees; {_SCALE.format(57.29578)}")
        mirrored = (np.abs(wrapped(read + expected)) < 15) & (np.abs(wrapped(read - expected)) > 90)
        if sample.most(kind, mirrored):
            yield sample.finding(
                kind[mirrored], f"have the opposite sign; check their phases, or {_SCALE.format(-1)}"
            )


def _taps(sample: _Sample) -> Iterator[str]:
    taps = sample.kinds.taps
    if (wrong := np.abs(sample.typical[taps] - 1) > 0.5).any():
        yield sample.finding(taps[wrong], "look like tap positions; give the ratio, such as 1.0125")


def _sizes(sample: _Sample) -> Iterator[str]:
    for (quantity, role), kind in sample.kinds.powers.items():
        if not len(kind):
            continue
        known = QUANTITY[quantity]
        small, unit, large = known.smaller_unit, known.unit, known.larger_unit
        ratio = np.abs(sample.ratio[kind])
        if sample.most(kind, wrong := ratio > TOO_LARGE):
            yield sample.finding(kind[wrong], f"look like {small}, not {unit}; {_SCALE.format(0.001)}")
        # A generator may idle, and a flow may pass through zero.
        stays_up = role == "load" or (role == "flow" and len(sample.values) >= 8)
        if stays_up and sample.most(kind, wrong := (ratio > 0) & (ratio < TOO_SMALL)):
            yield sample.finding(kind[wrong], f"look like {large}, not {unit}; {_SCALE.format(1000)}")


def _swaps(sample: _Sample) -> Iterator[str]:
    for (p, q), is_load in zip(sample.kinds.pairs, (True, False), strict=True):
        if not sample.most(p, np.abs(sample.typical[q]) > np.abs(sample.typical[p])):
            continue
        share = sample.values[:, p] / sample.values[:, q]
        holds, at_least = np.abs(share) < 0.9, 2
        if not sample.has_night:  # PV also shrinks P, but not to the model's own power factor at every load
            match = share * sample.kinds.expected[p] / sample.kinds.expected[q]
            holds, at_least = holds & (match > 2 / 3) & (match < 1.5) & (is_load and len(p) >= 5), 5
        wrong = sample.persists(holds, (~np.isnan(share)).sum(axis=0))
        if sample.most(p, wrong, at_least):
            yield sample.finding(p[wrong], "stay below their Q, so P and Q look swapped")
            return


def _signs(sample: _Sample) -> Iterator[str]:
    powers, expected = sample.kinds.powers, sample.kinds.expected

    def opposed(quantity: str, role: str, at_least: int = 2) -> np.ndarray:
        kind = powers[quantity, role]
        if not sample.most(kind, sample.ratio[kind] < 0, at_least):
            return kind[:0]
        wrong = sample.persists(sample.values[:, kind] / expected[kind] < 0, sample.count[kind])
        return kind[wrong] if sample.most(kind, wrong, at_least) else kind[:0]

    def loading(role: str) -> np.ndarray:
        """For each step, the metered P over that of the base case."""
        kind = powers["p", role]
        read = sample.values[:, kind] * np.sign(expected[kind])
        return np.nansum(read, axis=1) / (~np.isnan(read) @ np.abs(expected[kind]))

    def unbalanced() -> bool:
        """The flows say that the feeder takes what the loads say that it gives, or the reverse."""
        ratio = loading("flow") / loading("load")
        return bool(sample.persists((ratio < -0.7) & (ratio > -1.4), np.isfinite(ratio).sum()))

    p, q = opposed("p", "load"), opposed("q", "load")
    if len(p) and (sample.has_night or len(q) or unbalanced()):
        yield sample.finding(np.concatenate([p, q]), _SIGN)
    elif len(q := opposed("q", "load", 5)) >= 5:
        level = np.abs(sample.ratio[powers["p", "load"]])
        # Lightly loaded electronics do lead a little.
        if (level > 0).any() and np.median(sample.ratio[q]) < -0.3 * np.median(level[level > 0]):
            yield sample.finding(q, _SIGN)

    p, q = opposed("p", "flow"), opposed("q", "flow")
    if len(p) and (sample.has_night or ((len(q) or len(sample.values) >= 8) and unbalanced())):
        yield sample.finding(np.concatenate([p, q]), _SIGN)

    if len(kind := powers["p", "generator"]):
        kind = kind[sample.channels.place[kind] == "device"]  # a node may also have load
        output = sample.values[:, kind] / expected[kind]
        wrong = ((output < -0.1).sum(axis=0) > 0.2 * sample.count[kind]) & ~(output > 0.1).any(axis=0)
        if sample.most(kind, wrong):
            yield sample.finding(kind[wrong], _SIGN)
