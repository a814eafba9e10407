"""The step that an OpenDSS case is made of, and its folder."""

import datetime
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator.clocks import step_hours
from pydsse.estimator.interface import FAILED, Estimate, chunk_steps
from pydsse.opendss.loading import files_of
from pydsse.outputs.files import check_outputs
from pydsse.outputs.loading import conducting, losses
from pydsse.storage import staging

Time = str | datetime.datetime | np.datetime64
_AS_ESTIMATED = " as estimated at "  # in a case's first line


def master_file(folder: staging.PathLike) -> Path:
    """Raises InputError if a file has the folder's name."""
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"{folder} is a file; name a folder for the case")
    return Path(folder) / "Master.dss"


def check_is_a_case(master: Path) -> None:
    """Feeders' own scripts have a case's name too, and are never replaced."""
    if master.is_file():
        with master.open("rb") as file:
            if _AS_ESTIMATED.encode() not in file.readline():
                raise InputError(
                    f"{master} is not an earlier case, so it will not be replaced; choose another folder"
                )


def stamp_of(at: Time) -> pd.Timestamp:
    """Raises InputError for text that is not in the order of ISO 8601, which no one reads in two ways."""
    try:
        return pd.Timestamp(datetime.datetime.fromisoformat(at.strip()) if isinstance(at, str) else at)
    except (ValueError, TypeError):
        raise InputError(f"--at takes a time such as '2025-06-02 17:30', not {at!r}") from None


def step_at(time: pd.DatetimeIndex, at: Time) -> pd.Timestamp:
    """The step nearest to a time, which is the readings' local time unless it has an offset."""
    stamp = stamp_of(at)
    if stamp.tz is not None and time.tz is None:
        raise InputError(f"{at} has an offset and the readings have none; leave it out, or give --timezone")
    clock = time.tz_localize(None) if stamp.tz is None else time
    hours = np.abs((clock - stamp) / pd.Timedelta(hours=1))
    nearest = int(np.argmin(hours))
    if hours[nearest] > step_hours(time) / 2:
        raise InputError(
            f"no step is at {at}: they run from {time[0]} to {time[-1]}, and the nearest is {time[nearest]}"
        )
    if (clock == clock[nearest]).sum() > 1:
        raise InputError(f"{at} comes twice as the clocks go back; add its offset, as in {time[nearest]}")
    return time[nearest]


class CaseStep:
    """Takes estimates in order, and keeps the step at a time or else that of the peak supply."""

    def __init__(self, time: pd.DatetimeIndex, at: Time | None) -> None:
        self._at = None if at is None else step_at(time, at)
        self._peak = -np.inf
        self._step: Estimate | None = None

    def add(self, estimate: Estimate) -> None:
        if estimate.power is None:
            raise InputError(
                "a network estimates no loads for a case; use the feeder, or a wls or bayes model"
            )
        if self._at is None:
            merit = estimate.power.real.sum(axis=1) + losses(estimate, np.zeros(len(estimate.time)))[0]
        else:
            merit = np.where(estimate.time == self._at, 0, -np.inf)
        merit[estimate.code == FAILED] = -np.inf
        if merit[row := int(merit.argmax())] > self._peak:
            self._peak, self._step = merit[row], estimate[row : row + 1]

    def write(self, path: Path) -> dict[str, Any]:
        """Returns the step's `time`, and the `error_pu` of OpenDSS's solution."""
        from pydsse.opendss.case import AGREEMENT_PU, case_of

        if (step := self._step) is None or step.power is None:
            raise InputError(f"there is no case to write: the estimate failed at {self._at or 'every step'}")
        time, ((_, network),) = step.time[0].isoformat(" "), conducting(step)
        title = f"{network.name}{_AS_ESTIMATED}{time}"
        case = case_of(network, step.state[0], step.voltages[0], step.power[0], title)
        if case.error_pu > AGREEMENT_PU:
            problem = f"OpenDSS solves the case to voltages up to {case.error_pu:.1e} pu from the estimate"
            warnings.warn(problem, PydsseWarning, stacklevel=3)
        path.write_text(case.script, encoding="utf-8")
        return {"time": time, "error_pu": case.error_pu}


def write_case(
    estimate: Estimate, folder: staging.PathLike, at: Time | None = None, *, force: bool = False
) -> dict[str, Any]:
    """Writes one step of an estimate as Master.dss in a folder, which plain OpenDSS solves to the same voltages.

    Parameters
    ----------
    estimate : Estimate
        Of a feeder, or a wls or bayes model.
    folder : path
    at : str or datetime, optional
        The step, such as "2025-06-02 17:30". By default, that of the peak supply.
    force : bool
        Replace an earlier case. Any other Master.dss is never replaced.

    Returns
    -------
    dict
        The step's `time`, and `error_pu`, which is how far OpenDSS's solution is from the estimate.

    Raises
    ------
    InputError
        If no step is at that time, the step failed, the estimate is a network's, or the file exists.
    """
    master, chosen = master_file(folder), CaseStep(estimate.time, at)
    check_outputs([master], files_of(estimate.feeder), force)
    check_is_a_case(master)
    size = chunk_steps(estimate.feeder)
    for first in range(0, len(estimate.time), size):
        chosen.add(estimate[first : first + size])
    with staging.staged_file(master, force) as partial:
        return chosen.write(partial)
