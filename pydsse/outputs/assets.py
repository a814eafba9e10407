"""A table of the customers, transformers and lines, each ranked by how near it came to its limits."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pandas as pd

from pydsse.estimator.equations import bus_tree
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.outputs.excursions import Record, least_by_owner
from pydsse.outputs.tally import Tally

Columns = dict[str, np.ndarray | pd.DatetimeIndex]
_FIRST = ("kind", "name", "rank", "bus", "to_bus", "x", "y", "to_x", "to_y", "meters")


def _of_record(tally: Tally, record: Record, name: str, unit: str) -> Columns:
    return {
        f"{name}_{unit}": record.value,
        f"{name}_sigma": record.sigma,
        f"{name}_time": tally.stamps(record.time).where(~np.isnan(record.value)),
    }


def customer_columns(tally: Tally) -> tuple[Columns, np.ndarray]:
    """By customer, and their order from the worst on."""
    customers, state = tally.customers, tally.state
    found, count = state.customers.by_owner(customers.owner), len(customers.names)
    point_margin = np.fmin(
        *map(tally.limits.margin, (state.customers.lowest.value, state.customers.highest.value))
    )
    worst = least_by_owner(point_margin, customers.owner, count)
    columns: Columns = {
        "name": np.array(customers.names, object),
        "node": np.array([*customers.points.names, None], object)[worst],
        "nominal_volts": np.append(customers.points.base_volts, np.nan)[worst],
        **_of_record(tally, found.lowest, "lowest", "pu"),
        **_of_record(tally, found.highest, "highest", "pu"),
        "steps_outside": found.steps,
        "hours_outside": found.hours,
        "probability": found.probability,
        "hours_without_supply": state.hours_without_supply,
        "kwh": state.balance.drawn[customers.device] if state.has_flows else np.full(count, np.nan),
    }
    if tally.verdicts:
        is_known = ~np.isnan(found.lowest.value)
        for name, column in tally.verdicts.columns(customers).items():
            columns[name] = pd.Series(column).where(is_known).to_numpy()
    return columns, np.argsort(np.append(point_margin, np.nan)[worst], kind="stable")


def element_columns(tally: Tally) -> tuple[Columns, np.ndarray]:
    """By line and transformer, and their order from the most loaded on."""
    loading, elements = tally.loading, tally.feeder.elements
    found = tally.state.gauges.by_owner(loading.owner)
    amps = elements.rated_amps[loading.element]
    columns: Columns = {
        "name": np.array(loading.names, object),
        "rated_kva": elements.rated_kva[loading.element],
        "rated_amps": np.where(loading.is_line & (amps > 0), amps, np.nan),
        **_of_record(tally, found.highest, "peak", "loading"),
        "steps_outside": found.steps,
        "hours_outside": found.hours,
        "probability": found.probability,
        "loss_kwh": tally.state.balance.lost[loading.element],
    }
    return columns, np.argsort(-found.highest.value, kind="stable")


def assets(tally: Tally, meter_names: Mapping[str, str] | None = None) -> pd.DataFrame:
    """`meter_names` are the users' own, by channel or by place. docs/results.md lists the columns."""
    feeder, device, element = tally.feeder, tally.customers.device, tally.loading.element
    names, bus_of_node = np.array([*feeder.elements.names, None], object), _buses_of_nodes(feeder)
    serving = feeder.service_points.transformer[device]
    first_branch = np.searchsorted(feeder.branches.device, device)
    columns, order = customer_columns(tally)
    customers = pd.DataFrame(
        columns
        | {
            "bus": feeder.buses.of_node[feeder.branches.ends[first_branch].min(axis=1)],
            "to_bus": -1,
            "transformer": names[serving],
        }
    )
    parts = {"customer": customers.iloc[order]}

    columns, order = element_columns(tally)
    owner, terminal, _ = feeder.elements.conductors
    ends = np.full((2, len(feeder.elements)), -1)
    np.maximum.at(
        ends, (terminal[terminal < 2], owner[terminal < 2]), bus_of_node[feeder.elements.node[terminal < 2]]
    )
    served = np.bincount(serving + 1, minlength=len(names))[1:][element]
    elements = pd.DataFrame(
        columns
        | {"bus": ends[0, element], "to_bus": ends[1, element], "customers": np.where(served, served, np.nan)}
    )
    if not tally.state.has_flows:
        elements[["steps_outside", "hours_outside", "loss_kwh"]] = np.nan
    is_line = tally.loading.is_line[order]
    parts |= {"transformer": elements.iloc[order[~is_line]], "line": elements.iloc[order[is_line]]}

    table = pd.concat(
        [part.assign(kind=kind, rank=np.arange(1, len(part) + 1)) for kind, part in parts.items()],
        ignore_index=True,
    )
    places, buses = (
        np.vstack([placed(feeder), [np.nan, np.nan]]),
        np.array([*feeder.buses.names, None], object),
    )
    table[["x", "y"]], table[["to_x", "to_y"]] = places[table["bus"]], places[table["to_bus"]]
    table["bus"], table["to_bus"] = buses[table["bus"]], buses[table["to_bus"]]
    table["meters"] = table["name"].map(_meters(tally, meter_names or {}))
    table = table.astype({"customers": "Int64", "steps_outside": "Int64"})
    return table[[*_FIRST, *table.columns.drop(list(_FIRST))]]


