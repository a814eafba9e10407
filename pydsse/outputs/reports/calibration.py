"""The report of `pydsse calibrate`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pydsse.calibration.finding import CANNOT_TELL
from pydsse.calibration.result import Calibration
from pydsse.outputs import calibration_text
from pydsse.outputs.reports.comparison import ERROR, error_columns
from pydsse.outputs.reports.contents import (
    CHANCE,
    COLOURS,
    COUNT,
    TIME,
    Colour,
    Column,
    Section,
    Subject,
    Table,
    View,
    keys,
    stamps,
)
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.modelled_meters import ModelledMeters
from pydsse.outputs.reports.page import Page
from pydsse.outputs.summary_text import Fact, counted

_OPENINGS = {  # of the name of each kind of finding
    "phase": "Phase of",
    "transformer": "Transformer of",
    "capacitor": "Status of",
    "tap": "Tap of",
    "generation": "Generation at",
    "switch": "Status of",
    "under-recording": "A reason to inspect",
    "meter": "Readings of",
    "impedance": "Impedance of",
}
_CLASSES = {kind: Colour(colour, kind) for kind, colour in zip(_OPENINGS, (*COLOURS, "#b9c1cb"), strict=True)}
_REST = "`findings.csv` has every row."


def page(result: Calibration) -> str:
    """The HTML of a page that needs no network."""
    atlas = Atlas(result.original)
    meters = ModelledMeters(result, atlas)
    findings = result.details.reset_index(drop=True)
    findings["name"] = _names(findings)
    is_told = findings["found"] != CANNOT_TELL
    told, untold = findings[is_told], findings[~is_told]
    is_impedance = told["kind"] == "impedance"
    parts = {"Connections, devices and meters": told[~is_impedance], "Impedances": told[is_impedance]}

    views = [
        _view("Findings", "Errors in the model or its meters.", told),
        _view("Cannot tell", "What the readings neither confirm nor correct.", untold),
        *meters.views(),
    ]
    sections = [
        Section("Map", [atlas.map(views)]),
        Section("Findings", [_findings_table(title, rows) for title, rows in parts.items() if len(rows)])
        if len(told)
        else Section("Findings", text="The readings show no error in the model."),
        Section("Before and after", [_validations(result), meters.spread(), meters.table()]),
    ]
    if len(untold):
        text = "These stay as the model has them, and their doubt stays in the error bars."
        sections.insert(2, Section("Cannot tell", [_untold_table(untold)], text))
    subjects = [*(_subject(row, atlas, meters) for row in findings.itertuples()), *meters.subjects()]
    opening = views[0].subjects[0] if len(told) else meters.worst
    return Page(
        "Calibration",
        result.original.name,
        calibration_text.scope(result),
        _facts(result, told, meters),
        sections,
        [calibration_text.first_findings(result)],
        subjects=subjects,
        opening=opening,
        search_hint="Find a customer, element or meter",
        spans=meters.spans,
        envelopes=meters.envelopes(),
    ).html()


def _names(findings: pd.DataFrame) -> pd.Series:
    """Distinct, though one element may have several findings of a kind."""
    names = pd.Series([f"{_OPENINGS[row.kind]} {row.element}" for row in findings.itertuples()], dtype=str)
    number = names.groupby(names).cumcount() + 1
    return names.where(number == 1, names + " (" + number.astype(str) + ")")


def _subject(finding: Any, atlas: Atlas, meters: ModelledMeters) -> Subject:
    buses = atlas.buses_of(finding.element) or atlas.buses_of(finding.bus) or [atlas.source]
    charts, related = meters.evidence(finding.element, atlas.tree.farthest(buses))
    return Subject("finding", finding.name, buses, charts, finding.note, related)


def _facts(result: Calibration, told: pd.DataFrame, meters: ModelledMeters) -> list[Fact]:
    topics = {"Hidden meters": "before-and-after", "Cannot tell": "cannot-tell"}
    applied = int(told["applied"].sum())
    first = Fact(
        "Corrections", f"{applied:,} applied", f"of {counted(len(told), 'finding')}", topic="findings"
    )
    return [
        first,
        meters.fact(),
        *(replace(fact, topic=topics.get(fact.label, "")) for fact in calibration_text.facts(result)),
    ]


def _view(label: str, text: str, findings: pd.DataFrame) -> View:
    """Impedances are many and slight, so they lie beneath the rest."""
    is_impedance = findings["kind"] == "impedance"
    findings = findings.loc[is_impedance.sort_values(kind="stable").index]
    kinds = [kind for kind in _CLASSES if kind in set(findings["kind"])]
    return View(
        label,
        text,
        keys("finding", findings["name"]),
        [kinds.index(kind) for kind in findings["kind"]],
        classes=[_CLASSES[kind] for kind in kinds],
        prominent=int((~is_impedance).sum()),
        notes=[f"model: {row.model}; found: {row.found}" for row in findings.itertuples()],
    )


def _findings_table(title: str, findings: pd.DataFrame) -> Table:
    columns = [
        Column("finding", findings["name"].tolist()),
        Column("model", findings["model"].tolist()),
        Column("found", findings["found"].tolist()),
        Column.of_figures("probability", findings["probability"], CHANCE),
        Column("applied", np.where(findings["applied"], "yes", "no").tolist()),
        Column.of_figures("customers", findings["customers"], COUNT, is_listed=False),
        Column.of_figures("effect on their voltage", findings["effect"], ERROR, is_listed=False),
        Column("since", stamps(findings["since"]), TIME, is_listed=False),
    ]
    text = "Those that matter most come first. Only confident ones are applied."
    return Table(
        title,
        columns,
        keys("finding", findings["name"]),
        text,
        _REST,
        findings["note"].tolist(),
    )


def _untold_table(findings: pd.DataFrame) -> Table:
    columns = [
        Column("question", findings["name"].tolist()),
        Column("model", findings["model"].tolist()),
        Column.of_figures("customers", findings["customers"], COUNT),
    ]
    return Table(
        "What the readings leave open",
        columns,
        keys("finding", findings["name"]),
        "",
        _REST,
        findings["note"].tolist(),
    )


def _validations(result: Calibration) -> Table:
    scores = pd.concat(
        [result.before.scores.assign(model="before"), result.after.scores.assign(model="after")]
    )
    scores = scores[scores["test"] == "meters"].sort_values("method", kind="stable")
    columns = [
        Column("method", (scores["method"] + ", " + scores["model"]).tolist()),
        *error_columns(scores),
    ]
    text = "Errors at meters that were hidden from the estimate, as shares of the nominal voltage."
    return Table("Hidden meters", columns, text=text)
