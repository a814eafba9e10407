"""A calibration as the text that the terminal shows."""

from pydsse.calibration.finding import CANNOT_TELL
from pydsse.calibration.result import Calibration
from pydsse.outputs.summary_text import Fact, Table, counted
from pydsse.outputs.validation_text import LISTED, percent


def scope(result: Calibration) -> str:
    time, meters = result.readings.index, result.readings.shape[1]
    return f"{counted(len(time), 'interval')} from {time[0]:%Y-%m-%d} to {time[-1]:%Y-%m-%d}; {counted(meters, 'voltage meter')}"


def facts(result: Calibration) -> list[Fact]:
    is_told = result.details["found"] != CANNOT_TELL
    found = [
        Fact(str(kind).capitalize(), f"{len(rows):,}", f"found, and {rows['applied'].sum():,} applied")
        for kind, rows in result.details[is_told].groupby("kind", sort=False)
    ] or [Fact("Errors", "none", "found")]
    if unknown := int((~is_told).sum()):
        found.append(Fact("Cannot tell", f"{unknown:,}", "that the readings neither confirm nor correct"))
    before, after = (each.scores.iloc[0] for each in (result.before, result.after))
    for label, name, detail in (
        ("Hidden meters", "mae_pu", "off on average"),
        ("Less their gains", "varying_pu", "RMS"),
    ):
        found.append(Fact(label, percent(after[name]), f"{detail}, and {percent(before[name])} before"))
    return found


def first_findings(result: Calibration) -> Table:
    rows = [
        [
            row.kind,
            row.element,
            row.model,
            row.found,
            f"{row.probability:.0%}",
            "yes" if row.applied else "no",
        ]
        for row in result.details[:LISTED].itertuples()
    ]
    headings = ["Kind", "Element", "Model", "Found", "Probability", "Applied"]
    return Table("The findings that matter most", headings, rows, len(result.details))
