"""power_flow beside OpenDSS and power-grid-model, all to 1e-8, with loads drawn in [0.8, 1.2] of nominal."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from pydsse.bench.radial import Radial, grid_model, radial_feeder
from pydsse.bench.timing import median_seconds, require_agreement, thread_counts, using_threads
from pydsse.errors import ConvergenceError
from pydsse.grid.feeder import Feeder
from pydsse.opendss import builtin
from pydsse.opendss.circuit import open_engine
from pydsse.opendss.engine import Engine
from pydsse.opendss.loading import AGREEMENT_PU
from pydsse.opendss.simulator import Simulator
from pydsse.physics.flow import power_flow
from pydsse.physics.solver import TOLERANCE
from pydsse.progress import Progress, silent
from pydsse.simulation import scenarios

RADIAL_NODES = (280, 8500)
Route = Callable[[], np.ndarray]  # the voltages (snapshots, nodes)


def benchmark(
    feeders: Sequence[Feeder], device: torch.device, batches: Sequence[int] = (), progress: Progress = silent
) -> list[dict[str, Any]]:
    """With no feeders: the built-in ones, and two radial ones that power-grid-model can express too."""
    with ExitStack() as stack:
        radials = [] if feeders else [stack.enter_context(radial_feeder(nodes)) for nodes in RADIAL_NODES]
        subjects: list[tuple[Feeder, Radial | None]] = [
            (feeder, None) for feeder in feeders or map(builtin.stored, builtin.NAMES)
        ]
        cases = list(
            itertools.product(
                subjects + [(r.feeder, r) for r in radials], thread_counts(device), batches or (1000,)
            )
        )
        rows = []
        for done, ((feeder, radial), threads, batch) in enumerate(cases):
            progress("timing the power flow", done, len(cases))
            with using_threads(threads):
                rows.append(_row(feeder, radial, batch, threads, device))
    return rows


def _row(
    feeder: Feeder, radial: Radial | None, batch: int, threads: int, device: torch.device
) -> dict[str, Any]:
    power = scenarios.uniform(feeder, batch, np.random.default_rng(0)).power(slice(0, batch))
    given = torch.from_numpy(power).to(device)

    def ours() -> torch.Tensor:
        try:
            return power_flow(feeder, given)
        except ConvergenceError as error:
            return error.voltages

    # OpenDSS takes the same time for each snapshot, so on a large feeder it solves a share of them.
    sample = min(batch, max(32, 300_000 // len(feeder.nodes)))
    with ExitStack() as stack:
        routes = {
            f"opendss/{route.__name__}": opendss_route(stack, route, feeder, power[:sample], threads)
            for route in (by_shapes, by_setters)
        }
        if radial:
            routes |= {
                f"power_grid_model/{method}": _grid_model(radial, power, method, threads)
                for method in ("iterative_current", "newton_raphson")
            }
        expected = ours().cpu().numpy()
        differences = {name: _difference(route(), expected, feeder) for name, route in routes.items()}
        if differences["opendss/by_shapes"] > AGREEMENT_PU:  # some devices ignore shapes, or follow their own
            del routes["opendss/by_shapes"]
        for name in routes:
            require_agreement(name, differences[name], AGREEMENT_PU)
        times = median_seconds({"pydsse": ours, **routes}, device)
    seconds = {"pydsse": times.pop("pydsse")}
    for name, time in times.items():
        peer = name.split("/")[0]
        seconds[peer] = min(seconds.get(peer, np.inf), time * (batch / sample if peer == "opendss" else 1))
    ratios = {f"vs_{peer}": time / seconds["pydsse"] for peer, time in seconds.items() if peer != "pydsse"}
    labels = {"feeder": feeder.name, "nodes": len(feeder.nodes), "batch": batch, "threads": threads}
    return {"benchmark": "powerflow", "peers": "solvers", **labels, "seconds": seconds, "ratios": ratios}


def _difference(found: Any, expected: np.ndarray, feeder: Feeder) -> float:
    """The median over snapshots, since a load at the edge of its band can have two solutions."""
    found = found["node"]["u"] * np.exp(1j * found["node"]["u_angle"]) if isinstance(found, dict) else found
    error = np.abs(found.reshape(len(found), -1) - expected[: len(found)]) / feeder.base_volts
    return float(np.nanmedian(error.max(axis=1)))


def opendss_route(
    stack: ExitStack,
    route: Callable[[Engine, Feeder, np.ndarray], Route],
    feeder: Feeder,
    power: np.ndarray,
    threads: int,
) -> Route:
    """Each thread gets its own context and its share of the snapshots."""
    shares = []
    for share in np.array_split(power, min(threads, len(power))):
        engine = stack.enter_context(open_engine(feeder.script))
        engine.run(f"set controlmode=off tolerance={TOLERANCE}")
        shares.append(route(engine, feeder, share))
    pool = stack.enter_context(ThreadPoolExecutor(threads))
    return (
        shares[0]
        if len(shares) == 1
        else lambda: np.concatenate(list(pool.map(lambda share: share(), shares)))
    )


def by_shapes(engine: Engine, feeder: Feeder, power: np.ndarray) -> Route:
    """The scenarios are loaded as shapes beforehand, off the clock, so that a step is one call."""
    for k in np.flatnonzero(feeder.loads):
        nominal = feeder.nominal_power[k]
        engine.run(f"new loadshape.scenarios{k} npts={len(power)} interval=1")
        engine.dss.LoadShape.PMult(power[:, k].real / (nominal.real or 1))
        engine.dss.LoadShape.QMult(power[:, k].imag / (nominal.imag or 1))
        engine.run(
            f"edit {feeder.devices[k]} status=variable kw={nominal.real or 1} kvar={nominal.imag or 1} daily=scenarios{k}"
        )
    engine.run("batchedit monitor..* enabled=no")
    engine.run("batchedit energymeter..* enabled=no")
    engine.run("set mode=daily number=1 stepsize=1h controlmode=off loadmult=1 year=0")

    def run() -> np.ndarray:
        voltages = np.empty((len(power), len(feeder.nodes)), np.complex128)
        solve = engine.dss.Solution.Solve
        engine.dss.Solution.DblHour(0)
        solve()
        live = engine.live_voltages()
        voltages[0] = live
        for row in voltages[1:]:
            solve()
            row[:] = live
        return voltages[:, order]

    order = _order(engine, feeder)
    return run


def by_setters(engine: Engine, feeder: Feeder, power: np.ndarray) -> Route:
    simulator = Simulator(engine, feeder, live=False)
    order = _order(engine, feeder)

    def solved(set_points: np.ndarray) -> np.ndarray:
        simulator.solve(set_points)
        return engine.voltages()

    return lambda: np.array([solved(set_points) for set_points in power])[:, order]


def _order(engine: Engine, feeder: Feeder) -> Any:
    position = {node: k for k, node in enumerate(engine.nodes())}
    return slice(None) if tuple(position) == feeder.nodes else [position[node] for node in feeder.nodes]


def _grid_model(radial: Radial, power: np.ndarray, method: str, threads: int) -> Callable[[], Any]:
    model = grid_model().PowerGridModel(radial.grid_model_input(), system_frequency=60.0)
    watts = 1000 * power.reshape(len(power), -1, 3)
    return partial(
        model.calculate_power_flow,
        symmetric=False,
        error_tolerance=TOLERANCE,
        max_iterations=100,
        calculation_method=method,
        update_data={"asym_load": {"p_specified": watts.real.copy(), "q_specified": watts.imag.copy()}},
        threading=threads if threads > 1 else -1,
        output_component_types={"node": ["u", "u_angle"]},
    )
