"""What a feeder's model holds, and what in it looks wrong."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from pydsse.errors import some_of
from pydsse.grid.element import TRANSFORMERS
from pydsse.grid.feeder import Feeder
from pydsse.grid.topology import count_loops
from pydsse.outputs.summary_text import Fact, counted
from pydsse.outputs.voltage_limits import Limits, Points


def describe(feeder: Feeder) -> list[Fact]:
    """Its size, elements, devices, controls and base case."""
    buses, points = feeder.buses, Points(feeder)
    per_unit = points.per_unit(feeder.voltages[None])[0]
    levels = Counter(float(f"{volts:.3g}") for volts in feeder.base_volts[feeder.phase_nodes])
    losses = np.vdot(feeder.admittance @ feeder.voltages, feeder.voltages).real / 1000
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
        *_element_facts(feeder),
        *_device_facts(feeder),
        *_control_facts(feeder),
    ]
    if len(per_unit):
        low, high = (
            f"{per_unit[k]:.4f} pu at {points.names[k]}" for k in (per_unit.argmin(), per_unit.argmax())
        )
        facts.append(Fact("Base case", f"{low} to {high}", f"({losses:,.1f} kW of losses)"))
    return facts


def _element_facts(feeder: Feeder) -> Iterator[Fact]:
    elements = feeder.elements
    lines = elements.kind == "line"
    kinds = Counter(elements.phases[lines & elements.enabled].tolist())
    by_phases = ", ".join(f"{kinds[phases]:,} of {counted(phases, 'phase')}" for phases in sorted(kinds))
    yield Fact("Lines", f"{feeder.buses.link_km.sum():,.1f} km", f"({by_phases})" * bool(kinds))
    switches = {
        "closed": elements.is_switch & (elements.status > 0),
        "open": elements.enabled & (elements.status == 0),
        "disabled": ~elements.enabled,
    }
    if listed := [
        f"{(lines & mask).sum():,} {state}" for state, mask in switches.items() if (lines & mask).any()
    ]:
        yield Fact("Switches and ties", ", ".join(listed))
    for label, own, unit in (
        ("Transformers", np.isin(elements.kind, TRANSFORMERS), "kVA"),
        ("Capacitors", elements.kind == "capacitor", "kvar"),
    ):
        if (own := own & elements.enabled).any():
            yield Fact(label, f"{own.sum():,}", f"({np.nansum(elements.rated_kva[own]):,.0f} {unit})")
    if reactors := np.count_nonzero(elements.kind == "reactor"):
        yield Fact("Reactors", f"{reactors:,}")


def _device_facts(feeder: Feeder) -> Iterator[Fact]:
    for kind in dict.fromkeys(feeder.device_kind.tolist()):
        power = feeder.nominal_power[feeder.device_kind == kind]
        total = power.sum()
        yield Fact(f"Devices: {kind}", f"{len(power):,}", f"({total.real:,.1f} kW, {total.imag:,.1f} kvar)")
    serving = feeder.service_points.transformer[feeder.loads]
    if (serving >= 0).any():
        units, shares = np.unique(serving[serving >= 0], return_counts=True)
        where = f"(on {counted(len(units), 'service transformer')}, up to {shares.max():,} on one)"
        yield Fact("Low-voltage loads", f"{shares.sum():,}", where)


def _control_facts(feeder: Feeder) -> Iterator[Fact]:
    kinds = Counter(feeder.control_table.kind.tolist())
    yield Fact("Controls", ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "none")
    movers = Counter(regcontrol=sum(each.active for each in feeder.regulators))
    movers.update(f"capcontrol by {each.type}" for each in feeder.capacitor_controls if each.active)
    movers.update(each.kind for each in feeder.switchgear if each.active)
    if movers.total():
        yield Fact("Moved by", ", ".join(f"{count:,} {kind}" for kind, count in movers.items() if count))


def concerns(feeder: Feeder) -> Iterator[str]:
    """Beyond the dead nodes and unmodelled elements that `load_feeder` warns of."""
    points, limits = Points(feeder), Limits()
    terminals, branches = feeder.terminals, feeder.branches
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
    if loops := count_loops(feeder.network, feeder.buses.of_node, feeder.phase):
        yield f"the buses form {counted(loops, 'loop')}; if the feeder is radial, check its switches"


def _worst_first(excess: np.ndarray) -> list[int]:
    return np.argsort(-excess, kind="stable")[: np.count_nonzero(excess > 0)].tolist()
