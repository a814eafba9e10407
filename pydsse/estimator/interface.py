"""What every estimator is, and what it returns."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from pydsse.errors import InputError, some_of
from pydsse.estimator.events import events
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors

STATUSES = ("ok", "no-readings", "poor-fit", "failed")
OK, NO_READINGS, POOR_FIT, FAILED = range(4)
CHUNK_VALUES = 2_000_000  # of steps × nodes, or of steps × the devices' P and Q


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Arrays have a row for each step. What an estimator does not give is None."""

    feeder: Feeder
    time: pd.DatetimeIndex
    voltages: np.ndarray  # (steps, nodes) complex volts; NaN in a failed step
    code: np.ndarray  # (steps,) an index into STATUSES
    state: np.ndarray  # (steps, controls), as reported, remembered or inferred
    v_sigma: np.ndarray | None = None  # (steps, nodes) volts, of the magnitude
    vang_sigma: np.ndarray | None = None  # (steps, nodes) degrees
    pair_sigma: np.ndarray | None = None  # (steps, pairs) volts, across Feeder.supply.pairs
    i_sigma: np.ndarray | None = None  # (steps, gauges) amperes, of Feeder.gauges
    power: np.ndarray | None = None  # (steps, devices) kVA drawn
    p_sigma: np.ndarray | None = None
    q_sigma: np.ndarray | None = None
    fit: np.ndarray | None = None  # (steps,) chi-square for each reading; about 1 where the model fits
    suspects: pd.DataFrame | None = None  # time, channel, reading, expected, sigmas
    incidents: pd.DataFrame | None = None  # what is abnormal at each step; see events.py
    network: np.ndarray | None = None  # (steps,) of Feeder: the one in force, with the inferred switching

    def __repr__(self) -> str:
        return f"<Estimate of {self.feeder.name}: {len(self.time):,} steps, {len(self.nodes):,} nodes>"

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.feeder.nodes

    @property
    def devices(self) -> tuple[str, ...]:
        return self.feeder.devices

    @property
    def status(self) -> np.ndarray:
        return np.array(STATUSES)[self.code]

    @property
    def dead(self) -> np.ndarray:
        """(steps, nodes): the phase nodes that the script supplies, and that are at 0 V."""
        return (self.voltages == 0) & self.feeder.phase_nodes

    @property
    def events(self) -> pd.DataFrame | None:
        """What happened, when, where and how probably."""
        return None if self.incidents is None else events(self.incidents)

    def networks(self) -> Iterator[tuple[np.ndarray, Feeder]]:
        """The steps of each network in force, and that network. It has the nodes, elements and controls of `feeder`."""
        if self.network is None:
            yield np.arange(len(self.time)), self.feeder
            return
        for feeder in dict.fromkeys(self.network):
            yield np.flatnonzero(self.network == feeder), feeder

    def __getitem__(self, steps: slice) -> "Estimate":
        """Consecutive steps."""
        time = self.time[steps]
        if len(time) == len(self.time):
            return self
        parts: dict[str, Any] = {
            name: each[steps] for name, each in vars(self).items() if isinstance(each, np.ndarray)
        }
        for name, table in vars(self).items():
            if isinstance(table, pd.DataFrame) and len(table):
                parts[name] = table[table["time"].isin(time)].reset_index(drop=True)
        return replace(self, time=time, **parts)

    @classmethod
    def joined(cls, parts: Iterator["Estimate"], time: pd.DatetimeIndex) -> "Estimate":
        """Each part is copied as it comes, so that the next can reuse its memory."""
        first = next(parts)
        if len(first.time) == len(time):
            return first
        arrays = {name: each for name, each in vars(first).items() if isinstance(each, np.ndarray)}
        whole: dict[str, Any] = {
            name: np.empty_like(each, shape=(len(time), *each.shape[1:])) for name, each in arrays.items()
        }
        tables: dict[str, list[pd.DataFrame]] = {
            name: [] for name, each in vars(first).items() if isinstance(each, pd.DataFrame)
        }
        done = 0
        for part in itertools.chain([first], parts):
            for name, array in whole.items():
                array[done : done + len(part.time)] = getattr(part, name)
            done += len(part.time)
            for name, pieces in tables.items():
                pieces.append(getattr(part, name))
        whole |= {name: pd.concat(pieces, ignore_index=True) for name, pieces in tables.items()}
        return replace(first, time=time, **whole)


class Estimator(ABC):
    def __init__(self, kind: str, sensors: Sensors) -> None:
        self.kind, self.sensors, self.feeder = kind, sensors, sensors.channels.feeder
        self.path: Path | None = None
        self.manifest: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<{self.kind} model of {self.feeder.name}>"

    @abstractmethod
    def chunks(self, readings: Readings, size: int, uncertainty: bool = True) -> Iterator[Estimate]:
        """Estimates consecutive runs of at most `size` steps. The results do not depend on the size."""

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """Arrays and plain values, enough for `restored`."""

    @classmethod
    @abstractmethod
    def restored(cls, kind: str, sensors: Sensors, parameters: dict[str, Any]) -> Self: ...

    def for_feeder(self, feeder: Feeder) -> "Estimator":
        """For its own feeder with further controls; see Feeder.with_controls."""
        further = some_of(feeder.controls[len(self.feeder.controls) :])
        raise InputError(
            f"this {self.kind} model was trained without {further}; train it again, or use wls or bayes"
        )

    def use_device(self, device: str | None) -> None:  # noqa: B027
        """Only networks run elsewhere than on the CPU."""


def chunk_steps(feeder: Feeder) -> int:
    width = max(len(feeder.nodes), 2 * len(feeder.devices))
    return max(64, CHUNK_VALUES // width // 64 * 64)
