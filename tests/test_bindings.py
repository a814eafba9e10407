"""The extension refuses an array that a kernel would misread."""

import numpy as np
import pytest

import pydsse
from pydsse.physics.native import on_cpu
from pydsse.physics.solver import Solver


@pytest.fixture
def call():
    feeder = pydsse.load_feeder("ieee13")
    arguments = {
        "power": np.tile(feeder.nominal_power, (3, 1)),
        "source": None,
        "state": None,
        "tolerance": 1e-8,
        "max_iterations": 100,
        "voltage": np.zeros((3, len(feeder.nodes)), complex),
        "change": np.zeros(3),
    }

    def solve(**changes):
        given = arguments | {name: change(arguments.get(name)) for name, change in changes.items()}
        Solver.of(feeder).native.solve(on_cpu(), 3, **given)
        return given["voltage"] / feeder.voltages

    return solve


def test_sound_arrays_are_filled_in_place(call):
    np.testing.assert_allclose(call(), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("power", lambda array: array[:2], "power must have shape"),
        ("power", lambda array: array.astype(np.complex64), "power must be an array of complex128"),
        ("power", lambda array: array.astype(">c16"), "power must be an array of complex128"),
        ("power", np.asfortranarray, "power must be row-major"),
        ("power", lambda _: None, "power must be an array"),
        ("power", lambda _: 0, "power must not be a null address"),
        ("state", lambda _: np.zeros((3, 99)), "state must have shape"),
        ("voltage", lambda array: np.broadcast_to(array, array.shape), "voltage must be writeable"),
        ("drawn", lambda _: np.zeros(1, complex), "current must be an array"),
        ("volts", lambda _: np.zeros(1), "incompatible function arguments"),
    ],
)
def test_a_wrong_array_or_name_is_refused(call, name, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(**{name: change})
