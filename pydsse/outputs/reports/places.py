"""The buses, customers, transformers and lines of an estimate's report, each with its charts."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd

from pydsse.outputs.reports.contents import COLOURS, INK, Line, Subject, TimeChart, key, keys
from pydsse.outputs.reports.history import History
from pydsse.outputs.reports.maps import Atlas


def phase_name(first: int, second: int) -> str:
    return f"phase {first}-{second}" if second else f"phase {first}"


def phase_colour(first: int, second: int) -> str:
    """Line-to-line voltages have colours of their own."""
    return COLOURS[(first - 1 + 3 * bool(second)) % len(COLOURS)]


def _grouped(owners: np.ndarray, members: Iterable[int] | None = None) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for owner, member in zip(
        owners.tolist(), range(len(owners)) if members is None else members, strict=True
    ):
        groups[owner].append(member)
    return groups


class Places:
    def __init__(self, history: History, atlas: Atlas, assets: pd.DataFrame) -> None:
        self._history = history
        self._atlas = atlas
        self._meters = history.meters
        self._channels = channels = history.meters.channels
        tally = history.tally
        self._feeder = tally.feeder
        self._limits = (tally.limits.low, tally.limits.high)
        self._controlled = channels.feeder.controlled
        self._has_flows = tally.state.has_flows
        listed, known = assets.set_index("name")["meters"].dropna().to_dict(), set(channels.names)
        self._aliases = {
            name: [each for each in meters.split("; ") if each not in known]
            for name, meters in listed.items()
        }
        self._phases = history.joined(tally.points.phases.T, tally.customers.points.phases.T).T.tolist()
        self._base_volts = (
            history.joined(tally.points.base_volts, tally.customers.points.base_volts).round(2).tolist()
        )
        self._points_at_bus = _grouped(tally.points.bus)
        self._phase = np.append(channels.feeder.phase * channels.feeder.phase_nodes, 0).tolist()

        read = np.flatnonzero(channels.of("v", "vre") & np.isfinite(self._meters.base_volts))
        self._voltmeters_at_bus = _grouped(channels.feeder.buses.of_node[channels.index[read]], read.tolist())
        powers = np.flatnonzero(channels.of("p") & (channels.place == "device"))
        self._wattmeters = _grouped(channels.index[powers], powers.tolist())
        self._meters_of: dict[str, list[str]] = defaultdict(list)
        for name, place in zip(channels.names, channels.place.tolist(), strict=True):
            owner = name.partition(":")[2]
            self._meters_of[owner.rpartition(".")[0] if place == "terminal" else owner].append(name)

    def subjects(self) -> list[Subject]:
        return [*self._devices(), *self._buses(), *self._elements()]

    def voltage_chart(self, bus: int, title: str = "Voltage") -> list[TimeChart]:
        """None for a bus that the script does not supply."""
        columns = self._points_at_bus[bus]
        drawn = [tuple(self._phases[k]) for k in columns]
        voltmeters = [k for k in self._voltmeters_at_bus[bus] if self._phases_read(k) in drawn]
        return self._voltage(title, columns, voltmeters)

    def _phases_read(self, channel: int) -> tuple[int, int]:
        return self._phase[self._channels.index[channel]], self._phase[self._channels.other[channel]]

    def _voltage(self, title: str, columns: list[int], channels: list[int]) -> list[TimeChart]:
        lines = [
            Line(
                phase_name(*self._phases[k]),
                "voltage",
                k,
                phase_colour(*self._phases[k]),
                base_volts=self._base_volts[k],
            )
            for k in columns
        ]
        for k in channels:
            phases = self._phases_read(k)
            label = f"reading, {phase_name(*phases)}" if len(columns) > 1 else "reading"
            colour = phase_colour(*phases) if len(channels) > 1 and len(columns) > 1 else INK
            lines += self._meters.per_unit_lines(k, label, colour)
        return [TimeChart(title, "pu", lines, self._limits)] if columns else []

    def _buses(self) -> list[Subject]:
        subjects = []
        for bus, name in enumerate(self._feeder.buses.names):
            charts = self.voltage_chart(bus)
            text = "" if charts else "The model gives this bus no supply."
            nodes = [self._history.tally.points.names[k] for k in self._points_at_bus[bus]]
            subjects.append(Subject("bus", name, [bus], charts, text, aliases=nodes))
        return subjects

    def _devices(self) -> list[Subject]:
        """A customer's voltage has the readings that are named for it or, without any, those at its nodes."""
        feeder, channels = self._feeder, self._channels
        points = _grouped(feeder.supply.device)
        nodes = self._history.tally.customers.points.node.tolist()
        columns = self._history.customer_column.tolist()
        serving = feeder.service_points.transformer.tolist()
        subjects = []
        for device, (name, bus) in enumerate(zip(feeder.devices, self._atlas.device_bus, strict=True)):
            is_load = bool(feeder.loads[device])
            at_bus, own = self._voltmeters_at_bus[bus], self._meters_of[name]
            voltmeters = [k for k in at_bus if channels.names[k] in own] or [
                k for k in at_bus if channels.index[k] in [nodes[point] for point in points[device]]
            ]
            if is_load:
                charts = self._voltage("Voltage", [columns[point] for point in points[device]], voltmeters)
            else:
                charts = self.voltage_chart(bus)
            text = "" if charts else "The model gives it no supply."
            if self._has_flows:
                read = [line for k in self._wattmeters[device] for line in self._meters.lines(k)]
                lines = [Line("estimate", "power", device), *read]
                charts.append(TimeChart("Power drawn", "kW", lines, from_zero=True, height=150))
            related = keys("meter", dict.fromkeys([*own, *(channels.names[k] for k in voltmeters)]))
            if serving[device] >= 0:
                related.append(key("transformer", feeder.elements.names[serving[device]]))
            kind = "customer" if is_load else "device"
            subjects.append(Subject(kind, name, [bus], charts, text, related, self._aliases.get(name, ())))
        return subjects

    def _elements(self) -> list[Subject]:
        """The lines and the transformers, and whatever else has a tap or a status."""
        feeder, loading = self._feeder, self._history.tally.loading
        rated = {int(loading.element[k]): k for k in np.unique(loading.owner).tolist() if self._has_flows}
        controls = {control.element: k for k, control in enumerate(self._controlled)}
        capacitors = np.flatnonzero(feeder.elements.kind == "capacitor").tolist()
        subjects = []
        for element in dict.fromkeys([*loading.element.tolist(), *controls, *capacitors]):
            name, ends = feeder.elements.names[element], self._atlas.element_buses[element]
            kind = str(feeder.elements.kind[element]).replace("autotrans", "transformer")
            charts = []
            if element in rated:
                lines = [Line("worst phase", "loading", rated[element], scale=100)]
                title = "Current against its rating" if kind == "line" else "Loading against its nameplate"
                charts.append(TimeChart(title, "%", lines, (100,), from_zero=True))
            if element in controls:
                label = "tap" if self._controlled[controls[element]].winding else "status"
                title = "Tap, as a ratio" if label == "tap" else "Status: 0 is open"
                charts.append(TimeChart(title, "", [Line(label, "state", controls[element])], height=130))
            if ends and not (kind == "line" and charts):
                charts += self.voltage_chart(ends[-1], f"Voltage at {feeder.buses.names[ends[-1]]}")
            related = keys("meter", self._meters_of[name])
            subjects.append(Subject(kind, name, ends, charts, "", related, self._aliases.get(name, ())))
        return subjects
