"""The built-in metering plans."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.tables.sensor_file import read_sensor_file

SMART_PLANS = ("ami", "ami-kvarh")
PLANS = ("hybrid", "injections", *SMART_PLANS)
SMART_SHARE = 0.95  # of the loads


def plan_sensors(
    feeder: Feeder, plan: str | os.PathLike[str] | pd.DataFrame, with_states: bool = False, interval: int = 0
) -> Sensors:
    """`plan` is one of PLANS, or a sensors table. `interval` is that of smart meters, in microseconds."""
    if not isinstance(plan, str) or plan not in PLANS:
        if isinstance(plan, str) and not Path(plan).exists():
            raise InputError(f"the sensors {plan!r} are not {', '.join(PLANS)} or a file")
        listed = read_sensor_file(plan, feeder)
        return listed.applied_to(default_sensors(parse_channels(feeder, listed.names)))
    if plan in SMART_PLANS:
        return _smart(feeder, plan == "ami-kvarh", interval)
    names = (
        _hybrid(feeder) if plan == "hybrid" else [f"{part}:{node}" for part in "pq" for node in feeder.nodes]
    )
    if with_states:
        names += feeder.controls
    sensors = default_sensors(parse_channels(feeder, names))
    return sensors if plan == "hybrid" else sensors.with_power_noise(0)


def _across(feeder: Feeder, node: int) -> str:
    """Without a ground, a meter goes between two phases."""
    name, number = feeder.nodes[node], feeder.phase[node]
    present = feeder.bus_phases[feeder.buses.of_node[node]] >= 0
    partners = [k % 3 + 1 for k in (number, number + 1) if present[k % 3]]
    return f"{name}.{partners[0]}" if feeder.floating[node] and partners else name


def _smart(feeder: Feeder, has_kvarh: bool, interval: int) -> Sensors:
    """Snapshots at the head, and each interval's energy and mean volts at most devices. The same for every seed."""
    head = feeder.source_nodes.tolist()
    scada = [f"{part}:{feeder.nodes[node]}" for node in head for part in "pq"]
    scada += dict.fromkeys(f"v:{_across(feeder, node)}" for node in head)
    loads = np.random.default_rng(0).permutation(np.flatnonzero(feeder.loads & feeder.live_devices))
    metered = feeder.live_devices.copy()
    metered[loads[round(SMART_SHARE * len(loads)) :]] = False
    quantities = ("kwh", "kvarh", "v") if has_kvarh else ("kwh", "v")
    smart = [f"{quantity}:{feeder.devices[k]}" for k in np.flatnonzero(metered) for quantity in quantities]
    sensors = default_sensors(parse_channels(feeder, [*scada, *smart]))
    return replace(sensors, mean_over=np.repeat([0, interval], [len(scada), len(smart)]).astype("m8[us]"))


def _hybrid(feeder: Feeder) -> list[str]:
    """P and Q at the head and at most loads, some magnitudes, a few angles. The same for every seed."""
    random = np.random.default_rng(0)

    def some(items: np.ndarray, share: float, at_least: int) -> list[int]:
        return sorted(random.permutation(items)[: max(at_least, round(share * len(items)))].tolist())

    head = feeder.source_nodes.tolist()
    loads = some(np.flatnonzero(feeder.loads & feeder.live_devices), 0.85, 1)
    devices = [feeder.devices[k] for k in (*loads, *np.flatnonzero(~feeder.loads & feeder.live_devices))]
    served = np.setdiff1d(feeder.ports[feeder.phase_nodes[feeder.ports]], head)
    magnitudes = some(served, 0.35, 3)
    return [
        *(f"{part}:{place}" for place in (*(feeder.nodes[k] for k in head), *devices) for part in "pq"),
        *dict.fromkeys(f"v:{_across(feeder, node)}" for node in (*head, *magnitudes)),
        *dict.fromkeys(
            f"vang:{_across(feeder, node)}" for node in (*head[:1], *some(np.array(magnitudes), 0, 3))
        ),
    ]
