"""The report of `pydsse validate`."""

import numpy as np
import pandas as pd
import scipy.special

from pydsse.calibration.predictions import Predictions
from pydsse.calibration.validation import Validation
from pydsse.outputs import validation_text
from pydsse.outputs.reports.comparison import (
    ERROR,
    HELD,
    error_columns,
    error_scale,
    error_view,
    holds,
    modelled,
)
from pydsse.outputs.reports.contents import (
    COLOURS,
    COUNT,
    GREY,
    INK,
    Column,
    Figure,
    Line,
    Section,
    Subject,
    Table,
    TimeChart,
    View,
    keys,
)
from pydsse.outputs.reports.figures import SHARE, axis, dotted, spread_of_errors, trace
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.page import Page
from pydsse.outputs.reports.spans import PU_RESOLUTION, Envelope, Spans
from pydsse.outputs.validation_text import TESTS

_TEST_COLOURS = {"meters": COLOURS[0], "live": COLOURS[2]}
_EXPLAINED = {
    "meters": "From all other meters. No fit or estimate saw this one.",
    "live": "From the live readings alone, with no smart meter and no voltage but the head's.",
}


def page(validation: Validation) -> str:
    """The HTML of a page that needs no network."""
    atlas = Atlas(validation.feeder)
    tests = validation.predictions
    is_read = np.any([~np.isnan(each.reading).all(axis=1) for each in tests.values()], axis=0)
    spans = Spans.of(validation.time[is_read], 7 * sum(len(each.channels) for each in tests.values()))
    envelopes = {
        f"{test} {name}": envelope
        for test, each in tests.items()
        for name, envelope in _envelopes(each, spans, is_read).items()
    }
    meters = _by_meter(validation)
    subjects = keys("meter", meters.index)
    sections = [
        Section("Map", [atlas.map(_views(meters, subjects))]),
        Section(
            "In all",
            [_scores(validation), _spread(validation), *_intervals(validation)],
            "Errors are shares of the nominal voltage. The power flow has the script's loads, scaled to the meters.",
        ),
        Section("By meter", [_meters_table(meters, subjects)]),
    ]
    return Page(
        "Validation",
        validation.feeder.name,
        f"Scored on {validation_text.scope(validation)}",
        validation_text.facts(validation),
        sections,
        validation_text.tables(validation),
        subjects=_subjects(validation, atlas),
        opening=subjects[0],
        search_hint="Find a meter",
        spans=spans,
        envelopes=envelopes,
    ).html()


def _envelopes(found: Predictions, spans: Spans, steps: np.ndarray) -> dict[str, Envelope]:
    base = found.base_volts
    sigma = None if found.sigma is None else found.sigma[steps] / base
    return {
        "reading": Envelope(spans, len(base), PU_RESOLUTION).add(0, found.reading[steps] / base),
        "estimate": modelled(spans, found.estimate[steps] / base, sigma),
        "power flow": modelled(spans, found.power_flow[steps] / base),
    }


def _subjects(validation: Validation, atlas: Atlas) -> list[Subject]:
    charts: dict[str, list[TimeChart]] = {}
    for test, found in validation.predictions.items():
        for k, (name, base) in enumerate(zip(found.channels.names, found.base_volts.tolist(), strict=True)):
            lines = [
                Line("power flow", f"{test} power flow", k, GREY, base_volts=base),
                Line("estimate", f"{test} estimate", k, _TEST_COLOURS[test], base_volts=base),
                Line("reading", f"{test} reading", k, INK, "readings", base_volts=base),
            ]
            charts.setdefault(name, []).append(TimeChart(TESTS[test], "pu", lines, text=_EXPLAINED[test]))
    return [Subject("meter", name, atlas.buses_of(name), own) for name, own in charts.items()]


def _by_meter(validation: Validation) -> pd.DataFrame:
    """The hidden meters, the worst first, with their live test's figures if there is one."""
    meters = validation.meters.set_index("channel")
    hidden, live = (meters[meters["test"] == test] for test in ("meters", "live"))
    return hidden.join(live.add_prefix("live_")).sort_values("mae_pu", ascending=False)


def _views(meters: pd.DataFrame, subjects: list[str]) -> list[View]:
    methods = {
        "Estimate": ("mae_pu", "The estimate's mean error at each meter, while that was hidden."),
        "Live": ("live_mae_pu", "The estimate's mean error at each meter, from the live readings alone."),
        "Power flow": ("power_flow_mae_pu", "A plain power flow's mean error at each meter."),
    }
    errors = {label: meters[column].to_numpy(float) for label, (column, _) in methods.items()}
    scale = error_scale(*errors.values())
    return [error_view(label, text, subjects, errors[label], scale) for label, (_, text) in methods.items()]


def _scores(validation: Validation) -> Table:
    scores = validation.scores
    tests = Column("test", [f"{TESTS[row.test]}, {row.method}" for row in scores.itertuples()])
    return Table("Errors and coverage", [tests, *error_columns(scores)])


def _meters_table(meters: pd.DataFrame, subjects: list[str]) -> Table:
    columns = [
        Column("channel", meters.index.tolist()),
        Column.of_figures("mean error", meters["mae_pu"], ERROR),
        Column.of_figures("bias", meters["bias_pu"], ERROR),
        Column.of_figures("varying", meters["varying_pu"], ERROR),
        holds("95% holds", meters["inside_95"]),
        Column.of_figures("power flow's error", meters["power_flow_mae_pu"], ERROR),
        Column.of_figures("live error", meters["live_mae_pu"], ERROR, is_listed=False),
        holds("live 95% holds", meters["live_inside_95"], is_listed=False),
        Column.of_figures("readings", meters["readings"], COUNT, is_listed=False),
    ]
    text = "The worst first. A bias is a steady error, of the meter or of the model; the rest is varying."
    return Table("Hidden meters", columns, subjects, text, "`--json` prints every row.")


def _error(found: Predictions, predicted: np.ndarray) -> np.ndarray:
    return ((predicted - found.reading) / found.base_volts)[found.scored]


def _spread(validation: Validation) -> Figure:
    errors = {}
    for (test, found), grey in zip(validation.predictions.items(), (GREY, COLOURS[1]), strict=False):
        errors[f"{TESTS[test]}, estimate"] = _TEST_COLOURS[test], _error(found, found.estimate)
        errors[f"{TESTS[test]}, power flow"] = grey, _error(found, found.power_flow)
    return spread_of_errors(errors)


def _intervals(validation: Validation) -> list[Figure]:
    claimed = np.append(np.arange(0, 1, 0.05), 0.99)
    traces = []
    for test, found in validation.predictions.items():
        if found.sigma is not None and found.scored.any():
            sigmas = np.sort(np.abs((found.estimate - found.reading) / found.sigma)[found.scored])
            held = np.searchsorted(sigmas, scipy.special.ndtri((1 + claimed) / 2)) / len(sigmas)
            traces.append(trace(TESTS[test], _TEST_COLOURS[test], claimed, held, "lines+markers"))
    layout = {
        "xaxis": axis("the interval should hold", tickformat=".0%"),
        "yaxis": axis("it held", tickformat=".0%"),
        "shapes": [dotted(0, 0, 1, 1)],
    }
    text = "On the dotted line the intervals are right. Below it they are too narrow, and above it too wide."
    return [Figure("Do the intervals hold?", traces, layout, SHARE, HELD, text)] if traces else []
