"""Regulators under each setting, wrong reports, and real events beside broken meters. OpenDSS gives the truth."""

import datetime

import numpy as np
import pandas as pd
import pytest
from opendss_reference import small

import pydsse

REGULATED = """new transformer.reg buses=[b r] kvs=[12.47 12.47] kvas=[8000 8000] xhl=0.1 %loadloss=0.01
new regcontrol.reg transformer=reg winding=2 vreg=123 ptratio=60 ctprim=150 band=1.2 {}
new line.far bus1=r bus2=c linecode=wire length=3 units=km
new load.c1 bus1=c.1 phases=1 kv=7.2 kw=800 kvar=300 vminpu=0.7 vmaxpu=1.3
new load.c2 bus1=c.2 phases=1 kv=7.2 kw=250 kvar=80 vminpu=0.7 vmaxpu=1.3
new load.c3 bus1=c.3 phases=1 kv=7.2 kw=500 kvar=150 vminpu=0.7 vmaxpu=1.3
new generator.sun bus1=c kv=12.47 kw=300 pf=1 vminpu=0.7 vmaxpu=1.3"""
LOADS = "new load.far bus1=b kv=12.47 kw=1500 kvar=500 vminpu=0.6 vmaxpu=1.4\n"
STEPS = 96


def series(oracle, feeder, volts, power=None, commands=None):
    """Every device's P and Q, the head's flows and these nodes' volts; and the true volts, taps and loads."""
    random, rows, truth, taps = np.random.default_rng(0), [], [], []
    if power is None:
        day = 0.8 + 0.4 * np.sin(np.arange(STEPS) / 8)[:, None]
        power = feeder.nominal_power * day * random.normal(1, 0.04, (STEPS, len(feeder.devices)))
    for step, set_points in enumerate(power):
        oracle.run(*(commands or {}).get(step, ()))
        oracle.set_power(feeder.devices, set_points)
        oracle.solve()
        drawn = np.array(
            [*(oracle.powers(name).sum() for name in feeder.devices), *oracle.powers("line.one")[:3]]
        )
        rows.append([*drawn.real, *drawn.imag, *np.abs(oracle.voltages(volts))])
        truth.append(np.abs(oracle.voltages(feeder.nodes)))
        taps.append(oracle.tap("reg") if feeder.regulators else 1)
    places = [*feeder.devices, "line.one.1", "line.one.2", "line.one.3"]
    names = [*(f"{part}:{place}" for part in "pq" for place in places), *(f"v:{node}" for node in volts)]
    noise = np.array([0.0005 if name[0] == "v" else 0.005 for name in names])
    values = np.array(rows) * random.normal(1, noise, (len(power), len(names)))
    return (
        pd.DataFrame(values, pd.date_range("2025-01-06", periods=len(power), freq="15min"), names),
        np.array(truth),
        np.array(taps),
    )


def errors(result, truth):
    error = np.abs(np.abs(result.voltages) - truth)
    return error / result.feeder.base_volts, error / result.v_sigma


@pytest.mark.parametrize(
    "setting",
    [
        "r=4 x=6",
        "bus=c.1",
        "ptphase=max r=20 x=20",
        "ptphase=min r=3",
        "ldc_z=5",
        "r=4 x=6 vlimit=128.5",
        "cogen=yes revvreg=118 revband=1.2 revthreshold=50",
    ],
)
def test_an_unreported_tap_follows_its_setting(reference, setting):
    path = small(REGULATED.format(setting))
    feeder = pydsse.load_feeder(path)
    power = feeder.nominal_power * (0.8 + 0.5 * np.sin(np.arange(STEPS) / 8))[:, None]
    power *= np.random.default_rng(1).normal(1, 0.04, power.shape)
    if "cogen" in setting:
        power[30:60, feeder.devices.index("generator.sun")] = -3500
    readings, truth, taps = series(reference(path), feeder, ["src.1", "src.2", "src.3"], power)
    result = pydsse.estimate(feeder, readings)
    off = np.abs(result.state[:, 0] - taps) / 0.00625
    assert np.ptp(taps) > 0.015 and off.max() < 2.5 and (off < 0.5).mean() > 0.6
    assert errors(result, truth)[1].max() < 4.5


