"""Generated states and readings against OpenDSS: live controls, every channel, and the fallback."""

import numpy as np
import pandas as pd
import pytest
import torch
from opendss_reference import PUBLIC, round_off, small, worst_pu

import pydsse
from pydsse import generate

CONTROLLED = """new transformer.reg buses=[b c] kvs=[12.47 12.47] kvas=[5000 5000] xhl=0.1
new regcontrol.reg transformer=reg winding=2 vreg=123 band=1 ptratio=60
new line.three bus1=c bus2=d linecode=wire length=1 units=km
new load.d bus1=d kv=12.47 kw=3000 kvar=1500 vminpu=0.8
new load.e bus1=d.1.2 phases=1 conn=delta kv=12.47 kw=300 model=5
new capacitor.bank bus1=d kv=12.47 {bank}
new capcontrol.bank capacitor=bank element=line.three type=kvar onsetting=950 offsetting=750
new line.sw bus1=d bus2=e switch=yes
new generator.g bus1=e kv=12.47 kw=100 kvar=10
"""
ONE_STEP, THREE_STEPS = "kvar=150", "numsteps=3 kvar=[100 100 100]"


def replay(data, oracle):
    """Solves each of a dataset's steps in OpenDSS."""
    per_unit = oracle.dss.Vsources.PU()
    for step, (power, source) in enumerate(zip(data.truth.power, data.truth.source, strict=True)):
        oracle.set_power(data.feeder.devices, power)
        oracle.run(f"edit vsource.source pu={per_unit * source}")
        oracle.solve()
        yield step


def check_voltages(data, oracle):
    for step in replay(data, oracle):
        assert worst_pu(data.feeder, data.truth.voltages[step], oracle.voltages(data.feeder.nodes)) < 1e-6, (
            step
        )


def mismatch(data, with_state=True):
    v, i = torch.tensor(data.truth.voltages), torch.tensor(data.truth.injections(data.feeder))
    state = data.truth.state if with_state else None
    return pydsse.current_residual(pydsse.Admittance(data.feeder), v, i, state=state).abs().max().item()


@pytest.mark.parametrize("name", ["ieee34", "ieee123"])
def test_kirchhoff_holds_through_tap_changes(opendss, name):
    data = generate(name, steps=200)
    assert len(np.unique(data.truth.state, axis=0)) > 10
    assert mismatch(data) < round_off(data.feeder) < 1e-2 * mismatch(data, with_state=False)
    readings = pd.read_parquet(data.path / "readings.parquet")
    np.testing.assert_array_equal(readings[list(data.feeder.controls)], data.truth.state)


@pytest.mark.parametrize("name", ["ieee13", "ieee34", "ieee37", "ieee123"])
def test_live_taps_are_those_of_the_public_models(public_data, reference, name):
    check_voltages(generate(name, steps=60), reference(public_data / "feeders" / PUBLIC[name]))


@pytest.mark.parametrize("bank", [ONE_STEP, THREE_STEPS])
def test_live_taps_and_capacitors_move_as_in_opendss(reference, bank):
    path = small(CONTROLLED.format(bank=bank))
    data, oracle = generate(path, steps=200), reference(path)
    state = dict(zip(data.feeder.controls, data.truth.state.T, strict=True))
    assert len(set(state["tap:transformer.reg"])) > 2
    assert len(set(state["status:capacitor.bank"])) > 1
    for step in replay(data, oracle):
        assert state["tap:transformer.reg"][step] == oracle.tap("reg")
        assert worst_pu(data.feeder, data.truth.voltages[step], oracle.voltages(data.feeder.nodes)) < 1e-7


@pytest.mark.parametrize(
    "extra",
    [
        "new load.x bus1=b kv=12.47 xfkva=900 allocationfactor=0.6 pf=0.9\nset loadmult=0.8",
        "new load.x bus1=b kv=12.47 kwh=400000 cfactor=2 pf=0.9",
        "new load.x bus1=b kv=12.47 kw=0 kvar=0\nnew load.y bus1=b kv=12.47 kw=0 kvar=500",
        "new load.off bus1=b enabled=no\nnew load.x bus1=b kv=12.47 kw=900 model=6\nset loadmult=0.8 genmult=2",
        "set genmult=0 year=3",
        "new generator.off bus1=b kv=12.47 kw=3000 dispmode=loadlevel dispvalue=0.9\nset loadmult=0.8",
        "new capacitor.out bus1=b enabled=no\nnew capcontrol.out capacitor=out element=line.two type=voltage",
        "new transformer.out buses=[a b] enabled=no\nnew regcontrol.out transformer=out winding=2",
        "new pvsystem.p bus1=b kv=12.47 pmpp=2000 kva=1900 pf=-0.95",
        "new pvsystem.p bus1=b kv=12.47 pmpp=2000 kva=2200 kvar=600",
        "new storage.s bus1=b kv=12.47 kwrated=900 kwhrated=900 state=discharging",
    ],
)
def test_the_regulator_sees_the_same_devices_as_the_native_solver(opendss, extra):
    data = generate(small(CONTROLLED.format(bank=ONE_STEP) + extra), steps=96, start=17_000, pv=0.5)
    volts = np.abs(data.truth.voltages[:, data.feeder.nodes.index("c.1")]) / 60
    assert data.manifest["solver"] == "native"
    assert np.abs(volts - 123).max() <= 0.501
    assert (np.ptp(data.truth.power.real, axis=0) > 0)[np.char.startswith(data.feeder.devices, "pv")].all()


