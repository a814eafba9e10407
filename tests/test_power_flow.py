"""power_flow as an operator: shapes, gradients, failures and errors."""

import dataclasses

import numpy as np
import pytest
import torch
from opendss_reference import small, worst_pu

import pydsse
from pydsse import power_flow
from pydsse.bench.timing import using_threads


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


def loading(feeder, *batch):
    return feeder.nominal_power * np.random.default_rng(0).uniform(0.5, 1.2, (*batch, len(feeder.devices)))


def taps(feeder, steps):
    moved = np.char.startswith(feeder.controls, "tap") * np.linspace(-0.04, 0.01, steps)[:, None]
    return feeder.state + moved


@pytest.mark.parametrize("name", ["ieee13", "ieee34", "ieee37", "ieee123"])
def test_every_variant_gives_opendss_base_case_and_the_same_gradient(variant, name):
    feeder = pydsse.load_feeder(name)
    power = torch.tensor(
        np.vstack([feeder.nominal_power, loading(feeder, 18)]), device=variant, requires_grad=True
    )
    state = np.vstack([feeder.state, taps(feeder, 18)])
    voltages = power_flow(feeder, power, state=state, tolerance=1e-10)
    assert worst_pu(feeder, voltages[0].detach().cpu().numpy(), feeder.voltages) < 1e-6

    def drop(voltages):
        return (voltages[:, -1] - voltages[:, -2]).abs().sum()

    with torch.no_grad():
        up, down = (
            drop(power_flow(feeder, power * (1 + h), state=state, tolerance=1e-10)) for h in (1e-4, -1e-4)
        )
    slope = (torch.autograd.grad(drop(voltages), power)[0].conj() * power).real.sum()
    assert slope.item() == pytest.approx((up - down).item() / 2e-4, rel=1e-3)


@pytest.mark.parametrize("batch", [(), (1,), (2, 9), (0,), (2, 0)])
def test_batch_shapes_for_arrays_and_tensors(feeder, device, batch):
    power = loading(feeder, *batch)
    array, tensor = power_flow(feeder, power), power_flow(feeder, torch.tensor(power, device=device))
    assert array.shape == tensor.shape == (*batch, 41)
    np.testing.assert_allclose(tensor.cpu().numpy(), array, rtol=1e-8)


def test_views_and_other_types(feeder):
    power = loading(feeder, 6)
    expected = power_flow(feeder, power)
    for given in (
        np.asfortranarray(power),
        power.tolist(),
        torch.tensor(power.conj()).conj(),
        torch.tensor(power.T.copy()).T,
    ):
        np.testing.assert_array_equal(np.asarray(power_flow(feeder, given)), expected)
    np.testing.assert_allclose(
        power_flow(feeder, torch.tensor(power).to(torch.complex64)).numpy(), expected, rtol=1e-6
    )
    np.testing.assert_array_equal(
        power_flow(feeder, power[::-1], source=torch.ones(6)).numpy(), expected[::-1]
    )


def test_a_snapshot_depends_on_neither_its_batch_nor_the_threads(feeder):
    power, state = loading(feeder, 501), taps(feeder, 501)
    with using_threads(1):
        expected = power_flow(feeder, power, state=state)
    with using_threads(3):
        np.testing.assert_array_equal(power_flow(feeder, power, state=state), expected)
    assert worst_pu(feeder, power_flow(feeder, power[77], state=state[77]), expected[77]) < 1e-9


@pytest.mark.parametrize("name", ["ieee13", "ieee37"])
def test_gradcheck_with_its_defaults(device, name):
    feeder = pydsse.load_feeder(name)
    power = torch.tensor(loading(feeder), device=device, requires_grad=True)
    base = torch.tensor(feeder.base_volts, device=device)
    assert torch.autograd.gradcheck(lambda power: power_flow(feeder, power) / base, power)


