"""A stored dataset: readings in the users' own formats, and the true states behind them."""

import uuid
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.metering.measure import Snapshots
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.migrations.stored import read_stored_feeder
from pydsse.storage import manifests, staging
from pydsse.storage.records import write_record
from pydsse.tables.layout import Layout
from pydsse.tables.reader import read_readings
from pydsse.tables.sensor_file import write_sensors

TEST_SHARE, VALIDATION_SHARE = 0.2, 0.1
MIN_STEPS = 10
ERRORS = "errors.csv"
REAL_SCRIPT = "Real.dss"


def _widths(feeder: Feeder) -> dict[str, tuple[type, tuple[int, ...]]]:
    """The type of each field of Snapshots, and its shape in one step."""
    return {
        "voltages": (np.complex128, (len(feeder.nodes),)),
        "currents": (np.complex128, (len(feeder.ports),)),
        "power": (np.complex128, (len(feeder.devices),)),
        "drawn": (np.complex128, (len(feeder.devices),)),
        "state": (np.float64, (len(feeder.controls),)),
        "source": (np.float64, ()),
    }


def bytes_a_step(feeder: Feeder, sensors: Sensors) -> int:
    return 8 * len(sensors.channels) + sum(
        np.dtype(kind).itemsize * int(np.prod(width)) for kind, width in _widths(feeder).values()
    )


class Dataset:
    """Steps split by time: `history` is the first 80% and `test` the rest. `fit` and `validation` divide the history."""

    def __init__(self, path: staging.PathLike) -> None:
        self.path = Path(path)
        self.manifest = manifests.read_manifest(self.path, "dataset")
        with manifests.refusing_damage(self.path):
            self.id = str(self.manifest["id"])
            self.steps = int(self.manifest["steps"])
            self.is_series = self.manifest["scenario"] != "uniform"
            self.hours = float(self.manifest["hours"])
        known = self.steps - round(TEST_SHARE * self.steps)
        fitted = known - max(1, round(VALIDATION_SHARE * known))
        self.history, self.test = slice(0, known), slice(known, self.steps)
        self.fit, self.validation = slice(0, fitted), slice(fitted, known)

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {self.steps:,} steps>"

    def require_splits(self) -> None:
        if self.steps < MIN_STEPS:
            raise InputError(
                f"{self.path} has {self.steps} steps, and splitting it needs at least {MIN_STEPS}"
            )

    @cached_property
    def feeder(self) -> Feeder:
        return read_stored_feeder(self.path, self.manifest)

    @cached_property
    def readings(self) -> Readings:
        table, sensors = (
            manifests.verified(self.path, self.manifest, name) for name in ("readings.parquet", "sensors.csv")
        )
        readings = read_readings(table, self.feeder, sensors, Layout(energy_hours=self.hours))
        if len(readings) != self.steps:
            raise InputError(f"{table} has {len(readings):,} steps, but the dataset has {self.steps:,}")
        return readings

    @cached_property
    def errors(self) -> pd.DataFrame | None:
        """How `feeder`, which is the real one, differs from the script that was given. None if it is the same."""
        if ERRORS not in self.manifest["files"]:
            return None
        return pd.read_csv(
            manifests.verified(self.path, self.manifest, ERRORS), dtype=str, keep_default_na=False
        )

    @cached_property
    def truth(self) -> Snapshots:
        """Mapped from disk, so only the steps that are used get read."""
        arrays = {}
        for name, (kind, width) in _widths(self.feeder).items():
            path = manifests.verified(self.path, self.manifest, f"{name}.npy")
            with manifests.refusing_damage(path):
                array = arrays[name] = np.asarray(
                    np.load(path, "r" if all(width) else None, allow_pickle=False)
                )
            if array.dtype != kind or array.shape != (self.steps, *width):
                raise InputError(f"{path} is damaged: it does not fit the feeder and the steps")
        return Snapshots(**arrays)


def load_dataset(path: staging.PathLike | None = None) -> Dataset:
    """Opens a dataset of any format so far: with no path, the newest under datasets/.

    Its files are read when first used. Raises InputError if it is missing, damaged or of a newer format.
    """
    if path is None and not staging.stored("dataset"):
        raise InputError("there is no dataset under datasets/; make one with: pydsse generate ieee37")
    return Dataset(staging.stored("dataset")[-1] if path is None else path)


class DatasetWriter(ExitStack):
    """Appends steps to a dataset's files, so that a long series is never in memory."""

    def __init__(self, folder: Path, feeder: Feeder, sensors: Sensors, steps: int) -> None:
        super().__init__()
        self._folder = folder
        self._feeder = feeder
        self._sensors = sensors
        self._parquet: pyarrow.parquet.ParquetWriter | None = None
        self._files, self._checksums = {}, {}
        for name, (kind, width) in _widths(feeder).items():
            path = folder / f"{name}.npy"
            file = self._files[name] = self.enter_context(path.open("wb"))
            np.lib.format.write_array_header_1_0(
                file, {"descr": np.dtype(kind).str, "fortran_order": False, "shape": (steps, *width)}
            )
            file.flush()
            self._checksums[name] = manifests.checksum(path)
        self._background = self.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] | None = None

    def append(self, snapshots: Snapshots, readings: Readings) -> None:
        """Returns while the truth is still being written, so the caller must not change it."""
        if self._writing:
            self._writing.result()
        self._writing = self._background.submit(self._append_truth, snapshots)
        self._append_readings(readings)

    def _append_truth(self, snapshots: Snapshots) -> None:
        for name, file in self._files.items():
            data = np.ascontiguousarray(getattr(snapshots, name)).ravel().data
            self._checksums[name] = zlib.crc32(data, self._checksums[name])
            file.write(data)

    def _append_readings(self, readings: Readings) -> None:
        has_gaps = bool(np.isnan(readings.values.sum()))
        columns = [
            pa.array(readings.time),
            *(pa.array(column, from_pandas=has_gaps) for column in readings.values.T),
        ]
        table = pa.table(columns, names=["time", *self._sensors.channels.names])
        if self._parquet is None:
            # Noisy doubles do not compress, but the zeros of unloaded nodes do.
            constant = [False, *(readings.values[:50] == readings.values[0]).all(axis=0)]
            codecs = {
                name: "lz4" if same else "none"
                for name, same in zip(table.column_names, constant, strict=True)
            }
            options = {
                "use_dictionary": False,
                "compression": codecs,
                "write_statistics": False,
                "write_page_checksum": True,
            }
            self._parquet = self.enter_context(
                pyarrow.parquet.ParquetWriter(self._folder / "readings.parquet", table.schema, **options)
            )
        self._parquet.write_table(table)

    def finish(self, facts: dict[str, Any]) -> None:
        if self._writing:
            self._writing.result()
        self.close()
        write_sensors(self._sensors, self._folder / "sensors.csv")
        write_record(self._feeder.portable(), self._folder / "feeder.safetensors")
        checksums: dict[str, int | None] = {f"{name}.npy": total for name, total in self._checksums.items()}
        facts = {
            "id": uuid.uuid4().hex,
            "feeder": self._feeder.name,
            "fingerprint": self._feeder.fingerprint,
            **facts,
        }
        manifests.write_manifest(
            self._folder, "dataset", facts, checksums | {"readings.parquet": None, "sensors.csv": None}
        )
