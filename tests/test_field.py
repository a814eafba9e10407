"""Interval means, steady gains and a wrong script, against OpenDSS's truth."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from field import HOUSES, Field
from opendss_reference import Reference

import pydsse

WRONG = "edit transformer.h1 wdg=1 bus=m1.3\nedit line.h4 length=0.09\nedit line.h9 length=0.01\nedit line.m2 length=1.7"


def simulated(factory, **options):
    folder = factory.mktemp("field")
    return Field(folder, lambda path: Reference(path, folder), **options)


@pytest.fixture(scope="module")
def town(opendss, tmp_path_factory):
    return simulated(tmp_path_factory)


@pytest.fixture(scope="module")
def whole(town):
    return pydsse.estimate(town.path, [town.scada, town.meters()])


@pytest.fixture(scope="module")
def model(town, tmp_path_factory):
    history = [town.scada[:576], town.meters(steps=slice(576))]
    return pydsse.train(
        model="bayes", feeder=town.path, readings=history, out=tmp_path_factory.mktemp("town") / "model"
    )


def assert_calibrated(sigmas):
    assert 0.88 < (sigmas < 1.96).mean() < 0.995 and 0.38 < (sigmas < 0.674).mean() < 0.75


def test_voltages_are_calibrated_from_both_sides(opendss, tmp_path_factory):
    """Over several towns, since the steady gains of one are a few draws that all its steps share."""
    towns = [simulated(tmp_path_factory, steps=288, seed=seed) for seed in range(6)]
    assert_calibrated(
        np.array([each.errors(pydsse.estimate(each.path, [each.scada, each.meters()]))[1] for each in towns])
    )


def test_smart_meters_lower_the_error_and_give_calibrated_loads(town, whole):
    alone, _ = town.errors(pydsse.estimate(town.path, town.scada))
    assert town.errors(whole)[0].mean() < 0.7 * alone.mean()
    houses = [whole.devices.index(name) for name in town.loads[1:]]
    assert_calibrated(np.abs(whole.power.real[:, houses] - town.power.real[:, 1:]) / whole.p_sigma[:, houses])
    assert whole.suspects.empty and (whole.status == "ok").all()


def test_a_result_agrees_with_itself_and_with_the_energy_meters(town, whole):
    np.testing.assert_allclose(
        pydsse.power_flow(whole.feeder, whole.power, source=source_of(whole))[:, 3:],
        whole.voltages[:, 3:],
        rtol=1.5e-3,
    )
    lines = pydsse.to_frame(whole, "lines").set_index("terminal")
    house = whole.power[:, whole.devices.index("load.h3")].real
    np.testing.assert_allclose(lines.loc["line.h3.1", "p"], house, rtol=0.02)
    np.testing.assert_allclose(lines.loc["line.head.2", "p"], town.flows[:, 1].real, rtol=0.04)
    np.testing.assert_allclose(
        house.reshape(-1, 3).mean(axis=1) / 4, town.meters().query("meter == 'h3'")["kwh"], rtol=0.02
    )


def source_of(result):
    nominal = pydsse.power_flow(result.feeder, result.power)
    return np.abs(result.voltages[:, :3]).mean(axis=1) / np.abs(nominal[:, :3]).mean(axis=1)


@pytest.mark.parametrize(
    "kind", ["nested", "an interval that changes", "intervals that do not nest", "no scada"]
)
def test_meters_on_several_clocks(town, whole, kind):
    tables = {
        "nested": [
            town.scada,
            town.meters(5, slice(3)),
            town.meters(15, slice(3, 12)),
            town.meters(60, slice(12, None)),
        ],
        "an interval that changes": [
            town.scada,
            pd.concat([town.meters(60, steps=slice(432)), town.meters(15, steps=slice(432, None))]),
        ],
        "intervals that do not nest": [
            town.scada,
            town.meters(15, slice(12)),
            town.meters(20, slice(12, None)),
        ],
        "no scada": [town.meters(5, slice(3)), town.meters(15, slice(3, None))],
    }
    result = pydsse.estimate(town.path, tables[kind])
    error, sigmas = town.errors(result)
    assert result.time.equals(whole.time) and error.mean() < 2 * town.errors(whole)[0].mean()
    assert sigmas.mean() < 1.2 * town.errors(whole)[1].mean() and result.suspects.empty


def test_a_wrong_script_widens_the_bars_and_blames_no_meter(whole, tmp_path_factory):
    wrong = simulated(tmp_path_factory, errors=WRONG, seed=1)
    result = pydsse.estimate(wrong.path, [wrong.scada, wrong.meters()])
    _, sigmas = wrong.errors(result)
    assert (sigmas < 1.96).mean() > 0.9 and len(result.suspects) < 5
    assert result.v_sigma.mean() > 1.5 * whole.v_sigma.mean()
    assert np.abs(result.power[:, [result.devices.index(name) for name in wrong.loads[1:]]]).max() < 150


def test_a_trained_model_runs_on_scada_alone(town, model):
    trained, bare = (pydsse.estimate(subject, town.scada[576:]) for subject in (model, town.path))
    error, sigmas = town.errors(trained)
    assert (
        error.mean() < 1.05 * town.errors(bare)[0].mean()
        and trained.v_sigma.mean() < 0.5 * bare.v_sigma.mean()
    )
    assert_calibrated(sigmas)


def test_a_gross_reading_is_named_on_its_own_clock(town, whole):
    scada, meters = town.scada.copy(), town.meters()
    scada.iloc[100, scada.columns.get_loc("v:sub.2")] *= 1.1
    meters.loc[905, "v"] *= 1.1
    result = pydsse.estimate(town.path, [scada, meters])
    named = result.suspects.set_index(["time", "channel"])
    assert set(named.index) == {
        (town.time[100], "v:sub.2"),
        (meters["time"][905], f"v:load.{meters['meter'][905]}"),
    }
    np.testing.assert_allclose(named["expected"], named["reading"] / 1.1, rtol=3e-3)
    assert (np.abs(result.voltages - whole.voltages) / whole.feeder.base_volts).max() < 2e-3


def test_a_gap_is_bridged_from_both_sides_and_says_so(town, model):
    scada = town.scada[576:]
    gap = scada.index[100:103]
    smoothed, causal = (pydsse.estimate(model, scada.drop(gap), causal=causal) for causal in (False, True))
    assert set(smoothed.time[smoothed.status == "no-readings"]) == set(gap)
    assert (
        smoothed.v_sigma[99, 0]
        < smoothed.v_sigma[102, 0]
        < causal.v_sigma[102, 0]
        < 0.7 * town.volts["sub.1"].std()
    )


@pytest.fixture(params=["model", "feeder"])
def subject(request, town):
    return request.getfixturevalue("model") if request.param == "model" else town.path


def live(town, first=576, stop=666):
    return town.scada[first:stop], town.meters(steps=slice(first, stop))


SENSORS = pd.DataFrame(
    {"channel": [f"{part}:load.{house}" for part in ("kwh", "v") for house in HOUSES], "mean_over": "15min"}
)


def assert_same(found, expected):
    rows = expected.time.get_indexer(found.time)
    np.testing.assert_allclose(found.voltages, expected.voltages[rows], rtol=1e-7)
    np.testing.assert_allclose(found.v_sigma, expected.v_sigma[rows], rtol=1e-5)


def test_a_causal_estimate_uses_no_later_reading(town, subject):
    scada, meters = live(town)
    cut = scada.index[40]
    result = pydsse.estimate(subject, [scada, meters], causal=True)
    assert_same(pydsse.estimate(subject, [scada[:cut], meters[meters["time"] <= cut]], causal=True), result)
    assert np.median(town.errors(result)[1]) < 1.2


def test_a_tracker_gives_the_same_however_readings_arrive(town, subject):
    scada, meters = live(town)
    expected = pydsse.estimate(subject, [scada, meters], SENSORS, causal=True)
    by_step, late = pydsse.Tracker(subject, SENSORS), pydsse.Tracker(subject, SENSORS)
    for time in scada.index:
        ended = meters[meters["time"] == time]
        assert_same(by_step.update([scada.loc[[time]], *([ended] if len(ended) else [])]), expected)
    late.update(scada[:70])
    late.update(scada[70:])
    late.update(meters[meters["time"] > scada.index[50]])
    revised = late.update(meters[meters["time"] <= scada.index[50]])
    assert revised.time.equals(expected.time[2:])
    assert_same(revised, expected)


def test_a_tracker_goes_on_from_where_it_was_saved(town, subject):
    scada, meters = live(town)
    tracker = pydsse.Tracker(subject, SENSORS)
    tracker.save("fresh")
    assert_same(pydsse.Tracker("fresh", SENSORS).update(scada[:70]), tracker.update(scada[:70]))
    tracker.save("fresh")
    copies = [pydsse.Tracker("fresh", SENSORS), pickle.loads(pickle.dumps(tracker)), copy.deepcopy(tracker)]
    for readings in (scada[70:], meters):
        expected = tracker.update(readings)
        for each in copies:
            assert_same(each.update(readings), expected)


@pytest.mark.parametrize("with_scada", [True, False])
def test_a_tracker_differences_registers_across_calls(town, model, with_scada):
    scada, meters = live(town, stop=600)
    meters["kwh"] = 52_000 + meters.groupby("meter")["kwh"].cumsum()
    scada = scada[2:] if with_scada else scada[:0]
    tracker = pydsse.Tracker(model, layout=pydsse.Layout(energy="total"))
    calls = [[meters[meters["time"] == time]] for time in meters["time"].unique()]
    if with_scada:
        tracker.update(scada)
    for tables in calls[:-1]:
        tracker.update(tables)
    tracker.save("tracker")
    found = pydsse.Tracker("tracker", layout=pydsse.Layout(energy="total")).update(calls[-1])
    every = [scada, meters] if with_scada else meters
    assert_same(found, pydsse.estimate(model, every, layout=pydsse.Layout(energy="total"), causal=True))


@pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
def test_a_tracker_takes_energies_that_are_stamped_a_moment_late(town, model):
    meters, layout = live(town, stop=588)[1], pydsse.Layout(every="15min")
    meters["time"] += pd.Timedelta("2s")
    tracker, expected = (
        pydsse.Tracker(model, layout=layout),
        pydsse.estimate(model, meters, layout=layout, causal=True),
    )
    for _, rows in meters.groupby("time"):
        assert_same(tracker.update(rows), expected)


@pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
def test_a_tracker_of_a_bare_feeder_can_start_with_a_blank_step(town):
    scada = town.scada[:3].copy()
    scada.iloc[0] = np.nan
    tracker = pydsse.Tracker(town.path)
    assert list(tracker.update(scada[:1]).status) == ["no-readings"]
    assert list(tracker.update(scada[1:]).status) == ["ok", "ok"]


def test_a_tracker_keeps_learning(town):
    result = pydsse.Tracker(town.path).update([town.scada, town.meters()])
    error, sigmas = town.errors(result)
    assert error[-288:].mean() < 0.9 * error[:24].mean() and (sigmas[-288:] < 1.96).mean() > 0.85
    assert result.v_sigma[-288:].mean() < 0.5 * result.v_sigma[:12].mean()


def test_refused_readings_leave_a_tracker_as_it_was(town, model):
    tracker, scada = pydsse.Tracker(model), town.scada[576:600]
    tracker.update(scada[:10])
    with pytest.raises(pydsse.InputError, match="time zone"):
        tracker.update(scada[10:].tz_localize("UTC"))
    assert_same(tracker.update(scada[10:]), pydsse.estimate(model, scada, causal=True))


def test_a_tracker_follows_new_sigmas_and_waits_for_named_columns(town, model):
    scada, meters = town.scada[576:582], town.meters(steps=slice(576, 582)).rename(columns={"kwh": "ch1"})
    tracker = pydsse.Tracker(model, layout=pydsse.Layout(quantities={"ch1": "kwh"}))
    with pytest.warns(pydsse.PydsseWarning, match="so far, no readings file, column or meter is named ch1"):
        tracker.update(scada[:3])
    usual = copy.deepcopy(tracker).update([scada[3:], meters])
    coarse = pd.DataFrame({"channel": ["v:sub.1", "v:sub.2", "v:sub.3"], "sigma": "3%"})
    assert tracker.update([scada[3:], meters], coarse).v_sigma[-2, 0] > 1.5 * usual.v_sigma[-2, 0]


def test_the_command_takes_causal(town, cli):
    town.scada[:30].to_csv("scada.csv")
    assert cli("estimate", town.path, "scada.csv", "--causal", "--out", "v.parquet")[0] == 0
    expected = pydsse.estimate(town.path, town.scada[:30], causal=True)
    np.testing.assert_allclose(pd.read_parquet("v.parquet")["v"], np.abs(expected.voltages).ravel())
