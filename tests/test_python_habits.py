"""Pickling, copying, forking, and sharing the cores with other programs."""

import copy
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
import torch

import pydsse
from pydsse import errors
from pydsse.models.store import KINDS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP runtime is Linux's")


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


COPIERS = (pickled, copy.deepcopy)


@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in KINDS), ("mlp", {"physics": "layer"})]
)
def test_a_used_model_and_its_estimates_can_be_copied(series13, kind, settings):
    if kind not in ("wls", "bayes"):
        settings = settings | {"epochs": 1, "width": 8, "feedforward": 8, "rank": 4}
    model = pydsse.train(series13, kind, **settings)
    readings = series13.readings[-20:].to_frame()
    estimate = pydsse.estimate(model, readings)
    lines = pydsse.to_frame(estimate, "lines")
    for copier in COPIERS:
        np.testing.assert_array_equal(pydsse.estimate(copier(model), readings).voltages, estimate.voltages)
        pd.testing.assert_frame_equal(pydsse.to_frame(copier(estimate), "lines"), lines)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_used_feeder_admittance_and_dataset_can_be_copied(series13, copier):
    feeder = pydsse.load_feeder("ieee13")
    voltages = pydsse.power_flow(feeder, 1.1 * feeder.nominal_power)
    np.testing.assert_array_equal(pydsse.power_flow(copier(feeder), 1.1 * feeder.nominal_power), voltages)

    y = pydsse.Admittance(feeder)
    v = torch.from_numpy(voltages)
    loss = pydsse.current_loss(y, v, v)
    assert pydsse.current_loss(copier(y), v, v) == loss

    model = pydsse.train(series13, "wls")
    scores = pydsse.evaluate(model, series13, missing=[0.2])
    assert pydsse.evaluate(model, copier(series13), missing=[0.2]) == scores


@pytest.mark.parametrize("copier", COPIERS)
def test_errors_can_be_copied(copier):
    feeder = pydsse.load_feeder("ieee13")
    with pytest.raises(pydsse.ConvergenceError) as caught:
        pydsse.power_flow(feeder, np.outer([1, np.nan], feeder.nominal_power))
    copied = copier(caught.value)
    assert (copied.failed, str(copied)) == ([1], str(caught.value))
    np.testing.assert_array_equal(copied.voltages, caught.value.voltages)

    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    for kind in set(kinds) - {pydsse.ConvergenceError}:
        copied = copier(kind("the cause"))
        assert (type(copied), str(copied)) == (kind, "the cause")


def output_on_two_threads(program, *arguments):
    """The time limit only turns a hang into a failure."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))
    }
    command = [sys.executable, "-P", "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(
        command, env=environment | {"OMP_NUM_THREADS": "2"}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@linux_only
@pytest.mark.parametrize("first", ["torch", "pydsse.physics.native"])
def test_a_forked_child_works_after_its_parent_has_used_threads(series13, first):
    program = """
        import importlib, multiprocessing, sys
        importlib.import_module(sys.argv[1])
        import numpy as np, pydsse

        dataset = pydsse.load_dataset(sys.argv[2])
        feeder = pydsse.load_feeder("ieee13")

        def work(kind):
            if kind == "flow":
                return pydsse.power_flow(feeder, np.tile(feeder.nominal_power, (512, 1)))
            return pydsse.estimate(model, dataset.path / "readings.parquet").voltages

        for kind in ("flow", "bayes", "mlp"):
            if kind != "flow":
                model = pydsse.train(dataset, kind, **({"epochs": 1} if kind == "mlp" else {}))
            before = work(kind)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                in_child = pool.apply_async(work, [kind]).get(timeout=180)
            print(kind, np.array_equal(in_child, before), np.array_equal(work(kind), before))
    """
    found = output_on_two_threads(program, first, series13.path)
    assert found.splitlines() == ["flow True True", "bayes True True", "mlp True True"]


@linux_only
@pytest.mark.parametrize("first", ["torch", "pydsse.physics.native"])
def test_waiting_threads_sleep_while_the_cores_are_busy(first):
    """Both threads are put on one core. One that spins there is pre-empted, and never gives way by itself."""
    program = """
        import importlib, os, resource, sys
        importlib.import_module(sys.argv[1])
        import torch, pydsse

        feeder = pydsse.load_feeder("ieee123")
        y = pydsse.Admittance(feeder)
        v = torch.ones(32, len(feeder.nodes), dtype=torch.complex128)
        pydsse.current_loss(y, v, v)
        core = min(os.sched_getaffinity(0))
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})

        def sleeps_in(regions):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            for _ in range(regions):
                torch.ones(100_000)
            return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

        print(any(sleeps_in(100) >= 100 for _ in range(20)))
    """
    if len(os.sched_getaffinity(0)) < 2 or not os.path.exists("/proc/self/schedstat"):  # noqa: PTH110
        pytest.skip("it takes two cores, and a kernel that reports how long threads queue")
    assert output_on_two_threads(program, first) == "True"
