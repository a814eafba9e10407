"""Wrong models and interval meters, against OpenDSS and pandas."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from field import HOUSES, script
from opendss_reference import write

import pydsse
from pydsse.simulation import generate as generating

MORE = """
new capacitor.bank bus1=m2 kv=12.47 kvar=300
new capcontrol.bank capacitor=bank element=line.m2 type=voltage ptratio=60 on=125 off=130
new wiredata.w rac=0.3 runits=km gmrac=0.007 gmrunits=m diam=0.02 radunits=m
new linegeometry.g nconds=2 nphases=1 reduce=yes cond=1 wire=w x=0 h=10 units=m cond=2 wire=w x=1 h=8 units=m
new linespacing.s nconds=2 nphases=1 x=[0 1] h=[10 8] units=m
new line.spur bus1=way.2 bus2=m1.2 geometry=g length=3000 units=ft
new line.lane phases=1 bus1=way.2 bus2=lane.2 spacing=s wires=[w w] length=0.5 units=mi
new load.lane phases=1 bus1=lane.2 kv=7.2 kw=50
new load.pump phases=1 bus1=m2.1.2 conn=delta kv=12.47 kw=30
"""


@pytest.fixture
def town(opendss):
    return write(Path("my town.dss"), script(MORE) + "solve\n")


def sources_of(circuit):
    """Each load's voltage angle, and the transformer whose current rises most with its power."""
    dss, found = circuit.dss, {}

    def amperes():
        circuit.solve()
        return np.array([np.abs(circuit.powers(f"transformer.{house}")[0]) for house in HOUSES])

    for name in dss.Loads.AllNames():
        before = amperes()
        dss.Loads.Name(name)
        dss.Loads.kW(dss.Loads.kW() + 5)
        rise = amperes() - before
        dss.Circuit.SetActiveElement(f"load.{name}")
        angle = np.radians(dss.CktElement.VoltagesMagAng()[1])
        found[f"load.{name}"] = angle, f"transformer.{HOUSES[rise.argmax()]}" if rise.max() > 2 else ""
    return pd.DataFrame(found.values(), list(found), ["angle", "transformer"])


@pytest.mark.parametrize("errors", ["phase=1", "phase=0.3,transformer=0.3"])
def test_the_list_names_exactly_the_customers_that_are_wired_otherwise(town, reference, errors):
    data = pydsse.generate(town, steps=2, errors=errors, seed=3)
    model, real = (
        sources_of(reference(town.absolute())),
        sources_of(reference(data.path.absolute() / "Real.dss")),
    )
    listed = data.errors.assign(load=data.errors["loads"].str.split()).explode("load").set_index("load")
    rephased, moved = (listed[listed["kind"] == kind] for kind in ("phase", "transformer"))
    assert set(rephased.index) == set(model.index[np.cos(model["angle"] - real["angle"]) < 0])
    differs = model["transformer"] != real["transformer"]
    assert moved["model"].to_dict() == model["transformer"][differs].to_dict()
    assert moved["real"].to_dict() == real["transformer"][differs].to_dict()
    assert (len(rephased), len(moved)) == ((20, 0) if errors == "phase=1" else (6, 5))
    turns = rephased["real"].str[0].astype(int) - rephased["model"].str[0].astype(int)
    turned = (model["angle"] - real["angle"])[rephased.index] - turns * 2 * np.pi / 3
    assert (np.cos(turned) > 0.99).all()


def test_impedances_are_off_by_the_listed_factors_and_the_bank_is_out(town):
    data = pydsse.generate(town, steps=4, errors=["impedance", "capacitor"])
    model, errors = pydsse.load_feeder(town), data.errors.set_index("element")
    assert errors["kind"].value_counts().to_dict() == {"impedance": 42, "capacitor": 1}
    for name, factor in errors["real"].drop("capacitor.bank").astype(float).items():
        before, after = (feeder.elements[name] for feeder in (model, data.feeder))
        across = 0, before.nodes.shape[1]
        assert before.primitive[across] / after.primitive[across] == pytest.approx(factor, rel=1e-5)
        if before.kind == "line":
            assert after.km == pytest.approx(factor * before.km)
            assert after.primitive.sum().imag == pytest.approx(factor * before.primitive.sum().imag, rel=1e-4)
    assert model.elements["capacitor.bank"].status and not data.feeder.elements["capacitor.bank"].status
    assert "status:capacitor.bank" not in data.readings.sensors.channels.names


def test_the_truth_is_what_opendss_makes_of_the_real_script(town, reference):
    data = pydsse.generate(town, steps=3, start=48, errors="all", controls="frozen", source_drift=0)
    real = reference(data.path.absolute() / "Real.dss")
    real.set_power(data.feeder.devices, data.truth.power[-1])
    real.solve()
    np.testing.assert_allclose(real.voltages(data.feeder.nodes), data.truth.voltages[-1], rtol=1e-6)
    assert data.errors["kind"].nunique() == 6


