"""What a feeder's model holds, and what in it looks wrong."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.errors import some_of
from pydsse.grid.feeder import Feeder
from pydsse.outputs.summary_text import Fact, counted
from pydsse.outputs.voltage_limits import Limits, Points


def describe(feeder: Feeder) -> list[Fact]:
    buses, points = feeder.buses, Points(feeder)
    per_unit = points.per_unit(feeder.voltages[None])[0]
    levels = Counter(float(f"{volts:.3g}") for volts in feeder.base_volts[feeder.phase_nodes])
    kinds = np.array([name.split(".")[0] for name in feeder.devices])
    losses = np.vdot(feeder.admittance @ feeder.voltages, feeder.voltages).real / 1000
    controls = Counter(name.split(".")[0] for name in feeder.controls)
    placed = np.isfinite(buses.coordinates).all(axis=1).sum()
    facts = [
        Fact("Buses", f"{len(buses.names):,}", f"({placed:,} with coordinates)"),
        Fact(
            "Nodes",
            f"{len(feeder.nodes):,}",
            f"({feeder.floating.sum():,} without a ground)" * bool(feeder.floating.any()),
        ),
        Fact("Source", some_of(feeder.nodes[k] for k in feeder.source_nodes)),
        Fact(
            "Volts to ground",
            some_of(
                (f"{volts:,.0f} ({counted(levels[volts], 'node')})" for volts in sorted(levels)[::-1]), 8
            ),
        ),
        Fact("Lines", f"{buses.link_km.sum():,.1f} km"),
    ]
    for kind in dict.fromkeys(kinds):
        power = feeder.nominal_power[kinds == kind]
        facts.append(
            Fact(
                f"Devices: {kind}",
                f"{len(power):,}",
                f"({power.sum().real:,.1f} kW, {power.sum().imag:,.1f} kvar)",
            )
        )
    facts.append(
        Fact("Controls", ", ".join(f"{count:,} {name}" for name, count in controls.items()) or "none")
    )
    if len(per_unit):
        low, high = (
            f"{per_unit[k]:.4f} pu at {points.names[k]}" for k in (per_unit.argmin(), per_unit.argmax())
        )
        facts.append(Fact("Base case", f"{low} to {high}", f"({losses:,.1f} kW of losses)"))
    return facts


def concerns(feeder: Feeder) -> Iterator[str]:
    """Beyond the dead nodes and unmodelled elements that `load_feeder` warns of."""
    points, limits, terminals, branches = Points(feeder), Limits(), feeder.terminals, feeder.branches
    per_unit = points.per_unit(feeder.voltages[None])[0]
    if outside := _worst_first(-limits.margin(per_unit)):
        named = some_of((f"{points.names[k]} ({per_unit[k]:.3f})" for k in outside), 3)
        yield f"outside {limits.low} to {limits.high} pu in the base case: {named}"

    rated = np.where(terminals.rated_amps > 0, terminals.rated_amps, np.inf)
    loading = np.abs(terminals.current.at_base() @ feeder.voltages) / rated
    if over := _worst_first(loading - 1):
        yield f"above the normal rating in the base case: {some_of((f'{terminals.names[k]} ({loading[k]:.0%})' for k in over), 3)}"

    across = np.abs(np.append(feeder.voltages, 0)[branches.ends] @ [1, -1]) / branches.base_volts
    if misrated := _worst_first((np.abs(across - 1) - 0.2) * feeder.live_devices[branches.device]):
        named_once = {feeder.devices[branches.device[k]]: across[k] for k in misrated}
        named = some_of((f"{name} ({ratio:.2f} of it)" for name, ratio in named_once.items()), 3)
        yield f"far from the rated voltage, so check kV and the connection: {named}"

    power = feeder.nominal_power
    for problem, which in (
        ("loads with no nominal power, which only their own meters can raise", power == 0),
        ("loads that generate", power.real < 0),
        ("loads with more kvar than kW", (np.abs(power.imag) > 1.2 * power.real) & (power.real > 0)),
    ):
        if (which := which & feeder.loads).any():
            yield f"{problem}: {some_of(np.array(feeder.devices)[which], 3)}"
    if not feeder.loads.any():
        yield "there are no loads"
    if loops := _loops(feeder):
        yield f"the buses form {counted(loops, 'loop')}; if the feeder is radial, check its switches"


def _worst_first(excess: np.ndarray) -> list[int]:
    return np.argsort(-excess, kind="stable")[: np.count_nonzero(excess > 0)].tolist()


def _loops(feeder: Feeder) -> int:
    """Counted phase by phase, since single-phase branches between the same buses make no loop."""
    network, bus = feeder.network, feeder.buses.of_node
    number = np.array([node.rsplit(".", 1)[1] for node in feeder.nodes])
    joins = (
        (bus[network.row] < bus[network.column])
        & (number[network.row] == number[network.column])
        & (network.value != 0)
    )
    most = 0
    for phase in "123":
        rows, columns = (
            index[joins & (number[network.row] == phase)] for index in (network.row, network.column)
        )
        graph = scipy.sparse.coo_matrix((np.ones(len(rows)), (rows, columns)), shape=network.shape)
        most = max(
            most, len(rows) - len(bus) + scipy.sparse.csgraph.connected_components(graph, directed=False)[0]
        )
    return int(most)
