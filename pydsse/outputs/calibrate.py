"""The whole of `pydsse calibrate`: from a script and its meters' history to a folder that corrects it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydsse.calibration.diagnosis import diagnose
from pydsse.calibration.finding import COLUMNS, Finding, tabulated
from pydsse.calibration.history import History
from pydsse.calibration.mending import Mending, of_todays_network
from pydsse.calibration.proof import proven
from pydsse.calibration.result import Calibration
from pydsse.calibration.validation import on_feeder
from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.models.store import write_model
from pydsse.models.train import history_facts
from pydsse.opendss import corrections
from pydsse.opendss.loading import as_feeder, files_of, load_feeder
from pydsse.outputs.files import write_whole
from pydsse.progress import Progress, silent
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.plausibility import read_plausible

FINDINGS = "findings.csv"
MOST_READINGS = 40_000_000  # the latest, which the model is trained and validated on. It bounds the memory


def calibrate(
    feeder: Feeder | staging.PathLike,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    *,
    out: staging.PathLike | None = None,
    layout: Layout | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Calibration:
    """Finds where a feeder's script and its meters are wrong, corrects what is sure, and validates the result.

    Parameters
    ----------
    feeder : Feeder or path
        An OpenDSS script or a built-in name, or what `load_feeder` made of one. The script is never changed.
    readings : path, DataFrame, or a list of them
        The meters' history, with voltages at two buses or more. Two weeks of smart meters' kWh and volts is enough.
    sensors : path or DataFrame, optional
        Each channel's accuracy.
    out : path, optional
        The folder for Master.dss, corrections.dss, findings.csv and a trained model. By default the next free
        name under models/.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    force : bool
        Replace the folder `out`.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    Calibration
        With the table `findings`, the corrected `feeder`, the validations `before` and `after`, and the `path`.

    Raises
    ------
    InputError
        If an input cannot be used, the history is too short or has too few voltage meters, or `out` exists.
    """
    staging.check_folder_is_free("model", out, force)
    if not isinstance(feeder, Feeder) and (Path(feeder) / "model.json").exists():
        raise InputError(
            f"{feeder} is a model, and calibrate corrects a script: give the feeder's master file"
        )
    original = as_feeder(feeder)
    original.require_estimable()
    if not original.script:
        raise InputError(f"calibrate corrects a script, and no script has the changes to {original.name}")
    if out is not None:
        sources = readings if isinstance(readings, list | tuple) else [readings]
        staging.check_not_input(out, [*files_of(original), *sources, sensors])

    history, recent = _read(read_plausible(readings, original, sensors, layout))
    diagnosis = diagnose(history, progress)
    recent = of_todays_network(recent, diagnosis.findings)
    mending = Mending(diagnosis.model, diagnosis.findings, recent)
    mended = mending.mended(recent)

    with staging.staged_folder("model", out, f"{original.name}-calibrated", force) as staged:

        def corrected(findings: list[Finding]) -> Feeder:
            edits = [(_comment(each), each.commands) for each in findings if each.applied and each.commands]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PydsseWarning)  # they were given for the script itself
                return load_feeder(corrections.write_scripts(original, edits, staged.path))

        findings, feeder, before, after = proven(
            diagnosis.findings, diagnosis.model.names(), mended, corrected, progress
        )
        details = tabulated(findings)
        write_whole(details[COLUMNS], staged.path / FINDINGS, FINDINGS)
        model = mending.for_real_meters(
            ClassicalEstimator.fitted("bayes", on_feeder(mended, feeder), progress)
        )
        span = [history.time[k].isoformat() for k in (0, -1)]
        write_model(model, staged.path, history_facts(recent) | {"calibrated_on": span})
    return Calibration(
        path=staged.final,
        original=original,
        feeder=replace(feeder, script=str(staged.final.absolute() / corrections.MASTER)),
        details=details,
        before=before,
        after=after,
        history=recent,
        readings=diagnosis.readings,
        modelled_before=diagnosis.modelled_before,
        modelled_after=diagnosis.modelled_after,
    )


def _read(whole: Readings) -> tuple[History, Readings]:
    """Also the latest readings. They are copied where that lets the rest of a long history be freed."""
    steps = MOST_READINGS * len(whole) // max(sum(each.values.size for each in whole.series), 1)
    history, recent = History.of(whole), whole[-max(steps, 1) :]
    if steps < len(whole):
        recent = replace(
            recent, series=tuple(replace(each, values=each.values.copy()) for each in recent.series)
        )
    return history, recent


def _comment(finding: Finding) -> str:
    return f"{finding.kind} of {finding.element}: {finding.found}, not {finding.model}"
