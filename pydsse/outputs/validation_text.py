"""A validation as the text that the terminal and the reports both show."""

import pandas as pd

from pydsse.calibration.validation import Validation
from pydsse.outputs.summary_text import Fact, Table, counted, when

TESTS = {"meters": "Hidden meters", "live": "Live"}
LEAST_INSIDE = 0.9  # of the readings that the 95% intervals should hold
LISTED = 10


def percent(per_unit: float) -> str:
    return "" if pd.isna(per_unit) else f"{per_unit:.3%}"


def _share(share: float) -> str:
    return "" if pd.isna(share) else f"{share:.1%}"


def scope(validation: Validation) -> str:
    first, last = (when(validation.time[k].isoformat()) for k in (0, -1))
    return f"the last {counted(len(validation.time), 'step')}, from {first} to {last}, which no fit has seen"


def facts(validation: Validation) -> list[Fact]:
    found = []
    scores = validation.scores.set_index(["test", "method"])
    for test in validation.predictions:
        ours, plain = scores.loc[test, "estimate"], scores.loc[test, "power flow"]
        detail = "off on average"
        if plain["readings"]:
            detail += f", where a power flow is {percent(plain['mae_pu'])} off"
        if pd.notna(ours["inside_95"]):
            detail += f"; the 95% intervals hold {_share(ours['inside_95'])}"
        found.append(
            Fact(TESTS[test], percent(ours["mae_pu"]), detail, bool(ours["inside_95"] < LEAST_INSIDE))
        )
    ours = scores.loc["meters", "estimate"]
    if pd.notna(own := ours["meters_own_pu"]):
        found.append(Fact("Meters' own error", percent(own), "RMS or so, which is part of each figure here"))
    else:
        found.append(Fact("Intervals", "none", f"from a {validation.model} model, so no coverage is given"))
    if left_out := int(ours["left_out"]):
        detail = "far from the nominal voltage, or at a step that has no estimate"
        found.append(Fact("Not scored", counted(left_out, "reading"), detail))
    if validation.refitted and validation.model != "nominal":
        tests = " and ".join(TESTS[test].lower() for test in validation.refitted)
        detail = f"on the earlier steps, since the model may have seen what is hidden ({tests})"
        found.append(Fact("Fitted again", validation.model, detail))
    return found


def tables(validation: Validation, listed: int = LISTED) -> list[Table]:
    """The scores, and the hidden meters that were predicted worst."""
    scores = [
        [
            f"{TESTS[row.test]}, {row.method}",
            f"{row.meters:,}",
            *map(percent, (row.mae_pu, row.median_pu, row.p95_pu, row.rmse_pu, row.varying_pu)),
            *map(_share, (row.inside_50, row.inside_95)),
        ]
        for row in validation.scores.itertuples()
    ]
    meters = validation.meters.query("test == 'meters'")
    worst = [
        [
            row.channel,
            *map(percent, (row.mae_pu, row.bias_pu, row.varying_pu)),
            _share(row.inside_95),
            percent(row.power_flow_mae_pu),
        ]
        for row in meters.nlargest(listed, "mae_pu").itertuples()
    ]
    return [
        Table(
            "Errors, as shares of the nominal voltage",
            ["test", "channels", "mean", "median", "95% below", "RMS", "varying", "50% holds", "95% holds"],
            scores,
            len(scores),
        ),
        Table(
            "Hidden meters, the worst first",
            ["channel", "mean error", "bias", "varying", "95% holds", "power flow"],
            worst,
            len(meters),
        ),
    ]
