"""Loads a feeder, and checks the native power flow against OpenDSS's base case."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pydsse.errors import FeederError, PydsseWarning, some_of
from pydsse.grid.feeder import Feeder
from pydsse.opendss import builtin
from pydsse.physics.solver import Solver

AGREEMENT_PU = 1e-6


def load_feeder(feeder: str | os.PathLike[str]) -> Feeder:
    """Reads ieee13, ieee34, ieee37, ieee123 or the path of an OpenDSS script.

    Returns the feeder with its controls settled at base load. Raises FeederError, with the file and
    line or the element, if the script cannot be read or solved. Warns of devices that no source reaches,
    of any that the native power flow does not model, and of a base case that is not the script's own.
    """
    name = os.fspath(feeder)
    if name.lower() in builtin.NAMES and not Path(name).is_file():
        return builtin.stored(name.lower())
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise FeederError(
            f"{name} {found}; a feeder is an OpenDSS script or one of {', '.join(builtin.NAMES)}"
        )

    from pydsse.opendss.reader import read_feeder

    loaded = read_feeder(str(path))
    if unmodelled := _unmodelled(loaded):
        loaded = dataclasses.replace(loaded, unmodelled=unmodelled)
        warnings.warn(
            f"the native power flow does not model {some_of(unmodelled)}", PydsseWarning, stacklevel=2
        )
    if not loaded.energised.all():
        nodes = np.array(loaded.nodes)[~loaded.energised]
        devices = np.array(loaded.devices)[~loaded.live_devices]
        also = f", with {some_of(devices)}" if len(devices) else ""
        warnings.warn(
            f"no source reaches {some_of(nodes)}{also}: they stay at 0 V", PydsseWarning, stacklevel=2
        )
    return loaded


def as_feeder(feeder: Feeder | str | os.PathLike[str]) -> Feeder:
    """The feeder itself, or else what load_feeder makes of the name."""
    return feeder if isinstance(feeder, Feeder) else load_feeder(feeder)


def files_of(feeder: Feeder | str | os.PathLike[str]) -> Iterator[Path]:
    """A feeder's script and all that it includes, or the files in a model's folder. A built-in has none."""
    path = Path(feeder.script if isinstance(feeder, Feeder) else feeder).expanduser().absolute()
    if path.is_file():
        from pydsse.opendss.circuit import script_files

        yield from script_files(str(path))
    elif (path / "model.json").is_file():
        yield from sorted(each for each in path.iterdir() if each.is_file())


def _unmodelled(feeder: Feeder) -> tuple[str, ...]:
    if feeder.unmodelled:
        return feeder.unmodelled
    native = Solver.of(feeder).solve(feeder.nominal_power, with_currents=True)
    error = np.abs(native.voltages[0] - feeder.voltages) / feeder.base_volts
    # The power of a small device can be wrong and still move no voltage.
    scale = np.maximum(np.abs(feeder.nominal_power), np.abs(feeder.drawn_power)) + 1e-3
    misfit = np.nan_to_num(np.abs(native.drawn[0] - feeder.drawn_power) / scale, nan=1.0)
    worst = misfit.max(initial=0)
    if worst <= 1e-4 and error.max() <= AGREEMENT_PU:
        return ()
    if worst <= 1e-4 and (error <= AGREEMENT_PU + _round_off_pu(feeder, native.voltages[0])).all():
        warnings.warn(
            f"round-off limits the voltage at {feeder.nodes[int(np.argmax(error))]} to about {error.max():.0e} pu, "
            "because of near-zero impedances or a weak ground",
            PydsseWarning,
            stacklevel=3,
        )
        return ()
    if worst > 1e-5:  # the others are off only through the voltage
        return tuple(feeder.devices[k] for k in np.argsort(-misfit) if misfit[k] > worst / 5)
    node = int(np.argmax(error))
    return (f"the {'ungrounded system' if feeder.floating[node] else 'network'} at {feeder.nodes[node]}",)


def _round_off_pu(feeder: Feeder, voltages: np.ndarray) -> np.ndarray:
    """How far the last few bits of Y's diagonal move each voltage. No solver in double precision does better."""
    y = feeder.network
    nudged = dataclasses.replace(y, value=y.value * (1 + 8 * np.finfo(float).eps * (y.row == y.column)))
    moved = Solver(dataclasses.replace(feeder, network=nudged)).solve(feeder.nominal_power).voltages[0]
    return np.abs(moved - voltages) / feeder.base_volts
