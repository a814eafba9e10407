"""The CSV files that OpenDSS exports from its monitors, as blocks of readings."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from pydsse.errors import InputError
from pydsse.tables.blocks import Block
from pydsse.tables.cells import Table
from pydsse.tables.findings import Findings, option
from pydsse.tables.names.naming import Namer, Origin
from pydsse.tables.names.places import places_of
from pydsse.tables.names.streams import Stream
from pydsse.tables.numbers import Numbers
from pydsse.tables.timing.spacing import HOUR, SECOND
from pydsse.tables.timing.zones import as_index

_HOUR_ZERO = np.datetime64("2025-01-01T00:00", "us").astype(np.int64)  # as in generated datasets
_CLOCK = ["hour", "t(sec)"]
# Each column's quantity. The number counts the conductors of the monitored terminal.
_COLUMNS = {
    r"v(\d+)|\|v\|(\d+) \(volts\)": "v",
    r"vangle(\d+)": "vang",
    r"v(\d+)\.re": "vre",
    r"v(\d+)\.im": "vim",
    r"i(\d+)|\|i\|(\d+) \(amps\)": "i",
    r"iangle(\d+)": "iang",
    r"i(\d+)\.re": "ire",
    r"i(\d+)\.im": "iim",
    r"p(\d+) \(kw\)": "p",
    r"q(\d+) \(kvar\)": "q",
    r"s(\d+) \(kva\)": "s",
    r"ang(\d+)": "sang",
    r"tap \(pu\)": "tap",
    r"step_(\d+)": "status",
}
_ByConductor = dict[int, np.ndarray]


def is_monitor(table: Table) -> bool:
    return table.names[:2] == _CLOCK


def read_blocks(table: Table, namer: Namer, findings: Findings) -> list[Block]:
    """Raises InputError where the monitor's element is unknown, or it recorded nothing that is a channel."""
    element, nodes, is_first_terminal = _monitored(table, namer)
    numbers = Numbers(".", ",", findings, allows_words=False)
    parts = [numbers.columns(cells, table.names) for cells in table.batches(table.names, table.names)]
    if not parts:
        raise InputError(f"{table.label} has no rows of readings")
    hours, seconds, *columns = np.concatenate(parts, axis=1)
    if not np.isfinite(hours + seconds).all():
        raise InputError(f"{table.label} has readings but no time")
    recorded = _recorded(dict(zip(table.names[2:], columns, strict=True)))
    places = places_of(namer.feeder)
    channels = {
        name: values
        for name, values in _channels(recorded, element, nodes, is_first_terminal).items()
        if places.has(name)
    }
    if not channels:
        raise InputError(
            f"{table.label} holds no phase voltages, currents, powers or states of {element}; "
            "use a monitor in mode 0, 1, 2 or 6, and at terminal 1 for flows"
        )
    streams = [
        stream for name in channels if isinstance(stream := namer.stream(Origin(table.stem, name)), Stream)
    ]
    time = _HOUR_ZERO + np.round(hours * HOUR + seconds * SECOND).astype(np.int64)
    if zone := namer.layout.zone():  # a simulation's hours run on through a change of the clocks
        time += as_index(np.array([_HOUR_ZERO]), None).tz_localize(zone).asi8[0] - _HOUR_ZERO
    return [Block(table.label, namer.in_volts(streams), time, np.array([*channels.values()]).T, zone)]


def _monitored(table: Table, namer: Namer) -> tuple[str, list[str], bool]:
    """The element, the node at each conductor of the monitored terminal, and whether that is the first."""
    feeder = namer.feeder
    name = re.sub(r"^.*?_mon_(.*?)(_\d*)?$", r"\1", table.stem)
    row = namer.meters.get(table.stem) or namer.meters.get(name)
    if row is None and Path(feeder.script).is_absolute() and Path(feeder.script).is_file():
        from pydsse.opendss.monitors import monitored

        if found := monitored(feeder).get(name):
            return found
    element = row.place if row else places_of(feeder).named(name)
    if element in feeder.devices:
        ends = feeder.branches.ends[feeder.branches.device == feeder.devices.index(element)]
        conductors = list(dict.fromkeys([*ends[:, 0].tolist(), *ends[:, 1].tolist()]))
    else:
        terminals = zip(feeder.terminals.names, feeder.terminals.node.tolist(), strict=True)
        conductors = [node for terminal, node in terminals if terminal.rpartition(".")[0] == element]
    if not element:
        example = option(
            "--meter",
            name,
            feeder.terminals.names[0].rpartition(".")[0] if feeder.terminals.names else "ELEMENT",
        )
        raise InputError(
            f"{table.label}: the feeder has no monitor {name}; name its element, as in {example}"
        )
    return element, [(*feeder.nodes, "")[node] for node in conductors], True


def _recorded(columns: dict[str, np.ndarray]) -> dict[str, _ByConductor]:
    """By quantity, with polar powers and rectangular currents in the form that channels have."""
    recorded: dict[str, _ByConductor] = defaultdict(dict)
    for name, values in columns.items():
        for pattern, quantity in _COLUMNS.items():
            if found := re.fullmatch(pattern, name):
                recorded[quantity][int(next(filter(None, found.groups()), 1))] = values
    if any(0 in by_conductor for by_conductor in recorded.values()):  # sequence components
        return defaultdict(dict)
    for k, angle in recorded["sang"].items():
        power = recorded["s"].get(k, np.nan) * np.exp(1j * np.radians(angle))
        recorded["p"][k], recorded["q"][k] = power.real, power.imag
    for k, real in recorded["ire"].items():
        current = real + 1j * recorded["iim"].get(k, np.nan)
        recorded["i"][k], recorded["iang"][k] = np.abs(current), np.angle(current, deg=True)
    return recorded


def _channels(
    recorded: dict[str, _ByConductor], element: str, nodes: list[str], is_first: bool
) -> dict[str, np.ndarray]:
    channels = {}
    live = sum(map(bool, nodes))
    for quantity in ("v", "vang", "vre", "vim", "i", "iang", "p", "q"):
        by_conductor = recorded[quantity]
        is_voltage = quantity.startswith("v")
        if not (is_voltage or is_first):
            continue
        is_flow = element.startswith(("line.", "transformer.", "reactor."))
        if quantity in ("p", "q") and by_conductor and (not is_flow or len(by_conductor) == 1 < live):
            channels[f"{quantity}:{element}"] = np.sum([*by_conductor.values()], axis=0)
        elif len(by_conductor) >= min(live, 2):  # one column for several phases is their mean
            for k, node in enumerate(nodes, 1):
                if node and k in by_conductor:
                    place = node if is_voltage else f"{element}.{node.rpartition('.')[2]}"
                    channels[f"{quantity}:{place}"] = by_conductor[k]
    for quantity in ("tap", "status"):
        if recorded[quantity]:
            channels[f"{quantity}:{element}"] = np.sum([*recorded[quantity].values()], axis=0)
    return channels
