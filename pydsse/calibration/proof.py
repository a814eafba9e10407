"""Tries the corrections on meters and steps that they were not found from, and withdraws those that do harm."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from pydsse.calibration.finding import Finding
from pydsse.calibration.validation import Validation, on_feeder, validate_readings
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.progress import Progress

# A correction may leave either alone: a tap changes only the level, and a meter's own gain can hide a better course.
_ERRORS = ["mae_pu", "varying_pu"]


def proven(
    findings: list[Finding],
    names: list[str],
    readings: Readings,
    corrected: Callable[[list[Finding]], Feeder],
    progress: Progress,
) -> tuple[list[Finding], Feeder, Validation, Validation]:
    """The findings, the feeder that `corrected` makes of them, and the validations before and after.

    `names` are those of the channels that the findings count.
    """
    progress("validating", 0, 2)
    before = validate_readings(readings, tried=1, live=False)
    progress("validating", 1, 2)
    while True:
        feeder, edits = corrected(findings), [each for each in findings if each.applied and each.commands]
        after = validate_readings(on_feeder(readings, feeder), tried=1, live=False) if edits else before
        harmful = _harmful(edits, names, before, after)
        if not harmful:
            progress("validating", 2, 2)
            return findings, feeder, before, after
        findings = [replace(each, withdrawn=True) if each in harmful else each for each in findings]


def _harmful(edits: list[Finding], names: list[str], before: Validation, after: Validation) -> set[Finding]:
    """Those whose own meters got worse. Or, if all did together: the impedances, and failing those, everything."""
    change: pd.DataFrame = (
        after.meters.set_index("channel")[_ERRORS] - before.meters.set_index("channel")[_ERRORS]
    )
    typical = np.abs(change).median()

    def is_worse(finding: Finding) -> bool:
        return bool((change.reindex([names[k] for k in finding.channels]).mean() > typical).all())

    if own := {each for each in edits if len(each.channels) and is_worse(each)}:
        return own
    if not (change.mean() > 0).all():
        return set()
    return {each for each in edits if each.kind == "impedance"} or set(edits)
