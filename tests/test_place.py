"""`place`, against OpenDSS's truth and a dense posterior."""

import json

import numpy as np
import pandas as pd
import pytest
from field import Field
from opendss_reference import Reference, write

import pydsse
from pydsse.calibration import posterior_draws

CUT = 576


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(posterior_draws, "DRAWS", (2048, 2048))


@pytest.fixture(scope="module")
def town(opendss, tmp_path_factory):
    folder = tmp_path_factory.mktemp("field")
    return Field(folder, lambda path: Reference(path, folder), steps=2 * CUT)


def trained(town, scada, out):
    history = [scada[:CUT], town.meters(steps=slice(CUT))]
    return pydsse.train(model="bayes", feeder=town.path, readings=history, out=out, force=True)


@pytest.fixture(scope="module")
def model(town, tmp_path_factory):
    return trained(town, town.scada, tmp_path_factory.mktemp("town") / "model")


def channels_of(rows):
    return [channel for row in rows for channel in row["channels"]]


def live_error(town, channels):
    random = np.random.default_rng(0)
    volts = town.volts[[name.removeprefix("v:") for name in channels]].add_prefix("v:")
    read = volts * random.normal(1, 0.001, len(channels)) * random.normal(1, 0.0003, volts.shape)
    scada = town.scada.join(read)
    return town.errors(pydsse.estimate(trained(town, scada, "model"), scada[CUT:]))[0].mean()


def test_its_meters_beat_random_ones_and_gain_what_it_promised(town, model):
    rows = pydsse.place(model, count=4, kinds="voltage")
    today, placed = live_error(town, []), live_error(town, channels_of(rows))
    assert sum(row["gain_pu"] for row in rows) == pytest.approx(today - placed, rel=0.3)
    random, free = (
        np.random.default_rng(1),
        [f"v:{node}" for node in town.nodes if not node.startswith("sub")],
    )
    assert placed < np.median([live_error(town, random.choice(free, 4, replace=False)) for _ in range(3)])


def test_the_gains_are_those_of_the_dense_posterior():
    """Two loads at the ends of two lines, with the nominal prior, and a source that is metered exactly."""
    path = write(
        "fork.dss",
        """clear
        new circuit.fork basekv=7.2 phases=1 bus1=sub.1 r1=1e-5 x1=1e-5 r0=1e-5 x0=1e-5
        new line.long phases=1 bus1=sub.1 bus2=far.1 r1=3 x1=0 r0=3 x0=0 c1=0 c0=0
        new line.short phases=1 bus1=sub.1 bus2=near.1 r1=1 x1=0 r0=1 x0=0 c1=0 c0=0
        new load.far phases=1 bus1=far.1 kv=7.2 kw=200 pf=1 vminpu=0.5 vmaxpu=1.5
        new load.near phases=1 bus1=near.1 kv=7.2 kw=200 pf=1 vminpu=0.5 vmaxpu=1.5
        set voltagebases=[12.4708]
        calcvoltagebases""",
    )
    drop = np.array([3, 1]) * 200e3 / 7200**2
    covariance = np.outer(drop, drop) * (0.6**2 + 0.4**2 * np.eye(2))
    after = covariance - np.outer(covariance[0], covariance[0]) / (covariance[0, 0] + 0.002**2)
    expected = [np.sqrt(2 / np.pi * np.diag(each)).sum() / 3 for each in (covariance, after)]
    sensors = pd.DataFrame({"channel": ["v:sub.1"], "sigma": ["0.01%"]})
    (row,) = pydsse.place(path, sensors=sensors, count=1, kinds="voltage")
    assert row["channels"] == ["v:far.1"]
    assert [row["error_before_pu"], row["error_pu"]] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("kind", ["voltage", "flow", "phasor"])
def test_its_channels_go_into_a_sensors_file_as_they_are(kind):
    """IEEE 37 has no ground, and no meters at all."""
    rows = pydsse.place("ieee37", count=3, kinds=kind)
    assert [row["kind"] for row in rows] == [kind] * 3 and rows[-1]["error_pu"] < rows[0]["error_before_pu"]
    pd.DataFrame({"channel": channels_of(rows), "sigma": "0.5%"}).to_csv("sensors.csv", index=False)
    dataset = pydsse.generate("ieee37", steps=10, sensors="sensors.csv", controls="frozen")
    assert list(dataset.readings.sensors.channels.names) == channels_of(rows)


def test_readings_say_which_meters_there_are(town, model):
    first = channels_of(pydsse.place(model, count=1, kinds="voltage"))
    scada = town.scada.join(town.volts[[first[0].removeprefix("v:")]].add_prefix("v:"))
    assert first[0] not in channels_of(pydsse.place(model, scada, count=5, kinds="voltage"))


def test_a_feeder_with_its_history_is_placed_as_its_model_is(town, model):
    history = [town.scada[:CUT], town.meters(steps=slice(CUT))]
    assert (
        channels_of(pydsse.place(town.path, history, count=2))[0]
        == channels_of(pydsse.place(model, count=2))[0]
    )


def test_candidates_are_chosen_by_gain_for_their_cost(model, cli):
    write(
        "candidates.csv",
        "Place;Kind;Cost\nM3.1;voltage;900,5\nm3.2;Voltage;10\nLine.m3;;2000\nh7;phasor;50000\n",
    )
    status, out, err = cli("place", model.path, "--count", 9, "--candidates", "candidates.csv", "--json")
    rows = json.loads(out)
    assert status == 0 and "only 4 candidates" in err
    assert [(row["place"], row["cost"]) for row in rows[::3]] == [("m3.2", 10), ("h7", 50000)]
    by_place = {row["place"]: row for row in rows}
    assert by_place["line.m3"]["channels"] == [f"{part}:line.m3.{k}" for k in (1, 2, 3) for part in "pq"]
    assert by_place["h7"]["channels"] == ["v:h7.1", "vang:h7.1"] and by_place["m3.1"]["cost"] == 900.5
    assert "v:m3.2" in cli("place", model.path, "--count", 1, "--candidates", "candidates.csv")[1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"bus": ["m1"]}, "needs the columns place,kind,cost"),
        ({"place": ["m1", "m22"]}, "no bus, node, load or line 'm22'.*nearest is m2"),
        ({"place": ["m1"], "kind": ["current"]}, "one of voltage, flow, phasor, not 'current'"),
        ({"place": ["m1"], "kind": ["flow"]}, "m1 is a bus"),
        ({"place": ["line.m1"], "kind": ["voltage"]}, "cannot go at line.m1"),
        ({"place": ["m1", "m2"], "cost": [5, None]}, "each needs one above zero"),
        ({"place": ["m1"], "cost": [0]}, "each needs one above zero"),
        ({"place": ["m1"], "costs": [3]}, "the column 'costs'"),
        ({"place": ["sub"]}, "not metered already"),
    ],
)
def test_a_bad_candidate_is_named(model, table, message):
    with pytest.raises(pydsse.InputError, match=message):
        pydsse.place(model, count=1, candidates=pd.DataFrame(table))


def test_bad_options_are_refused(cli):
    assert cli("place", "ieee13", "--count", 0)[::2] == (
        2,
        "error: the count of new meters is from 1 to 100, not 0\n",
    )
    assert "not 'volts'" in cli("place", "ieee13", "--count", 1, "--kinds", "volts")[2]


def test_a_line_that_feeds_nothing_gets_no_flow_meter():
    assert not any("671680" in row["place"] for row in pydsse.place("ieee13", count=3, kinds="flow"))
