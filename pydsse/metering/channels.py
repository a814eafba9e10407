"""A channel is `quantity:place`. This resolves names against a feeder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pydsse.errors import InputError, nearest
from pydsse.grid.controls import control_named
from pydsse.grid.feeder import Feeder
from pydsse.grid.service_points import metered_ends
from pydsse.metering.quantities import ENERGY, QUANTITIES, QUANTITY


def normalised(name: object) -> str:
    return re.sub(r"\s*:\s*", ":", str(name).strip().lower())


@dataclass(frozen=True, eq=False)
class Channels:
    """Arrays by channel. `index` counts the feeder's nodes, devices, terminals, elements or controls, as `place` says."""

    feeder: Feeder  # with a control for every tap and status among the channels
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
        for k in np.flatnonzero(self.place == "element").tolist():
            node[k] = feeder.terminals.node[self.terminal_rows(k)[0]]
        return node

    def terminal_rows(self, channel: int) -> np.ndarray:
        """The rows of Feeder.terminals that a channel at a terminal, or the total at an element, adds up."""
        if self.place[channel] == "element":
            return self.feeder.terminals.of_element(self.index[channel])
        return self.index[channel : channel + (self.place[channel] == "terminal")]


def parse_channels(feeder: Feeder, names: Iterable[str]) -> Channels:
    """Raises InputError for a name that is not a channel of this feeder.

    A tap or a status that is none of the feeder's controls becomes one, in the `feeder` of the result.
    """
    cleaned = tuple(map(normalised, names))
    states = {name for name in cleaned if name.startswith(("tap:", "status:"))}.difference(feeder.controls)
    feeder = feeder.with_controls(sorted(name for name in states if control_named(feeder.elements, name)))
    lists = {"device": feeder.devices, "terminal": feeder.terminals.names, "control": feeder.controls}
    known = {place: {name: k for k, name in enumerate(listed)} for place, listed in lists.items()}
    known["node"] = feeder.node_index
    known["element"] = {feeder.elements.names[k]: k for k in feeder.terminals.element.tolist()}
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
    if len(found) > 1 and found[-1][1] == "element":  # Line.a.1 is a conductor of Line.a before it is a line
        found.pop()
    if len(found) > 1:
        raise InputError(
            f"channel {name} could be at the {found[0][1]} or at the {found[1][1]} of that name; rename one"
        )
    if not found:
        raise _unknown(name, quantity, known, feeder)
    if quantity == "v" and found[0][1] == "device":
        node, other = metered_ends(feeder.branches, found[0][2], len(nodes))
        return quantity, "node" if other == len(nodes) else "pair", node, other
    return found[0]


def _unknown(name: str, quantity: str, known: dict[str, dict[str, int]], feeder: Feeder) -> InputError:
    written, elements = name.partition(":")[0], feeder.elements
    places = [place for place in QUANTITY[quantity].places if place != "pair"]
    if places == ["control"]:
        owners = np.unique(elements.windings.element) if quantity == "tap" else range(len(elements))
        options = [*feeder.controls, *(f"{written}:{elements.names[k]}" for k in owners)]
    else:
        options = [f"{written}:{key}" for place in places for key in known[place]]
    return InputError(f"the feeder has no {' or '.join(places)} for channel {name}{nearest(name, options)}")
