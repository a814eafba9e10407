"""The report of `pydsse estimate`."""

from collections.abc import Mapping

import pandas as pd

from pydsse.estimator.interface import FAILED, NO_READINGS, POOR_FIT
from pydsse.outputs import summary_tables, summary_text
from pydsse.outputs.assets import assets
from pydsse.outputs.reports import rankings
from pydsse.outputs.reports.contents import (
    ALARM,
    CAUTION,
    COLOURS,
    GREY,
    Line,
    Section,
    Subject,
    TimeChart,
    key,
)
from pydsse.outputs.reports.events import Events
from pydsse.outputs.reports.history import LOST, METERED, SUPPLIED, UNMETERED, History
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.page import Page
from pydsse.outputs.reports.places import Places
from pydsse.outputs.reports.profile import voltage_profile
from pydsse.outputs.reports.spans import Flag
from pydsse.outputs.reports.views import loading_view, voltage_views
from pydsse.outputs.summary import Summary

_STATUS_FLAGS = (
    (NO_READINGS, "no readings", GREY),
    (POOR_FIT, "poor fit", CAUTION),
    (FAILED, "failed", ALARM),
)
_SUPPLIED = TimeChart(
    "Power into the feeder", "kW", [Line("supplied", "balance", SUPPLIED)], from_zero=True, height=150
)


def page(history: History, summary: Summary, meter_names: Mapping[str, str] | None = None) -> str:
    """The HTML of a page that needs no network. `meter_names` are the users' own, by channel or by place."""
    tally, meters = history.tally, history.meters
    atlas = Atlas(tally.feeder)
    table = assets(tally, meter_names)
    places, events = Places(history, atlas, table), Events(history, atlas)
    subjects = places.subjects()
    known = {each.name: key(each.kind, each.name) for each in subjects if each.kind != "bus"}
    subjects += [*events.subjects(places, _SUPPLIED, known), *meters.subjects(atlas, meter_names or {})]
    views = [*voltage_views(tally, atlas), loading_view(table), events.view(), meters.view(summary)]

    customers = table[table["kind"] == "customer"]
    sections = [Section("Map", [atlas.map(views)])]
    if len(customers):
        sections.append(Section("Customers", [rankings.customers_table(tally, customers), _range(history)]))
    sections.append(events.section())
    if tally.state.has_flows:
        sections += [_loading(table), _energy()]
    if summary["lowest"]:
        sections.append(Section("Nodes", [voltage_profile(history, atlas.tree), rankings.nodes_table(tally)]))
    sections.append(meters.section(summary))

    statuses = [Flag(label, colour, history.code == code) for code, label, colour in _STATUS_FLAGS]
    return Page(
        "State",
        summary["feeder"],
        summary_text.scope(summary),
        [fact for fact in summary_text.facts(summary) if fact.detail != summary["model_warning"]],
        sections,
        summary_tables.findings(summary),
        _notices(summary),
        subjects,
        opening=_opening(summary, table, events, subjects[0]),
        search_hint="Find a customer, bus or transformer",
        spans=history.spans,
        envelopes=history.envelopes(),
        flags=[*events.flags(), *statuses],
    ).html()


def _opening(summary: Summary, table: pd.DataFrame, events: Events, first: Subject) -> str:
    """The worst customer if one was outside the limits, or else the gravest event, or else the nearest customer."""
    if not summary["customers"]["outside"] and (gravest := events.view().subjects):
        return gravest[0]
    return key(table["kind"].iloc[0], table["name"].iloc[0]) if len(table) else key(first.kind, first.name)


def _notices(summary: Summary) -> list[str]:
    notices = []
    if summary["model_warning"]:
        notices.append(f"The feeder's model looks wrong: {summary['model_warning']}.")
    if not summary["lowest"]:
        notices.append("No step has a voltage.")
    elif not summary["voltage_metered"]:
        notices.append("No voltage is metered, so the level rests on the model's source.")
    return notices


def _range(history: History) -> TimeChart:
    limits = history.tally.limits
    lines = [Line("highest", "range", 1, COLOURS[0]), Line("lowest", "range", 0, COLOURS[1])]
    return TimeChart(
        "The highest and the lowest customer at each step", "pu", lines, (limits.low, limits.high)
    )


def _loading(table: pd.DataFrame) -> Section:
    kinds = ((kind, table[table["kind"] == kind]) for kind in ("transformer", "line"))
    return Section("Loading", [rankings.loading_table(kind, rows) for kind, rows in kinds if len(rows)])


def _energy() -> Section:
    flows = [
        Line("supplied", "balance", SUPPLIED),
        Line("metered customers", "balance", METERED, COLOURS[2]),
        Line("other customers, estimated", "balance", UNMETERED, COLOURS[4]),
    ]
    losses = [Line("lines and transformers", "balance", LOST, COLOURS[1])]
    return Section(
        "Energy",
        [
            TimeChart("Power into the feeder, and where it went", "kW", flows, from_zero=True),
            TimeChart(
                "Losses", "kW", losses, from_zero=True, text="The tables of loading sort by loss.", height=150
            ),
        ],
    )
