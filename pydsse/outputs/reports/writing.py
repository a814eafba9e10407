"""Writes the page of a result that is held in memory."""

from pydsse.calibration.result import Calibration
from pydsse.calibration.validation import Validation
from pydsse.errors import InputError
from pydsse.storage import staging


def write_report(result: Validation | Calibration, path: staging.PathLike, *, force: bool = False) -> None:
    """Writes one HTML page that needs no network, as a command's `--report` does.

    Parameters
    ----------
    result : Validation or Calibration
        What `validate` or `calibrate` returned. The page of an estimate is written by `estimate_to_files`.
    path : path
        It appears only when it is complete.
    force : bool
        Replace a file that exists.

    Raises
    ------
    InputError
        If the result is of another kind, or the file exists.
    OSError
        If the file cannot be written.
    """
    from pydsse.outputs.reports import calibration, validation

    if isinstance(result, Validation):
        html = validation.page(result)
    elif isinstance(result, Calibration):
        html = calibration.page(result)
    else:
        raise InputError(
            f"write_report takes what validate or calibrate returns, not {type(result).__name__}; "
            "for an estimate, give estimate_to_files a report"
        )
    with staging.staged_file(path, force) as partial:
        partial.write_text(html, encoding="utf-8")