@pytest.fixture
def regulated(reference):
    path = small(REGULATED.format("r=4 x=6"))
    feeder = pydsse.load_feeder(path)
    return feeder, *series(reference(path), feeder, ["src.1", "src.2", "src.3", "c.1", "c.2", "c.3"])


def test_a_stuck_tap_channel_is_a_suspect(regulated):
    feeder, readings, truth, taps = regulated
    result = pydsse.estimate(feeder, readings.assign(**{"tap:transformer.reg": taps[0]}))
    assert set(result.suspects["channel"]) == {"tap:transformer.reg"}
    assert (np.abs(result.state[:, 0] - taps) < 1e-6).mean() > 0.9 and errors(result, truth)[0].mean() < 5e-4


def test_a_reported_tap_outweighs_the_settings(regulated):
    feeder, readings, _, taps = regulated
    by_hand = taps[0] - 6 * 0.00625
    result = pydsse.estimate(
        feeder, readings[:1].filter(regex="v:src|load").assign(**{"tap:transformer.reg": by_hand})
    )
    assert result.state[0, 0] == pytest.approx(by_hand) and result.suspects.empty


def test_flows_agree_with_taps_that_are_reported_now_and_then(regulated):
    feeder, readings, _, taps = regulated
    result = pydsse.estimate(
        feeder, readings.assign(**{"tap:transformer.reg": np.where(np.arange(STEPS) % 4, np.nan, taps)})
    )
    amps = pydsse.to_frame(result, "lines").set_index("terminal")["i"]
    np.testing.assert_allclose(amps["transformer.reg.1"], amps["line.two.1"], rtol=0.01)


def test_a_tracker_remembers_a_reported_capacitor(reference):
    path = small(LOADS + "new capacitor.bank bus1=b kv=12.47 kvar=900")
    feeder = pydsse.load_feeder(path)
    readings, truth, _ = series(reference(path), feeder, ["src.1"], commands={0: ["open capacitor.bank 1"]})
    readings = readings[:6].drop(columns=readings.filter(like="line.one").columns)
    tracker = pydsse.Tracker(feeder)
    tracker.update(readings[:1].assign(**{"status:capacitor.bank": 0}))
    for step in range(1, 6):
        result = tracker.update(readings[step : step + 1])
        assert result.state[0, 0] == 0 and errors(result, truth[step])[0].max() < 2e-3


@pytest.fixture
def plain(reference):
    path = small(LOADS)
    feeder = pydsse.load_feeder(path)
    return feeder, lambda **options: series(
        reference(path), feeder, ["src.1", "a.2", "b.1", "b.3"], **options
    )[:2]


@pytest.mark.parametrize("trained", [False, True])
def test_voltage_meters_that_agree_on_a_sag_are_believed(plain, trained):
    feeder, simulate = plain
    subject = pydsse.train(model="bayes", feeder=feeder, readings=simulate()[0]) if trained else feeder
    readings, truth = simulate(
        commands={40: ["edit vsource.source pu=0.95"], 46: ["edit vsource.source pu=1.02"]}
    )
    result = pydsse.estimate(subject, readings)
    assert result.suspects.empty and errors(result, truth)[0].max() < 2e-3


def test_powers_that_are_filled_with_zeros_are_blamed_and_the_step_fits_poorly(plain):
    feeder, simulate = plain
    readings, truth = simulate()
    readings.iloc[40:46, :-4] = 0
    result = pydsse.estimate(feeder, readings)
    assert {name[0] for name in result.suspects["channel"]} == {"p", "q"}
    assert np.flatnonzero(result.status == "poor-fit").tolist() == list(range(40, 46))
    assert errors(result, truth)[0].max() < 3e-3


