"""Every way of asking torch for a derivative gives the right one, or an error."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from opendss_reference import write
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

import pydsse
from pydsse import Admittance, current_loss, current_residual, power_flow

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")  # of torch's own forward mode


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


def tangent(function, x):
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    return 0.0 if found is None else found


def gradient(function, x):
    x = x if x.requires_grad else x.requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


WAYS = {
    "forward": (1, tangent),
    "jvp": (1, lambda f, x: functional.jvp(f, x, torch.ones_like(x))[1]),
    "vectorised": (1, lambda f, x: functional.jacobian(f, x, vectorize=True)),
    "create_graph": (1, lambda f, x: functional.jacobian(f, x, create_graph=True)),
    "func.grad": (1, lambda f, x: torch.func.grad(f)(x)),
    "func.jacfwd": (1, lambda f, x: torch.func.jacfwd(f)(x)),
    "func.jvp": (1, lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1]),
    "hessian": (2, functional.hessian),
    "hvp": (2, lambda f, x: functional.hvp(f, x, torch.ones_like(x))[1]),
    "forward over reverse": (2, lambda f, x: tangent(lambda dual: gradient(f, dual), x.requires_grad_())),
}


def functions(feeder):
    power, volts = torch.tensor(feeder.nominal_power), torch.tensor(feeder.voltages)
    y = Admittance(feeder)
    amperes = current_residual(y, volts, 0 * volts) + 50j
    moved = torch.tensor(np.char.startswith(feeder.controls, "tap") * 0.01)

    def drop(**given):  # linear in the voltages, so that no curvature comes from outside the power flow
        return power_flow(feeder, given.pop("power", power), tolerance=1e-13, **given).real.sum()

    def loss(y=y, v=volts, i=amperes, **given):
        return current_loss(y, v, i, **given)

    bump = (torch.arange(len(volts)) == feeder.node_index["675.1"]) * (3 + 1j)
    return {
        "flow power": lambda x: drop(power=power * x),
        "flow source": lambda x: drop(source=0.98 + x / 50),
        "flow impedance": lambda x: drop(impedance={"line.650632": x}),
        "flow state": lambda x: drop(state=torch.tensor(feeder.state) + moved * x),
        "loss v": lambda x: loss(v=volts + bump * x),
        "loss i": lambda x: loss(i=amperes + 20 * x),
        "loss values": lambda x: loss(y=y.with_values(y.values * x**2)),
        "loss weight": lambda x: loss(weight=x**3),
        "loss state": lambda x: loss(state=torch.tensor(feeder.state) + moved * x),
        "residual": lambda x: current_residual(y, volts + bump * x, amperes).abs().sum(),
    }


@pytest.mark.parametrize("way", WAYS)
def test_a_derivative_is_right_or_refused(feeder, way):
    order, derivative = WAYS[way]
    given = set()
    for name, function in functions(feeder).items():
        at, step = torch.tensor(0.9, dtype=torch.float64), 0.005
        low, middle, high = (function(at + k * step).item() for k in (-1, 0, 1))
        expected = (high - low) / (2 * step) if order == 1 else (high - 2 * middle + low) / step**2
        try:
            found = derivative(function, at.clone())
        except (pydsse.InputError, RuntimeError):
            continue
        assert torch.as_tensor(found).item() == pytest.approx(expected, rel=0.02), name
        given.add(name)
    if way != "vectorised" and not way.startswith("func"):
        assert given >= {"loss v", "loss i", "loss values", "loss weight", "residual"}
    assert ("flow power" in given) == (way == "create_graph")


@pytest.mark.parametrize("operator", [current_residual, current_loss])
def test_forward_mode_agrees_with_finite_differences(operator):
    random = np.random.default_rng(0)
    y = Admittance(scipy.sparse.csr_matrix(np.tri(3) * (1 + 2j)))
    leaves = [torch.tensor(random.normal(size=(*shape, 2))) for shape in ((6,), (2, 3), (2, 3))]
    leaves = [torch.view_as_complex(each).requires_grad_() for each in leaves]

    def function(values, v, i):
        return operator(y.with_values(values), v, i)

    assert gradcheck(function, leaves, check_forward_ad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True)


def test_the_gradient_by_every_impedance_at_moving_taps_and_banks(feeder, variant):
    feeder = feeder.with_controls(["status:capacitor.cap1", "status:line.684611"])
    state = np.tile(feeder.state, (3, 1))
    state[1, :3] -= 0.02
    state[1, feeder.controls.index("status:capacitor.cap1")] = 0
    state[2, feeder.controls.index("status:line.684611")] = 0
    power = torch.tensor(feeder.nominal_power * [[1], [0.6], [0.8]], device=variant)
    weights = torch.tensor(np.random.default_rng(0).normal(size=(3, len(feeder.nodes))), device=variant)
    factors = torch.tensor(np.full(len(feeder.elements), 0.9 + 0.1j), device=variant, requires_grad=True)

    def loss(factors):
        voltages = power_flow(feeder, power, state=state, impedance=factors, tolerance=1e-12)
        return (weights * (voltages.real + 2 * voltages.imag)).sum()

    assert gradcheck(loss, factors, eps=0.02, atol=0.02, rtol=1e-3)  # the switch's round-off needs long steps


def test_a_factor_is_a_longer_line_in_opendss(reference):
    text = """
        new circuit.a basekv=12.47
        new line.a bus1=sourcebus bus2=b r1=0.4 x1=0.7 r0=1 x0=2 c1=0 c0=0 length={}
        new load.a bus1=b.1 phases=1 kv=7.2 kw=900
        set voltagebases=[12.47]
        calcvoltagebases
    """
    feeder = pydsse.load_feeder(write(Path("a.dss"), text.format(2)))
    longer = reference(write(Path("b.dss"), text.format(3)).absolute())
    longer.solve()
    for impedance in ({"Line.A": 1.5}, [1.5], pd.Series({"line.a": 1.5})):
        found = power_flow(feeder, feeder.nominal_power, impedance=impedance)
        np.testing.assert_allclose(found, longer.voltages(feeder.nodes), rtol=1e-7)


def test_a_failed_snapshot_adds_nothing_to_the_impedances_gradient(feeder):
    def found(power):
        factor = torch.ones((), dtype=torch.float64, requires_grad=True)
        try:
            voltages = power_flow(feeder, power, impedance={"line.650632": factor, "line.632633": 2})
        except pydsse.ConvergenceError as error:
            voltages = error.voltages[0]
        return torch.autograd.grad(voltages.abs().sum(), factor)[0].item()

    assert found(feeder.nominal_power * [[1], [np.nan]]) == pytest.approx(found(feeder.nominal_power))


def test_frames_are_matched_by_name(feeder):
    power = feeder.nominal_power * np.random.default_rng(0).uniform(0.5, 1.2, (2, len(feeder.devices)))
    state = feeder.state - 0.01 * np.arange(len(feeder.controls)) * np.char.startswith(feeder.controls, "tap")
    expected = power_flow(feeder, power, state=state)
    frame = pd.DataFrame(power, columns=[name.upper() for name in feeder.devices]).iloc[:, ::-1]
    named = pd.Series(state, feeder.controls)[::-1]
    for given in (frame, frame.rename(columns=lambda name: name[5:]), pd.DataFrame(power)):
        np.testing.assert_array_equal(power_flow(feeder, given, state=named), expected)
    np.testing.assert_allclose(power_flow(feeder, frame.iloc[1], state=torch.tensor(state)), expected[1])
    for given, options, message in [
        (frame.iloc[:, 1:], {}, f"lacks {feeder.devices[-1]}"),
        (frame.rename(columns={"LOAD.671": "lod.671"}), {}, "nearest is load.671"),
        (frame.assign(**{"671": 0}), {}, "load.671 twice"),
        (power, {"impedance": {"line.650": 1}}, "no element"),
        (power, {"impedance": {"line.650632": 0}}, "not 0"),
        (power, {"impedance": {"line.650632": np.ones(2)}}, "one number"),
        (power, {"impedance": [1, 2]}, "one factor for each"),
    ]:
        with pytest.raises(pydsse.InputError, match=message):
            power_flow(feeder, given, **options)
