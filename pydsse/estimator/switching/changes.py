"""The ways in which a network can differ from its script, and how often it does."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.smoother import Problems
from pydsse.estimator.switching.sections import ALL, SOURCE, Sections, Tree
from pydsse.grid.changes import with_elements
from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels

NOTHING = -2  # in place of an element
HOURS_A_YEAR = 8766
_LOST_SUPPLY = 1e-9  # of the source's voltage, which keeps its equations


class Change(NamedTuple):
    """`kind` is outage, transfer, loop or capacitor; or silence, where only a section's meters have stopped."""

    kind: str
    opened: int = NOTHING
    conductor: int = ALL
    closed: int = NOTHING


State = frozenset[Change]
NORMAL: State = frozenset()


def physical(state: State) -> State:
    return frozenset(change for change in state if change.kind != "silence")


class Changes:
    """Those that these channels can tell apart. One that opens something stands for its whole section."""

    def __init__(self, problems: Problems) -> None:
        channels = problems.sensors.channels
        self.feeder = feeder = channels.feeder
        self.tree = tree = Tree(feeder)
        self._controls, self._doubtful = problems.prior.controls, problems.doubtful
        self._reported = feeder.control_table.element[channels.index[channels.place == "control"]]
        self.channel_places = _channel_places(channels, tree)
        ends = feeder.branches.ends
        self.branch_places = tree.places(np.arange(len(ends)).repeat(2), ends.ravel(), len(ends))

        elements = feeder.elements
        is_open = (elements.status == 0) & (elements.kind == "line")
        opened = {
            k: _tie_ends(elements[k], tree)
            for k in np.setdiff1d(np.flatnonzero(is_open), self._reported).tolist()
        }
        self._ties = {k: tree.start[nodes] for k, nodes in opened.items() if nodes.size}
        marked = np.concatenate(
            [self.channel_places, self.branch_places, *map(np.ravel, self._ties.values())]
        )
        self.sections = Sections(feeder, tree, marked[marked >= 0], self._reported)

    @cached_property
    def _openings(self) -> dict[tuple[int, int], int]:
        openings = self.sections.openings
        return {
            pair: k
            for k, pair in enumerate(zip(openings.element.tolist(), openings.conductor.tolist(), strict=True))
        }

    def section_of(self, change: Change) -> int:
        """−1 if it cuts nothing off."""
        opening = self._openings.get((change.opened, change.conductor))
        return -1 if opening is None else int(self.sections.of_opening[opening])

    def at(self, section: int, kind: str, closed: int = NOTHING) -> Change:
        opening, openings = self.sections.likeliest[section], self.sections.openings
        return Change(kind, int(openings.element[opening]), int(openings.conductor[opening]), closed)

    @cached_property
    def reconfigurations(self) -> dict[Change, float]:
        """The changes that cut nobody off, and how often each comes in a year."""
        sections, found = self.sections, {}
        for tie, places in self._ties.items():
            found[Change("loop", closed=tie)] = assumed.LOOPS
            sides = np.repeat([1, -1], places.shape[1])
            fed = np.abs(sections.runs.totals(places.ravel(), sides))
            moved = np.flatnonzero(
                (fed == places.shape[1]) & (fed == sections.openings.phases[sections.likeliest])
            )
            for section, share in zip(
                moved.tolist(), sections.rate[moved] / sections.rate[moved].sum(), strict=True
            ):
                found[self.at(section, "transfer", tie)] = assumed.TRANSFERS * share
        table = self.feeder.control_table
        is_fixed = (table.kind == "capacitor") & (table.moved_by == "") & (self._controls.usual > 0)
        for control in np.setdiff1d(np.flatnonzero(is_fixed), self._doubtful):
            found[Change("capacitor", int(table.element[control]))] = assumed.BANK_FAILURES
        return found

    def starts_an_hour(self, change: Change) -> float:
        if change.kind in ("outage", "silence"):
            rate = self.sections.rate[self.section_of(change)]
            return rate * (assumed.SILENCES if change.kind == "silence" else 1) / HOURS_A_YEAR
        return self.reconfigurations.get(change, assumed.LOOPS) / HOURS_A_YEAR

    def share_within(self, change: Change, around: Change) -> float:
        """Of all the openings in the section of a larger outage; or 0 if it is no outage in there."""
        inner, outer = self.section_of(change), self.section_of(around)
        if not (change.kind == around.kind == "outage" and self._sizes[inner] < self._sizes[outer]):
            return 0.0
        runs = self.sections.runs
        inside = runs.holds(outer, runs.start[np.searchsorted(runs.owner, np.arange(runs.count))])
        return inside[inner] * self.sections.rate[inner] / max(self.sections.rate @ inside, 1e-30)

    def cut_off(self, state: State, places: np.ndarray) -> np.ndarray:
        """A mask of the places that an outage or a silence holds, and that no tie feeds again."""
        runs, cut = self.sections.runs, np.zeros(len(places), bool)
        listed = [(self.section_of(change), change.kind) for change in sorted(state)]
        for section, kind in sorted(listed, key=lambda pair: -self._sizes[pair[0]]):
            cut[runs.holds(section, places)] = kind != "transfer"
        return cut

    @cached_property
    def _sizes(self) -> np.ndarray:
        runs = self.sections.runs
        return np.bincount(runs.owner, runs.stop - runs.start, runs.count + 1)

    def members(self, change: Change) -> dict[Change, float]:
        """The changes that it stands for, with their shares."""
        if (section := self.section_of(change)) < 0:
            return {change: 1.0}
        openings, (own, shares) = self.sections.openings, self.sections.members(section)
        return {
            change._replace(opened=int(openings.element[k]), conductor=int(openings.conductor[k])): share
            for k, share in zip(own, shares.tolist(), strict=True)
        }

    def behind(self, change: Change, places: np.ndarray) -> np.ndarray:
        """A mask, for this very opening."""
        return self.sections.openings.runs.holds(
            self._openings.get((change.opened, change.conductor), -1), places
        )

    def nodes_behind(self, change: Change) -> np.ndarray:
        return self.behind(change, self.tree.start) & self.feeder.phase_nodes