def _buses_of_nodes(feeder: Feeder) -> np.ndarray:
    """With −1 for the absent nodes and the ground."""
    return np.append(feeder.buses.of_node, np.full(len(feeder.absent_nodes) + 1, -1))


def placed(feeder: Feeder) -> np.ndarray:
    """(buses, 2): a bus without coordinates has those of the nearest before it, or else after it."""
    coordinates = feeder.buses.coordinates.copy()
    at_origin = (coordinates == 0).all(axis=1)
    known = coordinates[~at_origin & ~np.isnan(coordinates).any(axis=1)]
    # An export gives 0, 0 for what it does not know, which lies far outside a map.
    if len(known) > 1 and np.abs(known).min(axis=0).max() > 10 * np.ptp(known, axis=0).max():
        coordinates[at_origin] = np.nan
    order, parent = bus_tree(feeder)
    lacking = order[1:][np.isnan(coordinates[order[1:], 0])]
    for bus in lacking.tolist():
        coordinates[bus] = coordinates[parent[bus]]
    for bus in order[:0:-1].tolist() if len(known) else ():
        if np.isnan(coordinates[parent[bus], 0]):
            coordinates[parent[bus]] = coordinates[bus]
    return coordinates


def _meters(tally: Tally, meter_names: Mapping[str, str]) -> dict[str, str]:
    """By asset: the meters that read it, or that read the nodes of a customer."""
    meters, feeder = tally.state.meters, tally.feeder
    channels = parse_channels(feeder, np.array(meters.names, object)[meters.present > 0])
    at_node = defaultdict(list)
    for device, ends in zip(feeder.branches.device.tolist(), feeder.branches.ends.tolist(), strict=True):
        for node in ends:
            at_node[node].append(feeder.devices[device])
    found: dict[str, dict[str, None]] = defaultdict(dict)
    devices = set(feeder.devices)
    for k, name in enumerate(channels.names):
        place, index = name.partition(":")[2], int(channels.index[k])
        if place in devices or channels.place[k] == "element":
            owners = [place]
        elif channels.place[k] == "terminal":
            owners = [place.rpartition(".")[0]]
        elif channels.place[k] == "control":
            owners = [feeder.elements.names[channels.feeder.controlled[index].element]]
        else:
            owners = at_node[index]
        for owner in owners:
            found[owner][meter_names.get(name) or meter_names.get(place) or name] = None
    return {asset: "; ".join(names) for asset, names in found.items()}
