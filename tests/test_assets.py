"""Loading, losses, the energy balance and the assets' table, against OpenDSS."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from field import Field
from opendss_reference import small
from scripted import Scripted

import pydsse
from pydsse import InputError, PydsseWarning, estimate_to_files
from pydsse.estimator import equations
from pydsse.models.estimate import prepare

PLANT = """new transformer.pole phases=1 windings=3 buses=[b.2 h.1.0 h.0.2] kvs=[7.2 0.12 0.12] kvas=[25 25 25]
~ xhl=2 xht=2 xlt=1.4 %rs=[0.6 1.2 1.2] %noloadloss=0.2
new load.house phases=1 bus1=h.1.2 kv=0.24 kw=30
new transformer.yard buses=[b y] conns=[delta wye] kvs=[12.47 0.48] kvas=[300 300] xhl=4
new load.welder phases=1 bus1=y.3 kv=0.277 kw=120
edit line.two normamps=15
"""


def test_loading_and_losses_are_those_of_opendss(reference):
    path = small(PLANT)
    model, real = Scripted(pydsse.load_feeder(path), 8), reference(path)
    summary = estimate_to_files(model, model.readings, tables={"assets": "assets.csv"})
    table = pd.read_csv("assets.csv", index_col="name")
    expected = {
        "transformer.pole": abs(real.powers("transformer.pole")[0]) / 25,
        "transformer.yard": abs(real.powers("transformer.yard")[6])
        / 100,  # one phase, though the whole is at 45%
        "line.two": np.abs(real.currents("line.two")[:3]).max() / 15,
        "line.one": np.abs(real.currents("line.one")[:3]).max() / 400,
    }
    for name, loading in expected.items():
        assert table.loc[name, "peak_loading"] == pytest.approx(loading, rel=1e-6)
        assert table.loc[name, "hours_outside"] == 2 * (loading > 1)
        assert table.loc[name, "loss_kwh"] == pytest.approx(
            2 * real.element(name).Losses()[0] / 1000, rel=1e-6
        )
    ranked = sorted(("transformer.pole", "transformer.yard"), key=expected.get, reverse=True)
    assert [row["name"] for row in summary["transformers"]["ranking"]] == ranked
    assert (summary["transformers"]["outside"], summary["lines"]["outside"]) == (2, 1)
    assert summary["energy"]["loss_kwh"] == pytest.approx(2 * real.dss.Circuit.Losses()[0] / 1000, rel=1e-6)
    assert summary["energy"]["peak"]["kw"] == pytest.approx(-real.dss.Circuit.TotalPower()[0], rel=1e-6)
    assert summary["energy"]["unaccounted_kwh"] is None
    assert (table.loc["load.house", "transformer"], table.loc["transformer.pole", "customers"]) == (
        "transformer.pole",
        1,
    )
    in_memory = pydsse.to_frame(pydsse.estimate(model, model.readings), "assets").set_index("name")
    np.testing.assert_allclose(in_memory["peak_loading"], table["peak_loading"])


@pytest.mark.parametrize(
    "head",
    [
        ["p:line.one"],
        ["p:line.one.1", "p:line.one.2", "p:line.one.3", "p:line.two"],
        ["p:line.one", "p:line.one.1"],
        ["p:src.1", "p:src.2", "p:src.3", "p:line.one"],
    ],
)
def test_the_head_is_counted_once(opendss, head):
    feeder = pydsse.load_feeder(small(PLANT))
    model = Scripted(feeder, 4, [*head, "p:load.base", "p:a.1", "p:y.3"])
    model.readings[head] *= 1.1
    model.readings.iloc[0, -3] = np.nan
    energy, drawn = estimate_to_files(model, model.readings)["energy"], feeder.drawn_power.real
    assert energy["supplied_kwh"] == pytest.approx(1.1 * (drawn.sum() + energy["loss_kwh"]))
    assert energy["metered_kwh"] == pytest.approx(0.75 * drawn[0] + drawn[2])
    assert energy["unmetered_kwh"] == pytest.approx(0.25 * drawn[0] + drawn[1])


@pytest.fixture(scope="module")
def field(opendss, tmp_path_factory):
    from opendss_reference import Reference

    folder = tmp_path_factory.mktemp("field")
    return Field(folder, lambda path: Reference(path, folder), steps=288)


def test_energy_that_no_meter_accounts_for(field):
    meters = field.meters()
    meters.loc[meters["meter"] == "h3", "kwh"] *= 0.4
    energy = estimate_to_files(field.path, [field.scada, meters])["energy"]
    assert energy["supplied_kwh"] == pytest.approx(field.scada.filter(like="p:").to_numpy().sum() / 12)
    assert energy["metered_kwh"] == pytest.approx(meters["kwh"].sum())
    mill, stolen = field.power.real[:, [0, 4]].sum(axis=0) / 12 * [1, 0.6]
    assert (
        abs(energy["unaccounted_kwh"] - mill - stolen)
        < 2 * energy["unaccounted_sigma"]
        < 0.02 * energy["supplied_kwh"]
    )


def test_the_bars_of_flows_hold_and_are_narrow_at_a_meter(field):
    estimate = pydsse.estimate(field.path, [field.scada, field.meters(houses=slice(9))])
    lines = pydsse.to_frame(estimate, "lines").pivot(index="time", columns="terminal")
    head, houses = [f"line.head.{k}" for k in (1, 2, 3)], [f"line.h{k}.1" for k in range(18)]
    true_head = 1000 * np.abs(field.flows) / field.volts[["sub.1", "sub.2", "sub.3"]].to_numpy()
    true_houses = 1000 * np.abs(field.power[:, 1:]) / field.volts[[f"h{k}.1" for k in range(18)]].to_numpy()
    for names, true in (
        (head, true_head),
        (houses[:9], true_houses[:, :9]),
        (houses[9:], true_houses[:, 9:]),
    ):
        off = np.abs(lines["i"][names].to_numpy() - true) / lines["i_sigma"][names].to_numpy()
        assert (off < 1.96).mean() > 0.88
        assert names is head or (off < 0.674).mean() < 0.85  # the head's errors are three gains
    independent = np.sqrt((estimate.p_sigma**2).sum(axis=1)).mean() / 3 / 7.2
    assert lines["i_sigma"][head].to_numpy().mean() < independent / 2


@pytest.mark.parametrize("name", ["ieee13", "ieee37"])
def test_a_currents_sigma_is_that_of_an_unknown_of_its_own(monkeypatch, name):
    """Through regulators whose taps are in doubt, too."""
    readings = Scripted(pydsse.load_feeder(name), 2).readings.iloc[:, :5]
    found = []
    for stiff in (equations.STIFF_AMPS, 0):
        monkeypatch.setattr(equations, "STIFF_AMPS", stiff)
        with pytest.warns(PydsseWarning, match="no voltage is metered"):
            model, table = prepare(name, readings)
        found.append(next(model.chunks(table, 2)).i_sigma)
    np.testing.assert_allclose(*found, rtol=1e-2, atol=1e-2)


def located(**places):
    commands = "\n".join(f"setbusxy bus={bus} x={x} y={y}" for bus, (x, y) in places.items())
    return Scripted(pydsse.load_feeder(small(PLANT, commands)), 2)


def geometries(model, **options):
    estimate_to_files(model, model.readings, geojson="map.geojson", **options)
    collection = json.loads(Path("map.geojson").read_text())
    return collection, {each["properties"]["name"]: each["geometry"] for each in collection["features"]}


@pytest.mark.parametrize("order", [1, -1])
def test_longitude_comes_first_and_a_service_lies_at_its_pole(opendss, order):
    places = {"src": (-122.4, 37.7), "a": (-122.41, 37.7), "b": (-122.41, 37.71), "y": (0, 0)}
    collection, found = geometries(located(**{bus: place[::order] for bus, place in places.items()}))
    assert "crs" not in collection and len(found) == 3 + 2 + 2
    assert found["line.two"] == {"type": "LineString", "coordinates": [[-122.41, 37.7], [-122.41, 37.71]]}
    assert found["load.house"] == found["load.welder"] == {"type": "Point", "coordinates": [-122.41, 37.71]}


@pytest.mark.parametrize("places", [{"a": (2e6, 7e5), "b": (2.001e6, 7e5)}, {"a": (10, 20), "b": (30, 25)}])
def test_other_coordinates_need_their_system(opendss, places):
    with pytest.warns(PydsseWarning, match="--crs"):
        geometries(located(**places))
    collection, found = geometries(located(**places), crs="epsg:2264", force=True)
    assert collection["crs"]["properties"]["name"] == "urn:ogc:def:crs:EPSG::2264"
    assert found["load.base"]["coordinates"] == list(places["a"])
    with pytest.raises(InputError, match="such as EPSG:2264"):
        geometries(located(**places), crs="state plane", force=True)


def test_without_coordinates_the_features_have_no_geometry(opendss):
    with pytest.warns(PydsseWarning, match="no bus coordinates"):
        assert not any(geometries(located())[1].values())


def test_the_command_names_the_users_meters_as_text(cli):
    Path("meters.csv").write_text("meter,load\n=m1,671\nm2,611\n")
    Path("r.csv").write_text("time,=m1 kW,m2 kW,v:675.1,p:line.650632\n2025-01-01 00:00,1100,160,2380,3500\n")
    options = ["--assets", "a.csv.gz", "--geojson", "a.geojson", "--standard", "ANSI"]
    status, out, _ = cli("estimate", "ieee13", "r.csv", "--sensors", "meters.csv", *options)
    assert status == 0 and "ANSI C84.1" in out and "Overloaded lines" in out
    meters = pd.read_csv("a.csv.gz", index_col="name")["meters"].dropna().to_dict()
    assert meters == {
        "load.671": "'=m1",
        "load.611": "m2",
        "load.675a": "v:675.1",
        "line.650632": "p:line.650632",
    }
    assert '"meters": "=m1"' in Path("a.geojson").read_text()