def mean_hours(change: Change) -> float:
    return assumed.OUTAGE_HOURS if change.kind in ("outage", "silence") else assumed.SWITCHING_HOURS


def changed_elements(feeder: Feeder, state: State) -> list[Element]:
    changed: dict[int, Element] = {}
    for change in sorted(state):
        if change.closed >= 0:
            tie = feeder.elements[change.closed]
            changed[change.closed] = replace(
                tie.with_status(1), enabled=tie.enabled
            )  # so no terminal is added
        if change.opened >= 0:
            element = changed.get(change.opened) or feeder.elements[change.opened]
            changed[change.opened] = (
                element.with_status(0)
                if change.conductor == ALL
                else element.with_open_conductor(1, change.conductor)
            )
    return list(changed.values())


def switched(feeder: Feeder, state: State) -> Feeder:
    """It keeps the script's base case, and so its masks and its axes."""
    network = with_elements(feeder, changed_elements(feeder, state))
    if any(change.opened == SOURCE for change in state):
        sources = network.sources
        lost = replace(sources, scaled=_LOST_SUPPLY * sources.scaled, fixed=0 * sources.fixed)
        network = replace(network, sources=lost)
    return network


def _tie_ends(tie: Element, tree: Tree) -> np.ndarray:
    """(2, conductors): the nodes of those that join two live phases. It has none if it would bring further nodes."""
    if tie.nodes.max() >= tree.size:
        return tie.nodes[:, :0]
    return tie.nodes[:, tree.is_phase[tie.nodes].all(axis=0)]


def _channel_places(channels: Channels, tree: Tree) -> np.ndarray:
    branches = channels.feeder.branches
    of_device = tree.places(branches.device.repeat(2), branches.ends.ravel(), len(channels.feeder.devices))
    ends = np.column_stack([channels.node, channels.other]).ravel()
    places = tree.places(np.arange(len(channels)).repeat(2), ends, len(channels))
    at_device = channels.place == "device"
    places[at_device] = of_device[channels.index[at_device]]
    return places
