"""What each customer gets, and the standards, against OpenDSS and pandas."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from opendss_reference import write
from scripted import Scripted

import pydsse
from pydsse import InputError, estimate_to_files
from pydsse.models.estimate import prepare
from pydsse.outputs.summary import summarise
from pydsse.outputs.summary_tables import findings
from pydsse.outputs.summary_text import facts
from pydsse.outputs.tally import State, Tally
from pydsse.storage import records

POLE = """new circuit.t basekv=12.47 bus1=a
new transformer.light phases=1 windings=3 buses=[a.1 s.1.0 s.0.2] kvs=[7.2 0.12 0.12] kvas=[50 50 50] xhl=2 xht=2 xlt=1.4
new line.drop phases=2 bus1=s.1.2 bus2=h.1.2 r1=0.03 x1=0.01 r0=0.03 x0=0.01 length=1
new load.range bus1=h.1.2 phases=1 kv=0.24 kw=8
new load.lamps bus1=h.2 phases=1 kv=0.12 kw=5
"""
HIGH_LEG = """new transformer.power phases=1 buses=[a.2 s.2.3] kvs=[7.2 0.24] kvas=[25 25] xhl=2
new load.motor bus1=s phases=3 conn=delta kv=0.24 kw=10
"""
FOUR_WIRES = """set defaultbasefrequency=50
new circuit.village basekv=11 bus1=mv
new transformer.pole buses=[mv lv.1.2.3.4] conns=[delta wye] kvs=[11 0.4] kvas=[400 400] xhl=4
new reactor.earth phases=1 bus1=lv.4 r={earth} x=0
new line.street phases=4 bus1=lv.1.2.3.4 bus2=end.1.2.3.4 r1=0.2 x1=0.05 r0=0.2 x0=0.05 c1=0 c0=0 length=1
new load.heater phases=1 bus1=end.1.4 kv=0.23 kw=19 pf=1 vminpu=0.6
new load.lamp phases=1 bus1=end.2.4 kv=0.23 kw=0.1 vmaxpu=1.4
set voltagebases=[11 0.4]
calcv
"""


def scripted(text, steps=1):
    path = write("feeder.dss", text)
    return path, Scripted(pydsse.load_feeder(path), steps)


@pytest.mark.parametrize("base", [0.12, 0.208, 0.24, 0.416, 0.48])
@pytest.mark.parametrize("extra", ["", HIGH_LEG])
def test_each_leg_is_judged_by_its_own_rating(reference, base, extra):
    path, model = scripted(f"{POLE}{extra}set voltagebases=[12.47 {base}]\ncalcv\n")
    summary = estimate_to_files(model, model.readings, tables={"assets": "assets.csv", "voltages": "v.csv"})
    weaker, high = np.abs(reference(path).voltages(["h.2", "s.3" if extra else "s.1"]))
    assert (summary["nodes_outside"], summary["customers"]["outside"]) == (0, 0)
    lowest = pd.read_csv("assets.csv", index_col="name")["lowest_pu"]
    assert lowest[["load.range", "load.lamps"]].tolist() == pytest.approx([weaker / 120] * 2, rel=1e-3)
    per_unit = pd.read_csv("v.csv", index_col="node")["v_pu"]
    assert per_unit["s.3" if extra else "s.1"] == pytest.approx(high / (208 if extra else 120), rel=1e-3)


def test_a_winding_above_the_nominal_voltage_leaves_the_base(opendss):
    _, model = scripted(
        "new circuit.t basekv=11 bus1=a\nnew transformer.t phases=1 buses=[a.1.2 s.1] kvs=[11 0.25]\n"
        "new load.home phases=1 bus1=s.1 kv=0.23 kw=0.1\nset voltagebases=[11 0.4]\ncalcv\n"
    )
    highest = estimate_to_files(model, model.readings)["customers"]["highest"]
    assert highest["v_pu"] == pytest.approx(250 / (400 / 3**0.5), rel=1e-3)


@pytest.mark.parametrize("earth", [0.1, 200])
def test_a_sag_from_phase_to_neutral_is_found(reference, earth):
    path, model = scripted(FOUR_WIRES.format(earth=earth))
    phase, other, neutral = reference(path).voltages(["end.1", "end.2", "end.4"])
    assert abs(phase - neutral) < 195 and abs(phase) > 0.9 * 231
    summary = estimate_to_files(model, model.readings, limits=(0.9, 1.1))
    assert summary["lowest"]["node"] == summary["violations"][0]["node"] == "end.1.4"
    customers = summary["customers"]
    assert (customers["outside"], customers["lowest"]["customer"]) == (1, "load.heater")
    assert customers["lowest"]["v_pu"] * 400 / 3**0.5 == pytest.approx(abs(phase - neutral))
    assert customers["highest"]["v_pu"] * 400 / 3**0.5 == pytest.approx(abs(other - neutral))


def test_an_unbalanced_delta_is_judged_between_its_phases(reference):
    path, model = scripted(
        "new circuit.t basekv=12.47 bus1=a\nnew transformer.t buses=[a d] conns=[delta delta] kvs=[12.47 4.16] xhl=9\n"
        "new load.one phases=1 bus1=d.1.2 kv=4.16 kw=900 vminpu=0.6\nset voltagebases=[12.47 4.16]\ncalcv\n"
    )
    volts = np.abs(np.diff(reference(path).voltages(["d.1", "d.2", "d.3", "d.1"])))
    summary = estimate_to_files(model, model.readings)
    assert summary["lowest"]["v_pu"] == pytest.approx(volts.min() / 4160)
    assert summary["customers"]["lowest"]["v_pu"] == pytest.approx(volts[0] / 4160)


def test_the_bars_from_phase_to_neutral_hold(reference):
    path, random = write("feeder.dss", FOUR_WIRES.format(earth=0.1)), np.random.default_rng(0)
    feeder, real, rows, true = pydsse.load_feeder(path), reference(path), [], []
    for kw in random.uniform(4, 12, (200, 2)):
        real.set_power(feeder.devices, kw + 0j)
        real.solve()
        phase, neutral, source = real.voltages(["end.1", "end.4", "mv.1"])
        rows.append([*(kw * random.normal(1, 0.05, 2)), 0, 0, abs(source)])
        true.append(abs(phase - neutral))
    names = [*(f"{part}:{name}" for part in "pq" for name in feeder.devices), "v:mv.1"]
    readings = pd.DataFrame(rows, pd.date_range("2025", periods=200, freq="h"), names)
    sensors = pd.DataFrame({"channel": names, "sigma": ["5%", "5%", "0.01", "0.01", "0.01%"]})
    estimate = pydsse.estimate(feeder, readings, sensors)
    points = Tally(feeder).customers.points
    error = points.of(estimate)[:, 0] - np.array(true) / points.base_volts[0]
    sigma = points.sigma(estimate)[:, 0]
    assert (np.abs(error) < 2 * sigma).mean() > 0.9
    assert sigma.mean() < 0.03


@pytest.fixture
def town(opendss, monkeypatch):
    """A shop at 400 V and a mill at 11 kV behind 110 kV, at their nominal voltages, in chunks of 64 steps."""
    monkeypatch.setattr("pydsse.estimator.interface.CHUNK_VALUES", 1)

    def make(steps, every="15min"):
        _, model = scripted(
            "new circuit.t basekv=110 bus1=hv\nnew transformer.sub buses=[hv mv] kvs=[110 11]\n"
            "new transformer.pole buses=[mv lv] kvs=[11 0.4]\nnew load.mill bus1=mv kv=11 kw=1\n"
            "new load.shop bus1=lv kv=0.4 kw=1\nset voltagebases=[110 11 0.4]\ncalcv\n",
            steps,
        )
        model.voltages *= model.feeder.base_volts / np.abs(model.voltages)
        model.readings.index = pd.date_range("2024-06-01", periods=steps + 1, freq=every, unit="us")[1:]
        return model

    return make


def scale(model, steps, node, by):
    model.voltages[steps, model.feeder.nodes.index(node)] *= by


def test_customers_come_before_the_transmission_side(town):
    model = town(4)
    scale(model, 1, "hv.1", 1.09)
    scale(model, 2, "lv.2", 1.06)
    summary = estimate_to_files(model, model.readings)
    assert [row["node"] for row in summary["violations"]] == ["lv.2", "hv.1"]
    assert "lv.2 (load.shop)" in facts(summary)[1].detail
    assert findings(summary)[0].rows[0][0] == "load.shop"


def test_the_headline_counts_probable_violations(town):
    model = town(2)
    model.voltages *= 1.0499
    summary = estimate_to_files(model, model.readings)
    assert (summary["nodes_outside"], summary["nodes_at_risk"]) == (0, 9)
    assert summary["nodes_expected_outside"] == round(9 * 0.46)
    headline = next(fact for fact in facts(summary) if fact.label.startswith("Outside"))
    assert headline.alarming and headline.value == "probably 1 customer"


@pytest.mark.parametrize(
    ("volts", "shop", "mill"),
    [
        (117.1, "A", "A"),
        (116.9, "A", "B"),
        (113.9, "B", "outside"),
        (109.9, "outside", "outside"),
        (125.9, "A", "A"),
        (126.1, "B", "B"),
        (127.1, "outside", "outside"),
    ],
)
def test_ansi_ranges(town, volts, shop, mill):
    model = town(70)
    model.voltages[62:66] *= volts / 120
    summary = estimate_to_files(model, model.readings, tables={"assets": "a.parquet"}, standard="ansi")
    table = pd.read_parquet("a.parquet").set_index("name").loc[["load.shop", "load.mill"]]
    assert table["ansi_range"].tolist() == [shop, mill]
    assert table["hours_outside_a"].tolist() == [shop != "A", mill != "A"]
    assert summary["standard"]["outside_b"] == [shop, mill].count("outside")
    assert (
        len(summary["standard"]["ranking"]) == summary["standard"]["outside_a"] == 2 - [shop, mill].count("A")
    )
    assert any(fact.label == "ANSI C84.1" for fact in facts(summary)) and findings(summary) is not None


def test_en50160_is_the_worst_week_of_ten_minute_means(town):
    model, random = town(9 * 288, "5min"), np.random.default_rng(0)
    level = 0.95 + 0.02 * random.standard_normal(9 * 288)
    level[7 * 288 : 7 * 288 + 130] = 0.88
    model.voltages *= level[:, None]
    summary = estimate_to_files(model, model.readings, tables={"assets": "a.csv"}, standard="en50160")
    means = pd.Series(level**2, model.readings.index).resample("10min", closed="right").mean() ** 0.5
    within = min((means.iloc[144 * day : 144 * (day + 7)] >= 0.9).mean() for day in range(3))
    shop = pd.read_csv("a.csv", index_col="name").loc["load.shop"]
    assert (shop["weekly_share_within"], shop["lowest_mean_pu"]) == pytest.approx((within, means.min()))
    assert within < 0.95 and shop["en50160"] == "fails"
    assert (summary["limits"], summary["standard"]["failing"], summary["standard"]["days"]) == (
        [0.9, 1.1],
        2,
        9,
    )
    assert "EN 50160" in findings(summary)[1].title


@pytest.mark.parametrize(
    ("steps", "level", "failing"),
    [
        (1, 0.83, []),  # half an interval
        (4, 0.0, []),  # an outage
        (16, 0.88, ["load.mill"]),  # 4% of the time
        (2, 1.11, ["load.shop"]),
        (2, 0.84, ["load.mill", "load.shop"]),
    ],
)
def test_en50160_at_low_and_medium_voltage(town, steps, level, failing):
    model = town(400, "5min")
    model.voltages[62 : 62 + steps] *= level
    standard = estimate_to_files(model, model.readings, standard="en50160")["standard"]
    assert sorted(row["name"] for row in standard["ranking"]) == failing


def test_an_unknown_standard_is_refused(town):
    with pytest.raises(InputError, match="ansi or en50160"):
        estimate_to_files(town(1), "absent.csv", standard="iec")


def test_hours_leave_out_a_gap(town):
    model = town(100)
    model.voltages *= 0.9
    _, readings = prepare(model, model.readings)
    tally, (estimate,) = Tally(model.feeder), model.chunks(readings, 100)
    for steps in (slice(20), slice(21, 60), slice(80, None)):
        tally.add(estimate[steps], readings[steps])
    assert summarise(tally, "")["customers"]["ranking"][0]["hours_outside"] == 79 / 4


def test_a_tally_goes_on_from_its_stored_state_whatever_the_chunks(town, tmp_path):
    model = town(300, "5min")
    model.voltages *= np.random.default_rng(0).normal(1, 0.05, (300, 1))
    _, readings = prepare(model, model.readings.tz_localize("Europe/Berlin"))
    whole, (estimate,) = Tally(model.feeder, None, "en50160"), model.chunks(readings, 300)
    state = copy.deepcopy(whole.state)
    whole.add(estimate, readings)
    sizes = set()
    for first in range(0, 300, 75):
        tally = Tally(model.feeder, None, "en50160", state)
        tally.add(estimate[first : first + 75], readings[first : first + 75])
        records.write_record(tally.state, path := tmp_path / "state")
        state = records.read_record(State, path)
        sizes.add(path.stat().st_size // 200)

    def rounded(tally):
        return json.loads(json.dumps(summarise(tally, "")), parse_float=lambda text: round(float(text), 6))

    assert rounded(Tally(model.feeder, None, "en50160", state)) == rounded(whole)
    assert max(sizes) - min(sizes) <= 1