def test_gradcheck_of_every_law_in_every_region(opendss, device):
    laws = [
        *(f"model={k}" for k in range(1, 8)),
        "model=4 cvrwatts=0.8 cvrvars=3",
        "model=8 zipv=[.3 .3 .4 .5 .2 .3 .71]",
    ]
    devices = [
        f"new load.x{k} bus1=b.{k % 3 + 1}.{k % 2 * ((k + 1) % 3 + 1)} phases=1 kv={7.2 * 3 ** (k % 2 / 2)} kw=200 {law}"
        for k, law in enumerate(laws)
    ]
    devices += ["new generator.g bus1=b kv=12.47 kw=300 model=7", "new capacitor.c bus1=b kv=12.47 kvar=600"]
    feeder = pydsse.load_feeder(small("\n".join(devices)))
    share = torch.ones(4, len(feeder.devices), dtype=torch.complex128, device=device, requires_grad=True)
    source = torch.tensor([1, 1.15, 0.7, 0.4], dtype=torch.float64, device=device, requires_grad=True)
    nominal = torch.tensor(feeder.nominal_power, device=device)

    def far_end(share, source):
        return power_flow(
            feeder, share * nominal, source=source, state=[[0], [1], [1], [0]], tolerance=1e-12
        )[:, -3:]

    assert torch.autograd.gradcheck(far_end, (share, source), atol=1e-4)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_failed_snapshots_are_named_and_the_rest_kept(opendss, as_tensor):
    feeder = pydsse.load_feeder(small("new load.x bus1=b kv=12.47 kw=500 vminpu=0 vlowpu=0"))
    power = loading(feeder, 2, 10)
    expected = power_flow(feeder, power).reshape(20, -1)
    power[0, 3, 1], power[1, 2, 0], power[1, 9, 1] = 1e6, np.nan, np.inf
    given = torch.tensor(power, requires_grad=True) if as_tensor else power
    with pytest.raises(pydsse.ConvergenceError, match="snapshot 3, 12, 19") as raised:
        power_flow(feeder, given)
    failed, voltages = raised.value.failed, torch.as_tensor(raised.value.voltages).reshape(20, -1)
    assert failed == [3, 12, 19]
    expected[failed] = np.nan
    np.testing.assert_array_equal(voltages.detach(), expected)
    if as_tensor:
        voltages.real.nansum().backward()
        assert given.grad.isfinite().all()
        assert (~given.grad.any(-1)).ravel().nonzero().ravel().tolist() == failed


@pytest.mark.parametrize("value", [np.nan, 0.0])
def test_an_impossible_tap_fails_only_its_snapshot(feeder, value):
    state = taps(feeder, 3)
    state[1, 0] = value
    with pytest.raises(pydsse.ConvergenceError) as raised:
        power_flow(feeder, loading(feeder, 3), state=state)
    assert raised.value.failed == [1]


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
def test_wrong_arguments(feeder, wrap):
    power = wrap(loading(feeder, 3))
    ends = np.where(feeder.branches.ends == 41, 42, feeder.branches.ends)
    broken = dataclasses.replace(feeder, branches=dataclasses.replace(feeder.branches, ends=ends))
    for arguments, options, message in (
        (("ieee13", power), {}, "load_feeder"),
        ((broken, power), {}, "malformed"),
        ((feeder, power[:, 1:]), {}, "15 devices"),
        ((feeder, power[0, 0]), {}, "15 devices"),
        ((feeder, ["a"] * 15), {"source": wrap(1.0)}, "numbers"),
        ((feeder, [[1] * 15, [1]]), {"source": wrap(1.0)}, "numbers"),
        ((feeder, power), {"source": wrap([1.0, 1.0])}, "source has shape"),
        ((feeder, power), {"source": wrap(1j)}, "real numbers"),
        ((feeder, power), {"state": [1.0]}, "controls"),
        ((feeder, power), {"state": taps(feeder, 2)}, "state has shape"),
        ((feeder, power), {"state": torch.tensor(feeder.state, requires_grad=True)}, "no gradient for state"),
        ((feeder, power), {"tolerance": 0}, "tolerance"),
    ):
        with pytest.raises(pydsse.InputError, match=message):
            power_flow(*arguments, **options)
