"""Channels with their noise, the sensors file, and the built-in metering plans."""

import csv
import difflib
import os
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from pydsse import manifests
from pydsse.errors import InputError, PydsseWarning
from pydsse.grid.feeder import Feeder
from pydsse.metering import cells
from pydsse.metering.channels import Channels, normalised, parse_channels
from pydsse.metering.recent import KEPT, ByValue, channels_of

# (in the channel's unit, as a share of the reading). vre and vim take their share of the phasor's modulus.
DEFAULT_SIGMA = {
    "v": (0, 0.002),
    "vre": (0, 0.002),
    "vim": (0, 0.002),
    "vang": (0.01, 0),
    "p": (0, 0.01),
    "q": (0, 0.01),
    "i": (0, 0.01),
    "iang": (0.5, 0),
    "tap": (0, 0),
    "status": (0, 0),
}
_COLUMNS = ("channel", "sigma", "meter", "scale", "note")
PLANS = ("hybrid", "injections")


@dataclass(frozen=True, eq=False)
class Sensors:
    """A reading's standard deviation is  absolute + share · |reading|."""

    channels: Channels
    absolute: np.ndarray
    share: np.ndarray

    def sigma(self, values: np.ndarray) -> np.ndarray:
        return self.absolute + self.share * np.abs(values)

    def __getitem__(self, which: np.ndarray) -> "Sensors":
        return Sensors(self.channels[which], self.absolute[which], self.share[which])

    def with_power_noise(self, share: float) -> "Sensors":
        power = self.channels.of("p", "q")
        return Sensors(self.channels, np.where(power, 0, self.absolute), np.where(power, share, self.share))

    def as_power(self, hours: float | np.ndarray) -> "Sensors":
        """With the sigmas of energy channels turned from kWh into the kW that they hold in memory."""
        return Sensors(self.channels, self.absolute / np.where(self.channels.is_energy, hours, 1), self.share)


@dataclass(frozen=True, eq=False)
class SensorFile:
    """The rows of a sensors file, by channel name."""

    names: tuple[str, ...] = ()
    sigma: dict[str, tuple[float, float]] = field(default_factory=dict)
    meter: dict[str, str] = field(default_factory=dict)
    scale: dict[str, float] = field(default_factory=dict)

    @staticmethod
    @lru_cache(KEPT)
    def of(sensors: Sensors) -> "SensorFile":
        names = sensors.channels.names
        return SensorFile(
            names, dict(zip(names, zip(sensors.absolute, sensors.share, strict=True), strict=True))
        )

    def applied_to(self, sensors: Sensors) -> Sensors:
        pairs = zip(sensors.channels.names, sensors.absolute, sensors.share, strict=True)
        sigma = np.array([self.sigma.get(name, default) for name, *default in pairs], dtype=float).reshape(
            -1, 2
        )
        return Sensors(sensors.channels, *sigma.T)


def default_sensors(channels: Channels) -> Sensors:
    absolute, share = (
        np.array([DEFAULT_SIGMA[quantity] for quantity in channels.quantity], dtype=float).reshape(-1, 2).T
    )
    parts, volts = channels.of("vre", "vim"), np.append(channels.feeder.base_volts, 0)
    absolute[parts] = share[parts] * np.hypot(
        volts[channels.index[parts]], 2**0.5 * volts[channels.other[parts]]
    )
    share[parts] = 0
    return Sensors(channels, absolute, share)


def read_sensor_file(source: cells.Source, feeder: Feeder) -> SensorFile:
    if isinstance(source, pd.DataFrame):
        return _from_frame(ByValue(source.copy()), feeder)
    path = cells.existing_file(source, "sensors")
    return _from_file(path, manifests.checksum(path), feeder)


@lru_cache(KEPT)
def _from_frame(frame: ByValue, feeder: Feeder) -> SensorFile:
    return _parsed(frame.table, feeder)


@lru_cache(KEPT)
def _from_file(path: Path, checksum: int, feeder: Feeder) -> SensorFile:
    return _parsed(path, feeder)


