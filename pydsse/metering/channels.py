"""A channel is `quantity:place`. This resolves names against a feeder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pydsse.errors import InputError, nearest
from pydsse.grid.feeder import Feeder
from pydsse.metering.quantities import ENERGY, QUANTITIES, QUANTITY


def normalised(name: object) -> str:
    return re.sub(r"\s*:\s*", ":", str(name).strip().lower())


@dataclass(frozen=True, eq=False)
class Channels:
    """Arrays by channel. `index` counts the feeder's nodes, devices, terminals or controls, as `place` says."""

    feeder: Feeder
    names: tuple[str, ...]
    quantity: np.ndarray  # energy is listed as p or q
    place: np.ndarray
    index: np.ndarray
    other: np.ndarray  # the second node of a pair, else the ground: len(nodes)

    def __len__(self) -> int:
        return len(self.names)

    def of(self, *quantities: str) -> np.ndarray:
        return np.isin(self.quantity, quantities)

    def __getitem__(self, which: np.ndarray) -> "Channels":
        names = tuple(self.names[k] for k in np.arange(len(self))[which])
        return Channels(
            self.feeder, names, self.quantity[which], self.place[which], self.index[which], self.other[which]
        )

    @cached_property
    def is_energy(self) -> np.ndarray:
        return np.array([name.split(":")[0] in ENERGY for name in self.names], dtype=bool)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """Equal for channels that measure the same thing."""
        return tuple(
            f"{quantity}:{name.split(':', 1)[1]}"
            for quantity, name in zip(self.quantity, self.names, strict=True)
        )

    @cached_property
    def meter(self) -> np.ndarray:
        """Channels at one place share a number."""
        return np.unique([name.split(":", 1)[1] for name in self.names], return_inverse=True)[1]

    @cached_property
    def node(self) -> np.ndarray:
        """A node at each channel's place, or −1 for a control."""
        feeder, node = self.feeder, np.where(self.place == "control", -1, self.index)
        first_branch = np.searchsorted(feeder.branches.device, self.index[self.place == "device"])
        node[self.place == "device"] = feeder.branches.ends[first_branch].min(axis=1)
        node[self.place == "terminal"] = feeder.terminals.node[self.index[self.place == "terminal"]]
        return node


def parse_channels(feeder: Feeder, names: Iterable[str]) -> Channels:
    lists = {
        "node": feeder.nodes,
        "device": feeder.devices,
        "terminal": feeder.terminals.names,
        "control": feeder.controls,
    }
    known = {place: {name: k for k, name in enumerate(listed)} for place, listed in lists.items()}
    cleaned = tuple(map(normalised, names))
    parsed = [_parse(name, known, feeder) for name in cleaned]
    quantity, place, index, other = ([row[k] for row in parsed] for k in range(4))
    return Channels(
        feeder,
        cleaned,
        np.array(quantity, "U6"),
        np.array(place, "U8"),
        np.array(index, np.int64),
        np.array(other, np.int64),
    )


def _parse(name: str, known: dict[str, dict[str, int]], feeder: Feeder) -> tuple[str, str, int, int]:
    written, colon, where = name.partition(":")
    quantity, nodes = ENERGY.get(written, written), known["node"]
    if not colon or quantity not in QUANTITY:
        raise InputError(
            f"{name!r} is not a channel: write quantity:place, with one of {', '.join(QUANTITIES)}"
        )
    found = []
    for place in QUANTITY[quantity].places:
        if place == "pair" and where.count(".") == 2:
            bus, first, second = where.split(".")
            if first != second and f"{bus}.{first}" in nodes and f"{bus}.{second}" in nodes:
                found.append((quantity, place, nodes[f"{bus}.{first}"], nodes[f"{bus}.{second}"]))
        elif (key := name if place == "control" else where) in known.get(place, ()):
            found.append((quantity, place, known[place][key], len(nodes)))
    if len(found) > 1:
        raise InputError(
            f"channel {name} could be at the {found[0][1]} or at the {found[1][1]} of that name; rename one"
        )
    if not found:
        places = [place for place in QUANTITY[quantity].places if place != "pair"]
        options = (
            key if place == "control" else f"{written}:{key}" for place in places for key in known[place]
        )
        raise InputError(
            f"the feeder has no {' or '.join(places)} for channel {name}{nearest(name, options)}"
        )
    if quantity == "v" and found[0][1] == "device":
        return quantity, *_service_voltage(feeder, found[0][2])
    return found[0]


def _service_voltage(feeder: Feeder, device: int) -> tuple[str, int, int]:
    """A customer's meter reads between a one-phase device's terminals, or else its first phase to neutral or ground."""
    first, last = np.searchsorted(feeder.branches.device, [device, device + 1])
    ends, ground = feeder.branches.ends[first:last], len(feeder.nodes)
    is_delta = len(ends) > 1 and ends[0, 1] != ends[1, 1]
    node, other = (ends[0, 0], ground) if is_delta else sorted(ends[0], key=lambda end: end == ground)
    return "node" if other == ground else "pair", int(node), int(other)
