"""The sensors file: each channel's noise, and the user's name and scale for it."""

import csv
import difflib
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from pydsse.errors import InputError, PydsseWarning
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import normalised
from pydsse.metering.sensors import Sensors
from pydsse.storage import manifests
from pydsse.tables import cells
from pydsse.tables.recent import KEPT, ByValue, channels_of

_COLUMNS = ("channel", "sigma", "meter", "scale", "mean_over", "note")


@dataclass(frozen=True, eq=False)
class SensorFile:
    """The rows of a sensors file, by channel name."""

    names: tuple[str, ...] = ()
    sigma: dict[str, tuple[float, float]] = field(default_factory=dict)
    meter: dict[str, str] = field(default_factory=dict)
    scale: dict[str, float] = field(default_factory=dict)
    mean_over: dict[str, pd.Timedelta] = field(default_factory=dict)

    @staticmethod
    @lru_cache(KEPT)
    def of(sensors: Sensors) -> "SensorFile":
        names = sensors.channels.names
        hours = np.where(sensors.channels.is_energy, sensors.mean_over / np.timedelta64(1, "h"), 1)
        sigma = dict(zip(names, zip(sensors.absolute * hours, sensors.share, strict=True), strict=True))
        return SensorFile(names, sigma, mean_over=dict(zip(names, sensors.mean_over, strict=True)))

    def applied_to(self, sensors: Sensors) -> Sensors:
        pairs = zip(sensors.channels.names, sensors.absolute, sensors.share, strict=True)
        sigma = np.array([self.sigma.get(name, default) for name, *default in pairs], dtype=float).reshape(
            -1, 2
        )
        intervals = zip(sensors.channels.names, sensors.mean_over, strict=True)
        mean_over = pd.to_timedelta([self.mean_over.get(name, default) for name, default in intervals])
        return Sensors(sensors.channels, sigma[:, 0], sigma[:, 1], mean_over.to_numpy("m8[us]"))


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
    if "mean_over" in table.columns:
        for name, text in zip(names, table.text("mean_over").to_pylist(), strict=True):
            if text:
                found.mean_over[name] = pd.Timedelta(text)
    return found


def sigma_texts(sensors: Sensors) -> list[str]:
    pairs = zip(sensors.absolute, sensors.share, strict=True)
    return [f"{100 * share:.12g}%" if share else f"{absolute:.12g}" for absolute, share in pairs]


def write_sensors(sensors: Sensors, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = zip(sensors.channels.names, sigma_texts(sensors), strict=True)
        csv.writer(file, lineterminator="\n").writerows([("channel", "sigma"), *rows])
