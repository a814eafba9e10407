"""What could hang on another phase or another transformer, and where else it could hang."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse.csgraph

from pydsse.calibration import beliefs
from pydsse.calibration.patches import Tree
from pydsse.estimator.assumptions import WRONG_PHASE_PROBABILITY
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels


@dataclass(frozen=True)
class Attachment:
    """A lateral, a service transformer, a service line or a device, which draws its power through some ports.

    A port is two nodes, of which the second may be a neutral, or the ground: len(nodes).
    """

    name: str
    element: int  # −1 for a device
    bus: int  # where the script has it
    conductors: np.ndarray  # of an element: the one at each port's first node
    options: np.ndarray  # (options, ports, 2). The first is the script's, and other phases come next
    odds: np.ndarray  # of each option, against the script's
    phases: int  # the number of options at its own bus
    channels: np.ndarray  # that it feeds
    devices: np.ndarray


def find_attachments(feeder: Feeder, tree: Tree, channels: Channels) -> list[Attachment]:
    elements, bus_of, ground = feeder.elements, feeder.buses.of_node, len(feeder.nodes)
    channel_bus = bus_of[channels.node]
    nodes_at: list[list[int]] = [[] for _ in feeder.buses.names]
    for node in np.flatnonzero(feeder.phase_nodes & (feeder.phase <= 3)).tolist():
        nodes_at[bus_of[node]].append(node)
    metered = {name.partition(":")[2]: k for k, name in enumerate(channels.names)}
    at_terminals = np.flatnonzero(np.isin(channels.place, ("terminal", "element")))
    fixed = {
        *feeder.terminals.element[[channels.terminal_rows(k)[0] for k in at_terminals.tolist()]].tolist()
    }
    fixed |= {each.element for each in feeder.regulators}
    feeds = np.bincount(tree.far[tree.is_link], minlength=len(nodes_at))
    targets = _Secondaries(feeder, tree, nodes_at)
    is_leaf, served = tree.end == tree.place + 1, tree.counts(tree.device_bus)
    found = []

    def add(attachment: Attachment, is_service: bool) -> None:
        if is_service and channels.of("v")[attachment.channels].any():
            attachment = targets.added_to(attachment)
        if len(attachment.options) > 1:
            found.append(attachment)

    for k in np.flatnonzero(tree.is_link & np.isin(elements.kind, ("line", "transformer"))).tolist():
        near, far = tree.near[k], tree.far[k]
        if k in fixed or feeds[far] > 1 or tree.in_loop[far] or not served[far]:
            continue
        is_service = elements.kind[k] == "line" and (is_leaf[far] or tree.secondary[near] == near)
        is_service = is_service and tree.is_low[near]
        if not is_service and elements.phases[k] >= len(nodes_at[near]):
            continue
        nodes = elements.node[elements.first_conductor[k] : elements.first_conductor[k + 1]] % (ground + 1)
        live = np.flatnonzero(np.isin(nodes, nodes_at[near]))
        neutral = [
            node
            for node in nodes.tolist()
            if node < ground and bus_of[node] == near and node not in nodes[live]
        ]
        if elements.phases[k] == 1 and len(live) == 2:
            ports, live = nodes[live][None], live[:1]
        else:
            ports = np.column_stack([nodes[live], np.full(len(live), [*neutral, ground][0])])
        if len(ports):
            options = _other_phases(ports, nodes_at[near])
            fed = (np.flatnonzero(tree.beyond(far, each)) for each in (channel_bus, tree.device_bus))
            add(
                Attachment(elements.names[k], k, near, live, options, _odds(options), len(options), *fed),
                is_service,
            )

    for k in np.flatnonzero(feeder.live_devices).tolist():
        bus, ports = tree.device_bus[k], feeder.branches.ends[feeder.branches.device == k]
        if np.isin(ports[:, 0], nodes_at[bus]).all() and (len(ports) == 1 or len(set(ports[:, 1])) == 1):
            own = np.array([metered[name] for name in feeder.devices[k : k + 1] if name in metered], int)
            options = _other_phases(ports, nodes_at[bus], turned=len(own) > 0)
            attachment = Attachment(
                feeder.devices[k], -1, bus, own[:0], options, _odds(options), len(options), own, np.array([k])
            )
            add(attachment, tree.is_low[bus] and (tree.secondary[bus] == bus or not is_leaf[bus]))
    return found


def _other_phases(ports: np.ndarray, nodes: list[int], turned: bool = False) -> np.ndarray:
    """These ports, and those on the bus's other phases. With `turned`, all three may also be rotated."""
    if ports[0, 1] in nodes:
        pairs = [pair for pair in itertools.combinations(nodes, 2) if set(pair) != set(ports[0])]
        return np.array([ports[0], *pairs])[:, None]
    firsts = [tuple(ports[:, 0])]
    if len(ports) < len(nodes):
        firsts += [each for each in itertools.permutations(nodes, len(ports)) if each != firsts[0]]
    elif turned and len(ports) == 3:
        firsts += [tuple(np.roll(firsts[0], turn)) for turn in (1, 2)]
    return np.array([np.column_stack([each, ports[:, 1]]) for each in firsts])