def test_hidden_pv_and_slow_meters_show_in_the_readings_as_listed():
    sensors = pd.DataFrame(
        {"channel": [f"p:{name}" for name in pydsse.load_feeder("ieee13").devices], "sigma": 0}
    )
    options = {"steps": 96, "start": 17_280, "sensors": sensors, "controls": "frozen"}
    right = pydsse.generate("ieee13", **options)
    wrong = pydsse.generate("ieee13", errors={"generation": 0.2, "under-recording": 0.2}, **options)
    listed = wrong.errors.astype({"real": float}).pivot(index="element", columns="kind", values="real")
    listed = listed.reindex(wrong.feeder.devices).fillna({"generation": 0, "under-recording": 1})
    pv = (right.truth.power - wrong.truth.power).real
    size = listed["generation"].to_numpy()
    assert (size > 0).sum() == 3 and not pv[:16].any()
    assert ((0.2 * size <= pv.max(axis=0)) & (pv.max(axis=0) <= size)).all()
    recorded = wrong.readings.values / wrong.truth.drawn.real
    np.testing.assert_allclose(recorded, np.tile(listed["under-recording"], (96, 1)))
    assert right.errors is None and (listed["under-recording"] < 1).sum() == 3


def test_interval_meters_give_the_means_of_round_intervals(monkeypatch):
    monkeypatch.setattr(generating, "bytes_a_step", lambda *_: 1 << 23)  # chunks of 16 steps
    channels = {"kwh:load.671": "15min", "v:load.671": "15min", "q:load.611": "1h", "v:650.1": None}
    sensors = pd.DataFrame({"channel": list(channels), "sigma": 0, "mean_over": list(channels.values())})
    data = pydsse.generate("ieee13", steps=60, start=2, step="5min", sensors=sensors, controls="frozen")
    table = pd.read_parquet(data.path / "readings.parquet").set_index("time")
    feeder, truth = data.feeder, data.truth
    drawn = pd.DataFrame(truth.drawn, table.index, feeder.devices)
    volts = pd.DataFrame(np.abs(truth.voltages), table.index, feeder.nodes)

    def means(series, interval, count):
        grouped = series.resample(interval, closed="right", label="right")
        return grouped.mean()[grouped.count() == count]

    for channel, expected in {
        "kwh:load.671": means(drawn["load.671"].map(np.real), "15min", 3) / 4,
        "v:load.671": means(volts["671.1"], "15min", 3),
        "q:load.611": means(drawn["load.611"].map(np.imag), "1h", 12),
        "v:650.1": volts["650.1"],
    }.items():
        assert table[channel].dropna().to_dict() == pytest.approx(expected.to_dict())
    assert (data.readings.sensors.mean_over / np.timedelta64(1, "m")).tolist() == [15, 15, 60, 0]
    np.testing.assert_allclose(data.readings.values[2:5, 0], drawn["load.671"][2:5].mean().real)


def test_smart_meters_errors_mostly_last_and_models_train_on_them():
    data = pydsse.generate(
        "ieee37", steps=240, step="5min", sensors="ami-kvarh", controls="frozen", missing=0.02
    )
    table = pd.read_parquet(data.path / "readings.parquet").set_index("time").filter(like="kwh:")
    drawn = pd.DataFrame(data.truth.drawn.real, table.index, [f"kwh:{name}" for name in data.feeder.devices])
    error = table / (drawn.rolling(3).mean() / 4)[table.columns] - 1
    assert 0.006 < error.mean().std() < 0.014 and 0.0025 < error.std().mean() < 0.004
    rows = pydsse.evaluate([pydsse.train(data, model="bayes")], data, missing=[0])
    error = {row["model"]: row["vmag_mae_pu"] for row in rows}
    assert error["bayes"] < 0.5 * error["no-readings"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--errors theft", "all or some of phase"),
        ("--errors phase=lots", "between 0 and 1"),
        ("--errors transformer", "has no services"),
        ("--errors generation --scenario uniform", "time series"),
        ("--sensors ami --interval 20min", "no whole number of steps"),
        ("--sensors ami --interval 1d", "too few"),
        ("--interval 1h", "for the sensors ami"),
        ("--step 0", "at least a second"),
        ("--steady 2", "between 0 and 1"),
    ],
)
def test_what_cannot_be_made_is_refused(cli, opendss, arguments, message):
    status, _, error = cli("generate", "ieee13", "--steps", 20, "--out", "data", *arguments.split())
    assert status == 2 and message in error and not Path("data").exists()
