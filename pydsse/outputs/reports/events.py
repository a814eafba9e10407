"""The events in an estimate's report: when, where, and who was without supply."""

import numpy as np
import pandas as pd

from pydsse.outputs.reports.contents import (
    CHANCE,
    COLOURS,
    COUNT,
    EVENT,
    TIME,
    Colour,
    Column,
    Format,
    Section,
    Subject,
    Table,
    TimeChart,
    View,
    keys,
    stamps,
)
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.maps import Atlas
from pydsse.outputs.reports.places import Places
from pydsse.outputs.reports.spans import Flag, wall_clock
from pydsse.outputs.summary import event_columns

_CONTEXT = 12  # spans on each side of an event, at least, that its charts open with


class Events:
    def __init__(self, history: History, atlas: Atlas) -> None:
        self._history = history
        self._atlas = atlas
        self._table = table = pd.DataFrame(event_columns(history.tally))
        self._first, self._last = (history.time.searchsorted(table[name]) for name in ("start", "end"))
        self._last = np.minimum(self._last, len(history.time) - 1)
        self._milliseconds = wall_clock(history.time) / 1000
        self._starts = stamps(table["start"])
        self._names = [
            f"Loss of supply, {start}"
            if place.startswith("vsource.")
            else f"{kind.capitalize()} at {place}, {start}"
            for kind, place, start in zip(table["kind"], table["likeliest"], self._starts, strict=True)
        ]
        self._buses = [atlas.buses_of(place) for place in table["likeliest"]]
        self._areas = [self._cut_off(k) if kind == "outage" else [] for k, kind in enumerate(table["kind"])]

    def _cut_off(self, event: int) -> list[int]:
        """The buses that were dead meanwhile and lie behind its element, since another outage may overlap it."""
        history, tree = self._history, self._atlas.tree
        if "dead" not in history.voltage.layers or not self._buses[event]:
            return []
        first, last = history.spans.of_steps(np.array([self._first[event], self._last[event]]))
        points = history.tally.points
        dead = np.unique(
            points.bus[(history.voltage.layers["dead"][first : last + 1, : len(points.bus)] > 0).any(axis=0)]
        )
        return dead[self._atlas.behind(tree.farthest(self._buses[event]), dead)].tolist()

    def flags(self) -> list[Flag]:
        flags = []
        for kind, rows in self._table.groupby("kind").indices.items():
            steps = np.zeros(len(self._history.time), bool)
            for k in rows:
                steps[self._first[k] : self._last[k] + 1] = True
            flags.append(Flag(f"{kind} event", EVENT, steps, is_washed=False))
        return flags

    def subjects(self, places: Places, supplied: TimeChart, known: dict[str, str]) -> list[Subject]:
        """`known` takes an element's name to its key."""
        feeder, spans = self._atlas.feeder, self._history.spans
        device_bus = np.array(self._atlas.device_bus, int)
        subjects = []
        for k, row in enumerate(self._table.itertuples()):
            buses, area = self._buses[k], self._areas[k]
            charts = [supplied]
            if buses:
                bus = self._atlas.tree.farthest(buses)
                charts = [*places.voltage_chart(bus, f"Voltage at {feeder.buses.names[bus]}"), supplied]
            named = [word for word in row.element.split() if word not in ("or", "via")]
            related = [
                known[name] for word in named for name in (word, word.rpartition(".")[0]) if name in known
            ]
            cut_off = np.flatnonzero(np.isin(device_bus, area) & feeder.loads)
            related += keys("customer", (feeder.devices[device] for device in cut_off))
            first, last = spans.of_steps(np.array([self._first[k], self._last[k]]))
            context = max(last - first, _CONTEXT)
            steps = (
                spans.starts[max(first - context, 0)],
                spans.stops[min(last + context, len(spans) - 1)] - 1,
            )
            text = f"The readings point to {row.element}." if len(named) > 1 else ""
            window = self._milliseconds[list(steps)].tolist()
            subjects.append(Subject("event", self._names[k], buses, charts, text, related, (), area, window))
        return subjects

    def view(self) -> View:
        table = self._table
        kinds = list(dict.fromkeys(["outage", *table["kind"]]))
        order = [
            k for k in np.argsort(-table["kwh_not_supplied"].to_numpy(), kind="stable") if self._buses[k]
        ]
        return View(
            "Events",
            "Each at its likeliest element. What lost supply is shaded.",
            keys("event", (self._names[k] for k in order)),
            [kinds.index(table["kind"][k]) for k in order],
            classes=[Colour(colour, kind) for kind, colour in zip(kinds, (EVENT, *COLOURS), strict=False)],
            prominent=len(order),
            area=sorted({bus for area in self._areas for bus in area}),
        )

    def section(self) -> Section:
        table = self._table
        if not self._history.tally.state.events.is_inferred:
            return Section("Events", text="A network does not look for outages or switching.")
        if table.empty:
            return Section("Events", text="The readings show no outage and no unreported switching.")
        is_outage = table["kind"] == "outage"
        stretches = self._milliseconds[np.column_stack([self._first, self._last])].tolist()
        columns = [
            Column("event", [name.rpartition(", ")[0] for name in self._names]),
            Column("first step", self._starts, TIME),
            Column("last step", stamps(table["end"]), TIME, is_listed=False),
            Column.of_figures("probability", table["probability"], CHANCE),
            Column.of_figures("customers", table["customers"].where(is_outage), COUNT),
            Column.of_figures(
                "kWh not supplied", table["kwh_not_supplied"].where(is_outage), Format("significant", 3)
            ),
            Column("when", stretches, Format("stretch")),
        ]
        text = "Open one to see who lost supply, and the other elements that would explain the same readings."
        rest = "`--events FILE` writes every row."
        return Section(
            "Events", [Table("Outages and switching", columns, keys("event", self._names), text, rest)]
        )
