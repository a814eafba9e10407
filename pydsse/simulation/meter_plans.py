"""The built-in metering plans."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.tables.sensor_file import read_sensor_file

PLANS = ("hybrid", "injections")


def plan_sensors(
    feeder: Feeder, plan: str | os.PathLike[str] | pd.DataFrame, with_states: bool = False
) -> Sensors:
    """`plan` is hybrid, injections or a sensors table."""
    if not isinstance(plan, str) or plan not in PLANS:
        if isinstance(plan, str) and not Path(plan).exists():
            raise InputError(f"the sensors {plan!r} are neither {' nor '.join(PLANS)} nor a file")
        listed = read_sensor_file(plan, feeder)
        return listed.applied_to(default_sensors(parse_channels(feeder, listed.names)))
    names = (
        _hybrid(feeder) if plan == "hybrid" else [f"{part}:{node}" for part in "pq" for node in feeder.nodes]
    )
    if with_states:
        names += feeder.controls
    sensors = default_sensors(parse_channels(feeder, names))
    return sensors if plan == "hybrid" else sensors.with_power_noise(0)


def _hybrid(feeder: Feeder) -> list[str]:
    """P and Q at the head and at most loads, some magnitudes, a few angles. The same for every seed."""
    random = np.random.default_rng(0)

    def some(items: np.ndarray, share: float, at_least: int) -> list[int]:
        return sorted(random.permutation(items)[: max(at_least, round(share * len(items)))].tolist())

    def across(node: int) -> str:
        """Without a ground, a meter goes between two phases."""
        name, number = feeder.nodes[node], feeder.phase[node]
        present = feeder.bus_phases[feeder.buses.of_node[node]] >= 0
        partners = [k % 3 + 1 for k in (number, number + 1) if present[k % 3]]
        return f"{name}.{partners[0]}" if feeder.floating[node] and partners else name

    head = feeder.source_nodes.tolist()
    loads = some(np.flatnonzero(feeder.loads & feeder.live_devices), 0.85, 1)
    devices = [feeder.devices[k] for k in (*loads, *np.flatnonzero(~feeder.loads & feeder.live_devices))]
    served = np.setdiff1d(feeder.ports[feeder.phase_nodes[feeder.ports]], head)
    magnitudes = some(served, 0.35, 3)
    return [
        *(f"{part}:{place}" for place in (*(feeder.nodes[k] for k in head), *devices) for part in "pq"),
        *dict.fromkeys(f"v:{across(node)}" for node in (*head, *magnitudes)),
        *dict.fromkeys(f"vang:{across(node)}" for node in (*head[:1], *some(np.array(magnitudes), 0, 3))),
    ]