def _parsed(source: cells.Source, feeder: Feeder) -> SensorFile:
    table = cells.read_cells(source, "sensors", lambda name: name == "channel")
    if "channel" not in table.columns:
        raise InputError(
            f"{table.label} needs the columns channel,sigma, but it has {','.join(table.columns)}"
        )
    for name in table.columns.keys() - {*_COLUMNS, "index"}:
        problem = f"{table.label}: the column {name!r} is not one of {', '.join(_COLUMNS)}"
        if "sigma" not in table.columns or difflib.get_close_matches(name, _COLUMNS[:-1], cutoff=0.7):
            raise InputError(problem)
        warnings.warn(f"{problem}, and is left out", PydsseWarning, stacklevel=2)
    names = [normalised(name or "") for name in table.text("channel").to_pylist()]
    if not names:
        raise InputError(f"{table.label} lists no channels")
    channels_of(feeder, tuple(names), table.label)
    if len(set(names)) < len(names):
        raise InputError(f"{table.label} lists {Counter(names).most_common(1)[0][0]} twice")

    found = SensorFile(tuple(names))
    if "sigma" in table.columns:
        sigma, is_share = table.percentages("sigma")
        for name, value, share in zip(names, sigma.tolist(), is_share, strict=True):
            if value < 0:
                raise InputError(f"{table.label}: the sigma of {name} is negative")
            if not np.isnan(value):
                found.sigma[name] = (0, value) if share else (value, 0)
    if "meter" in table.columns:
        for name, meter in zip(names, table.text("meter").to_pylist(), strict=True):
            if meter and found.meter.setdefault(normalised(meter), name) != name:
                raise InputError(f"{table.label} maps the meter {meter} to two channels")
    if "scale" in table.columns:
        scales = dict(zip(names, table.numbers(["scale"])[:, 0].tolist(), strict=True))
        if 0 in scales.values():
            raise InputError(f"{table.label}: a scale of 0 would erase its readings")
        found.scale.update({name: scale for name, scale in scales.items() if not np.isnan(scale)})
    return found


def sigma_texts(sensors: Sensors) -> list[str]:
    pairs = zip(sensors.absolute, sensors.share, strict=True)
    return [f"{100 * share:.12g}%" if share else f"{absolute:.12g}" for absolute, share in pairs]


def write_sensors(sensors: Sensors, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = zip(sensors.channels.names, sigma_texts(sensors), strict=True)
        csv.writer(file, lineterminator="\n").writerows([("channel", "sigma"), *rows])


def plan_sensors(
    feeder: Feeder, plan: str | os.PathLike[str] | pd.DataFrame, with_states: bool = False
) -> Sensors:
    """`plan` is hybrid, injections or a sensors table."""
    if not isinstance(plan, str) or plan not in PLANS:
        if isinstance(plan, str) and not Path(plan).exists():
            raise InputError(f"the sensors {plan!r} are neither {' nor '.join(PLANS)} nor a file")
        listed = read_sensor_file(plan, feeder)
        return listed.applied_to(default_sensors(parse_channels(feeder, listed.names)))
    names = (
        _hybrid(feeder) if plan == "hybrid" else [f"{part}:{node}" for part in "pq" for node in feeder.nodes]
    )
    sensors = default_sensors(parse_channels(feeder, [*names, *feeder.controls * with_states]))
    return sensors if plan == "hybrid" else sensors.with_power_noise(0)


def _hybrid(feeder: Feeder) -> list[str]:
    """P and Q at the head and at most loads, some magnitudes, a few angles. The same for every seed."""
    random = np.random.default_rng(0)

    def some(items: np.ndarray, share: float, at_least: int) -> list[int]:
        return sorted(random.permutation(items)[: max(at_least, round(share * len(items)))].tolist())

    def across(node: int) -> str:
        """Without a ground, a meter goes between two phases."""
        bus, number = feeder.nodes[node].rsplit(".", 1)
        partners = [k for k in (int(number) % 3 + 1, (int(number) + 1) % 3 + 1) if f"{bus}.{k}" in nodes]
        return f"{bus}.{number}.{partners[0]}" if feeder.floating[node] and partners else feeder.nodes[node]

    nodes, head = set(feeder.nodes), feeder.source_nodes.tolist()
    loads = some(np.flatnonzero(feeder.loads & feeder.live_devices), 0.85, 1)
    devices = [feeder.devices[k] for k in (*loads, *np.flatnonzero(~feeder.loads & feeder.live_devices))]
    served = np.setdiff1d(feeder.ports[feeder.phase_nodes[feeder.ports]], head)
    magnitudes = some(served, 0.35, 3)
    return [
        *(f"{part}:{place}" for place in (*(feeder.nodes[k] for k in head), *devices) for part in "pq"),
        *dict.fromkeys(f"v:{across(node)}" for node in (*head, *magnitudes)),
        *dict.fromkeys(f"vang:{across(node)}" for node in (*head[:1], *some(np.array(magnitudes), 0, 3))),
    ]
