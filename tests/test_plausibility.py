"""Whole kinds of channel in the wrong unit or sign are refused, and nothing else is."""

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse import InputError, Layout
from pydsse.models.estimate import prepare
from pydsse.tables.plausibility import read_plausible
from pydsse.tables.reader import read_readings


@pytest.fixture
def frame(series13):
    return pd.read_parquet(series13.path / "readings.parquet").set_index("time")


def scaled(frame, pattern, factor):
    return frame * np.where(frame.columns.str.match(pattern), factor, 1)


def refusal(frame, feeder):
    try:
        read_plausible(frame, feeder, None, None)
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("steps", [1, 20, 600])
@pytest.mark.parametrize(
    ("pattern", "factor", "cause"),
    [
        ("[pq]:", 1000, "W, not kW"),
        ("p:load", 1000, "W, not kW"),
        ("q:", 1000, "var, not kvar"),
        ("p:", 0.001, "MW, not kW"),
        ("v:", 0.001, "kilovolts"),
        ("v:source", 0.001, "kilovolts"),
        ("v:6", 1 / 2401.8, "per unit"),
        ("v:6", 120 / 2401.8, "120 V base"),
        ("v:", 3**0.5, "line-to-line"),
        ("vang:", np.pi / 180, "radians"),
        ("[pq]:", -1, "opposite sign"),
        ("p:load", -1, "opposite sign"),
        ("q:load", -1, "opposite sign"),
        ("[pq]:source", -1, "opposite sign"),
    ],
)
def test_a_wrong_unit_or_sign_is_named(series13, frame, steps, pattern, factor, cause):
    busy = frame if steps == 600 else frame.loc[frame["p:load.671"].idxmax() :][:steps]
    assert cause in refusal(scaled(busy, pattern, factor), series13.feeder)


def test_a_flipped_p_is_named_once_it_lasts_through_a_night(series13, frame):
    assert "opposite sign" in refusal(scaled(frame[:96], "p:", -1), series13.feeder)


@pytest.mark.parametrize("steps", [1, 600])
def test_swapped_p_and_q_are_named(series13, frame, steps):
    swapped = frame.rename(columns=lambda name: {"p:": "q:", "q:": "p:"}.get(name[:2], name[:2]) + name[2:])
    assert "swapped" in refusal(swapped[:steps], series13.feeder)


@pytest.mark.parametrize("seed", range(3))
def test_one_swapped_step_is_named_although_power_factors_differ_from_the_models(seed):
    feeder, random = pydsse.load_feeder("ieee123"), np.random.default_rng(seed)
    p = feeder.nominal_power.real * random.uniform(0.6, 1.3, len(feeder.devices))
    q = p * random.uniform(0.1, 0.55, len(p))

    def step(p, q):
        names = [f"{part}:{name}" for part in "pq" for name in feeder.devices]
        return pd.DataFrame([[*p, *q]], pd.to_datetime(["2024-06-01 12:00"]), names)

    assert "swapped" in refusal(step(q, p), feeder)
    assert not refusal(step(0.15 * p, q), feeder)  # PV that nearly meets each load


def test_a_slow_meter_among_fast_ones_is_checked(series13):
    time = pd.date_range("2024-06-01", periods=7200, freq="s")
    frame = pd.DataFrame({"v:675.1": 2380.0, "p:load.671": pd.Series(1.1e6, time[::900])}, time)
    assert "W, not kW" in refusal(frame, series13.feeder)


def test_a_tap_position_is_named(series13, frame):
    assert "tap positions" in refusal(frame.assign(**{series13.feeder.controls[0]: 9.0}), series13.feeder)


@pytest.mark.parametrize("factor", [1000, 0.001, -1, 0, np.nan])
def test_one_broken_meter_is_left_to_the_estimator(series13, frame, factor):
    for place in {name.split(":")[1] for name in frame}:
        assert not refusal(scaled(frame, f".*:{place}$", factor), series13.feeder), place


@pytest.mark.parametrize("factor", [0.1, 5])
def test_nominal_loads_may_be_far_off(series13, frame, factor):
    assert not refusal(scaled(frame, "[pq]:", factor), series13.feeder)


@pytest.mark.parametrize("name", ["ieee13", "ieee37"])
def test_reverse_flow_from_pv_is_accepted_in_any_window(name):
    readings = pydsse.generate(name, steps=192, start=15_000, pv=1.5, controls="frozen").readings
    frame = readings.to_frame()
    assert frame["p:sourcebus.1"].max() > 0
    for length in (1, 12, 48, 192):
        for first in range(0, 192, max(1, length // 4)):
            assert not refusal(frame[first : first + length], readings.sensors.channels.feeder)


def test_the_check_stops_an_estimate_unless_it_is_switched_off(series13, frame):
    exporting = scaled(frame[:96], "p:source", -1)
    with pytest.raises(InputError, match="--no-unit-check"):
        pydsse.estimate(series13.feeder, exporting)
    assert len(prepare(series13.feeder, exporting, layout=Layout(unit_check=False))[1]) == 96


def test_a_real_year_of_loads_is_accepted(public_data):
    feeder = pydsse.load_feeder(public_data / "feeders/iowa240/Master.dss")
    readings = read_readings(public_data / "feeders/iowa240/loads-2017.csv.gz", feeder)
    frame = readings.to_frame()
    assert not any(
        refusal(part, feeder) for part in (frame, *(frame[k : k + 1] for k in range(0, len(frame), 97)))
    )
