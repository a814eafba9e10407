"""pydsse.estimate beside power-grid-model's state estimation, on one radial feeder and the same readings.

Every load has a P and a Q reading with 1% noise, as has the feeder's head, and a tenth of the buses a
voltage reading with 0.2%. pydsse is timed from a DataFrame to a result, with its safeguards on.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pydsse.bench.radial import Radial, grid_model, radial_feeder, records
from pydsse.bench.timing import median_seconds, require_agreement, thread_counts, using_threads
from pydsse.errors import InputError
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.degrade import with_noise
from pydsse.metering.measure import Snapshots, measure
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import default_sensors
from pydsse.models.estimate import estimate
from pydsse.physics.solver import Solver
from pydsse.progress import Progress, silent
from pydsse.simulation import scenarios

NODES = (120, 290, 8400)
HISTORY_STEPS = 1344  # two weeks
PEER_TOLERANCE = 1e-4


def benchmark(
    feeders: Sequence[Feeder],
    device: torch.device,
    batches: Sequence[int] = (),
    progress: Progress = silent,
    nodes: Sequence[int] = NODES,
) -> list[dict[str, Any]]:
    if feeders:
        raise InputError(
            "this benchmark makes its own radial feeders, which power-grid-model can express too"
        )
    rows = []
    cpu = torch.device("cpu")
    for done, size in enumerate(nodes):
        progress("timing the estimators", done, len(nodes))
        sizes = batches or (1, 2000)
        with radial_feeder(size) as radial:
            readings, voltages = simulated(radial, HISTORY_STEPS + max(sizes))
        models = {
            kind: ClassicalEstimator.fitted(kind, readings[:HISTORY_STEPS]) for kind in ("wls", "bayes")
        }
        for batch, threads in itertools.product(sizes, thread_counts(cpu)):
            if batch == 1 and threads > 1:
                continue
            steps = slice(HISTORY_STEPS, HISTORY_STEPS + batch)
            live = readings[steps]
            truth = voltages[steps]
            frame = live.to_frame()
            ours = {
                "wls": partial(estimate, models["wls"], frame, uncertainty=False),
                "wls_with_bars": partial(estimate, models["wls"], frame),
                "bayes": partial(estimate, models["bayes"], frame, uncertainty=False),
            }
            if batch > 1:
                ours["feeder_with_fit"] = partial(estimate, radial.feeder, frame, uncertainty=False)
            with using_threads(threads):
                rows.append(_row(radial, live, truth, ours, threads))
    return rows


def simulated(radial: Radial, steps: int) -> tuple[Readings, np.ndarray]:
    feeder = radial.feeder
    random = np.random.default_rng(0)
    series = scenarios.series(feeder, steps, 0, None, None, 0, random)
    power = series.power(slice(0, steps))
    source = 1 + 0.003 * random.standard_normal(steps)
    state = np.zeros((steps, 0))
    solved = Solver.of(feeder).solve(power, source, with_currents=True)
    names = [
        *(f"{part}:{place}" for part in "pq" for place in (*feeder.devices, "b0.1", "b0.2", "b0.3")),
        *(f"v:b{bus}.{phase}" for bus in _voltage_buses(radial) for phase in (1, 2, 3)),
    ]
    sensors = default_sensors(parse_channels(feeder, names))
    clean = measure(
        sensors.channels, Snapshots(solved.voltages, solved.currents, power, solved.drawn, state, source)
    )
    return Readings.of_snapshots(series.time, with_noise(clean, sensors, random), sensors), solved.voltages


def _voltage_buses(radial: Radial) -> np.ndarray:
    return np.arange(0, len(radial.parent) + 1, 10)


def _row(
    radial: Radial, live: Readings, truth: np.ndarray, ours: dict[str, Any], threads: int
) -> dict[str, Any]:
    def error(magnitudes: np.ndarray) -> float:
        return float(
            (
                np.abs(magnitudes.reshape(len(magnitudes), -1) - np.abs(truth[: len(magnitudes)]))
                / radial.feeder.base_volts
            ).mean()
        )

    # The peer takes the same time for each snapshot, so on a large feeder it estimates a share of them.
    sample = min(len(live), max(32, 600_000 // len(radial.feeder.nodes)))
    peers = {}
    for method in ("iterative_linear", "newton_raphson"):
        peer = _grid_model(radial, live[:sample], method, threads)
        try:
            peers[method] = peer, error(peer()["node"]["u"])
        except grid_model().errors.PowerGridError:
            continue
    errors = {
        "wls": error(np.abs(ours["wls"]().voltages[:sample])),
        "peer": min((each for _, each in peers.values()), default=np.inf),
    }
    require_agreement("power-grid-model", max(errors.values()), 5e-3)
    times = median_seconds(ours | {method: peer for method, (peer, _) in peers.items()}, torch.device("cpu"))
    seconds = {name: times[name] for name in ours} | {
        "power_grid_model": min(times[name] for name in peers) * len(live) / sample
    }
    labels = {"feeder": "radial", "nodes": len(radial.feeder.nodes), "batch": len(live), "threads": threads}
    ratios = {"vs_power_grid_model": seconds["power_grid_model"] / seconds["wls"]}
    return {
        "benchmark": "estimate",
        "peers": "estimators",
        **labels,
        "seconds": seconds,
        "ratios": ratios,
        "errors": errors,
    }


def _grid_model(radial: Radial, live: Readings, method: str, threads: int) -> Callable[[], Any]:
    kinds = grid_model().MeasuredTerminalType
    data = radial.grid_model_input()
    buses = _voltage_buses(radial)
    objects = np.append(radial.load_ids, data["source"]["id"])
    ids = radial.load_ids[-1] + 1 + np.arange(len(objects) + len(buses))

    def split(values: np.ndarray) -> list[np.ndarray]:
        return [
            part.reshape(len(values), -1, 3).copy()
            for part in np.split(values, [3 * len(objects), 6 * len(objects)], axis=1)
        ]

    p, q, v = split(live.values)
    p_sigma, q_sigma, v_sigma = split(live.sensors.sigma(live.values))
    watts = 1000.0 * np.append(np.ones(len(objects) - 1), -1)[:, None]  # its source counts what it delivers
    power = {
        "p_measured": p * watts,
        "q_measured": q * watts,
        "p_sigma": 1000 * p_sigma,
        "q_sigma": 1000 * q_sigma,
    }
    terminal = [kinds.load] * (len(objects) - 1) + [kinds.source]
    first = {name: values[0] for name, values in power.items()}
    data["asym_power_sensor"] = records(
        "asym_power_sensor",
        ids[: len(objects)],
        measured_object=objects,
        measured_terminal_type=terminal,
        **first,
    )
    data["asym_voltage_sensor"] = records(
        "asym_voltage_sensor",
        ids[len(objects) :],
        measured_object=buses,
        u_sigma=v_sigma.mean(),
        u_measured=v[0],
    )
    return partial(
        grid_model().PowerGridModel(data, system_frequency=60.0).calculate_state_estimation,
        symmetric=False,
        error_tolerance=PEER_TOLERANCE,
        max_iterations=100,
        calculation_method=method,
        update_data={"asym_power_sensor": power, "asym_voltage_sensor": {"u_measured": v}},
        threading=threads if threads > 1 else -1,
        output_component_types={"node": ["u", "u_angle"]},
    )