def test_every_kind_of_channel_reads_as_opendss_does(reference):
    path = small(CONTROLLED.format(bank=ONE_STEP))
    oracle = reference(path)

    def expected():
        d1, d2 = oracle.voltages(["d.1", "d.2"])
        load, line = oracle.powers("load.e").sum(), oracle.powers("line.three")[1]
        node, amps = (
            oracle.powers("load.d")[0] + oracle.powers("load.e")[0],
            oracle.currents("transformer.reg")[2],
        )
        return {
            **{"v:d.1": abs(d1), "vang:d.2": np.angle(d2, deg=True), "vre:d.2": d2.real, "vim:d.2": d2.imag},
            **{"v:d.1.2": abs(d1 - d2), "vang:d.2.1": np.angle(d2 - d1, deg=True)},
            **{
                "p:d.1": node.real,
                "q:d.1": node.imag,
                "p:c.1": 0,
                "p:src.1": oracle.powers("vsource.source")[0].real,
            },
            **{
                "p:Load.e": load.real,
                "q:Load.e": load.imag,
                "p:Generator.g": oracle.powers("generator.g").sum().real,
            },
            **{
                "kwh:Load.d": oracle.powers("load.d").sum().real / 4,
                "kvarh:Load.d": oracle.powers("load.d").sum().imag / 4,
            },
            **{
                "p:Line.three.2": line.real,
                "q:Line.three.2": line.imag,
                "i:Line.sw.1": abs(oracle.currents("line.sw")[0]),
            },
            **{"i:Transformer.reg.3": abs(amps), "iang:Transformer.reg.3": np.angle(amps, deg=True)},
            **{"tap:Transformer.reg": oracle.tap("reg"), "status:Line.sw": 1},
            "status:Capacitor.bank": abs(oracle.currents("capacitor.bank")[0]) > 1,
        }

    data = generate(path, steps=96, sensors=pd.DataFrame({"channel": list(expected()), "sigma": 0}))
    found = pd.read_parquet(data.path / "readings.parquet").set_index("time")
    wanted = pd.DataFrame([expected() for _ in replay(data, oracle)], found.index, dtype=float)
    pd.testing.assert_frame_equal(found, wanted.rename(columns=str.lower), rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(
    ("device_text", "named"),
    [
        ("new generator.x bus1=b kv=12.47 kw=500 model=3 vpu=1.01 maxkvar=900 minkvar=-900", "generator.x"),
        ("new indmach012.x bus1=b kv=12.47 kw=300 kva=400 conn=delta", "indmach012.x"),
        ("new pvsystem.x bus1=b kv=12.47 pmpp=500 kva=500 balanced=yes irradiance=0.0", "pvsystem.x"),
    ],
)
@pytest.mark.parametrize("controls", ["frozen", "live"])
def test_opendss_solves_what_the_native_flow_does_not_model(reference, device_text, named, controls):
    path = small(device_text)
    with pytest.warns(pydsse.PydsseWarning, match=f"does not model {named}"):
        feeder = pydsse.load_feeder(path)
    with pytest.raises(pydsse.InputError, match=named):
        pydsse.power_flow(feeder, feeder.nominal_power)
    with pytest.warns(pydsse.PydsseWarning, match=f"OpenDSS solves every step, because of {named}"):
        data = generate(feeder, steps=12, controls=controls)
    assert data.manifest["solver"] == "opendss"
    assert mismatch(data) < 1e-4
    check_voltages(data, reference(path))


def test_an_inverter_control_acts_in_a_live_series(reference):
    path = small(
        "new pvsystem.x bus1=b kv=12.47 pmpp=2000 kva=2400\n"
        "new xycurve.vv npts=4 xarray=[0.5 0.95 1.05 1.5] yarray=[1 1 -1 -1]\n"
        "new invcontrol.vv mode=voltvar vvc_curve1=vv"
    )
    with pytest.warns(pydsse.PydsseWarning, match=r"because of invcontrol\.vv"):
        data = generate(path, steps=12, start=17_040)
    feeder, truth = data.feeder, data.truth
    per_unit = (np.abs(truth.voltages) / feeder.base_volts)[:, -3:].mean(axis=1)
    kva = truth.drawn[:, feeder.devices.index("pvsystem.x")]
    assert kva.real.min() < -500
    np.testing.assert_allclose(kva.imag / np.sqrt(2400**2 - kva.real**2), (per_unit - 1) / 0.05, atol=0.03)
    assert mismatch(data) < 1e-4
    np.testing.assert_allclose(
        pydsse.power_flow(feeder, truth.power, source=truth.source), truth.voltages, rtol=1e-6
    )
    at_base = reference(path).voltages(feeder.nodes)
    assert worst_pu(feeder, pydsse.power_flow(feeder, feeder.nominal_power), at_base) < 1e-4