def _odds(options: np.ndarray) -> np.ndarray:
    others = len(options) - 1
    return np.append(1, np.full(others, WRONG_PHASE_PROBABILITY / max(others, 1)))


class _Secondaries:
    """The buses at which service transformers' low-voltage wires begin."""

    def __init__(self, feeder: Feeder, tree: Tree, nodes_at: list[list[int]]) -> None:
        self._feeder, self._tree, self._nodes_at = feeder, tree, nodes_at
        self._buses = np.array([bus for bus in np.unique(tree.secondary) if bus >= 0 and nodes_at[bus]], int)
        self._phases = np.vstack([feeder.bus_phases[self._buses].T, self._neutrals()])
        self._first = np.array([nodes_at[bus][0] for bus in self._buses], int)
        self._count = np.array([len(nodes_at[bus]) for bus in self._buses], int)
        self._ranks: dict[int, np.ndarray] = {}

    def _neutrals(self) -> np.ndarray:
        feeder = self._feeder
        neutral = np.full(len(feeder.buses.names), len(feeder.nodes))
        neutral[feeder.buses.of_node[feeder.phase > 3]] = np.flatnonzero(feeder.phase > 3)
        return neutral[self._buses]

    def _distance(self, bus: int) -> np.ndarray:
        """Each secondary's rank in nearness to one, along the wires or on the map."""
        if bus not in self._ranks:
            tree, places = self._tree, self._feeder.buses.coordinates
            links = scipy.sparse.csgraph.dijkstra(tree.graph, directed=False, indices=bus, unweighted=True)
            ranks = links[self._buses].argsort(kind="stable").argsort().astype(float)
            apart = np.hypot(*(places[tree.parent[self._buses]] - places[tree.parent[bus]]).T)
            self._ranks[bus] = np.fmin(ranks, np.where(np.isnan(apart), np.nan, apart.argsort().argsort()))
        return self._ranks[bus]

    def added_to(self, attachment: Attachment) -> Attachment:
        """With the nearest secondaries that are like its own as further options."""
        feeder, ports, own = self._feeder, attachment.options[0], self._tree.secondary[attachment.bus]
        nodes = self._nodes_at[own]
        alike = (self._buses != own) & (self._count == len(nodes))
        alike &= np.isclose(feeder.base_volts[self._first], feeder.base_volts[ports[0, 0]], rtol=0.05)
        number = np.append(np.minimum(feeder.phase, 4), 0)[ports]
        options = np.where(number[..., None] > 0, self._phases[number - 1], len(feeder.nodes))
        if len(nodes) == 1:
            options[:, 0] = self._first
        alike = np.flatnonzero(alike & (options >= 0).all(axis=(0, 1)))
        alike = alike[np.argsort(self._distance(own)[alike], kind="stable")[: beliefs.NEAREST_TRANSFORMERS]]
        odds = np.arange(1, len(alike) + 1) ** -beliefs.NEARNESS
        return replace(
            attachment,
            options=np.concatenate([attachment.options, options[..., alike].transpose(2, 0, 1)]),
            odds=np.append(attachment.odds, beliefs.WRONG_TRANSFORMER * odds / max(odds.sum(), 1)),
        )


def reconnected(feeder: Feeder, tree: Tree, moves: list[tuple[Attachment, int]]) -> Feeder:
    """With each attachment at another of its options. It is not compiled."""
    elements, ground = feeder.elements, len(feeder.nodes)
    node, ends = elements.node.copy(), feeder.branches.ends.copy()
    for attachment, option in moves:
        old, new = attachment.options[0], attachment.options[option]
        if attachment.element < 0:
            ends[feeder.branches.device == attachment.devices[0]] = new
            continue
        first, stop = elements.first_conductor[attachment.element : attachment.element + 2]
        for before, after in zip(old.ravel().tolist(), new.ravel().tolist(), strict=True):
            if before != ground:
                node[first:stop][elements.node[first:stop] == before] = -1 if after == ground else after
    return replace(
        feeder,
        elements=replace(elements, node=node),
        branches=replace(feeder.branches, ends=ends),
        ports=np.union1d(feeder.ports, ends[ends < ground]),
    )