@pytest.mark.parametrize("factor", [0, 1.1])
def test_a_meter_that_is_always_wrong_is_a_suspect(plain, factor):
    feeder, simulate = plain
    readings, truth = simulate()
    readings["v:b.1"] *= factor
    result = pydsse.estimate(feeder, readings)
    assert result.suspects["channel"].tolist() == ["v:b.1"] * STEPS and errors(result, truth)[0].max() < 2e-3


@pytest.mark.parametrize("device", ["pvsystem.idle kva=2500 pmpp=2500 irradiance=0", "load.idle kw=0 kvar=0"])
def test_a_device_that_is_idle_in_the_script_may_run_hard(reference, device):
    name, properties = device.split(" ", 1)
    feeder = pydsse.load_feeder(small(f"{LOADS}new {name} bus1=b kv=12.47 {properties}"))
    running = "irradiance=0.9" if "pv" in name else "kw=1700 kvar=0"
    oracle = reference(small(f"{LOADS}new {name} bus1=b kv=12.47 {properties} {running}"))
    power = feeder.nominal_power + 1700 * (np.array(feeder.devices) == "load.idle")
    readings, truth, _ = series(oracle, feeder, ["src.1", "b.1"], power[None])
    result = pydsse.estimate(feeder, readings, layout=pydsse.Layout(unit_check=False))
    assert result.suspects.empty and errors(result, truth)[0].max() < 2e-3  # four sigmas of one meter


def test_a_fixed_tap_that_the_script_has_wrong_is_in_the_bars(reference):
    service = "new transformer.t buses=[b y] kvs=[12.47 0.48] kvas=[500 500] xhl=4 {}\nnew load.y bus1=y kv=0.48 kw=200 vmaxpu=1.3"
    feeder = pydsse.load_feeder(small(service.format("")))
    readings, truth, _ = series(
        reference(small(service.format("wdg=1 tap=0.975"))),
        feeder,
        ["b.1", "b.2", "b.3", "y.1", "y.2", "y.3"],
    )
    result = pydsse.estimate(feeder, readings)
    assert errors(result, truth)[1].max() < 3 and result.suspects.empty


def test_an_unmetered_source_is_in_the_bars(plain):
    feeder, simulate = plain
    readings, truth = simulate(commands={0: ["edit vsource.source pu=0.98"]})
    with pytest.warns(pydsse.PydsseWarning, match="no voltage is metered"):
        result = pydsse.estimate(feeder, readings.iloc[:, :-4])
    assert errors(result, truth)[1].max() < 2


def test_the_clock_is_local_or_is_not_used(opendss):
    feeder = pydsse.load_feeder(small(LOADS))
    zone = datetime.timezone(datetime.timedelta(hours=-6))
    time = pd.date_range("2025-01-06", periods=24 * 15, freq="h", tz=zone)
    kw = (
        1200
        - 500 * np.cos(2 * np.pi * time.hour.to_numpy() / 24)
        + np.random.default_rng(0).normal(0, 30, len(time))
    )
    history = pd.DataFrame({"p:load.far": kw, "v:src.1": 7300 - kw / 100}, time)
    noon, far = (
        pd.DataFrame({"v:src.1": [7283.0]}, [pd.Timestamp("2025-01-22 12:00")]),
        feeder.devices.index("load.far"),
    )
    local = pydsse.train(model="bayes", feeder=feeder, readings=history)
    for stamped in (noon, noon.tz_localize(zone).tz_convert("UTC")):
        assert pydsse.estimate(local, stamped).power[0, far].real == pytest.approx(1700, abs=60)
    with pytest.warns(pydsse.PydsseWarning, match="time of day is not used"):
        result = pydsse.estimate(
            pydsse.train(model="bayes", feeder=feeder, readings=history.tz_convert("UTC")), noon
        )
    assert abs(result.power[0, far].real - 1700) < 2 * result.p_sigma[0, far]
