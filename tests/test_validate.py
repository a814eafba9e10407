"""`validate` and the warning of a wrong model, against OpenDSS's truth."""

import json

import numpy as np
import pandas as pd
import pytest
from field import HOUSES, Field, script
from opendss_reference import Reference, write

import pydsse
from pydsse.calibration.allocation import Allocation
from pydsse.tables.reader import read_readings

WRONG = "edit transformer.h1 wdg=1 bus=m1.3\nedit line.h4 length=0.09\nedit line.h9 length=0.01"
STEPS, START = 480, 384


@pytest.fixture(scope="module")
def town(opendss, tmp_path_factory):
    """Its script is wrong, and `right` is the real feeder's."""
    folder = tmp_path_factory.mktemp("field")
    field = Field(folder, lambda path: Reference(path, folder), steps=STEPS, errors=WRONG)
    field.right = folder / "real.dss"
    return field


@pytest.fixture(scope="module")
def right(town):
    return pydsse.validate(town.right, [town.scada, town.meters()], groups=2)


def score(validation, test="meters", method="estimate"):
    return validation.scores.set_index(["test", "method"]).loc[test, method]


def trained(town, folder, steps):
    readings = [town.scada[:steps], town.meters(steps=slice(steps))]
    return pydsse.train(model="bayes", feeder=town.right, readings=readings, out=folder)


def test_scores_are_those_of_the_users_own_table(town, right):
    found = right.predictions["meters"]
    ours = pd.DataFrame(
        found.estimate, right.time, [name.removeprefix("v:load.") for name in found.channels.names]
    )
    read = town.meters(steps=slice(START, None)).pivot(index="time", columns="meter", values="v")
    error = (ours.loc[read.index] - read) / (416 / 3**0.5)
    assert score(right)["readings"] == read.size and score(right)["meters"] == len(HOUSES)
    assert score(right)["mae_pu"] == pytest.approx(error.abs().to_numpy().mean())
    by_meter = right.meters.query("test == 'meters'").set_index("channel")
    assert by_meter.loc["v:load.h3", "bias_pu"] == pytest.approx(error["h3"].mean())
    assert by_meter.loc["v:load.h3", "varying_pu"] == pytest.approx(error["h3"].std(ddof=0))


@pytest.mark.parametrize("test", ["meters", "live"])
def test_it_agrees_with_the_true_errors(town, right, test):
    found = right.predictions[test]
    truth = (
        town.volts[[right.feeder.nodes[k] for k in found.channels.node]].rolling(3).mean()[START:].to_numpy()
    )
    error, meters = ((volts - truth) / found.base_volts for volts in (found.estimate, found.reading))
    assert score(right, test)["rmse_pu"] == pytest.approx(np.sqrt(np.nanmean(error**2 + meters**2)), rel=0.25)
    assert score(right, test)["meters_own_pu"] == pytest.approx(np.sqrt(np.nanmean(meters**2)), rel=0.6)
    sigmas = np.abs(error) * found.base_volts / np.sqrt(found.sigma**2 - found.meter_sigma**2)
    assert score(right, test)["inside_95"] == pytest.approx((sigmas[found.scored] < 1.96).mean(), abs=0.05)


def test_a_wrong_script_scores_worse_and_its_faults_come_first(town, right):
    wrong = pydsse.validate(town.path, [town.scada, town.meters()], groups=2)
    assert score(wrong)["mae_pu"] > 1.3 * score(right)["mae_pu"]
    worst = wrong.meters.query("test == 'meters'").nlargest(3, "varying_pu")["channel"]
    assert {"v:load.h1", "v:load.h4"} <= set(worst)


@pytest.mark.parametrize("is_model", [False, True])
def test_no_hidden_reading_reaches_its_own_prediction(town, is_model):
    """Not through the fit, nor through a model that was trained on it."""
    found = []
    for name, shift in (("plain", 0), ("shifted", 1.5)):
        meters = town.meters()
        meters.loc[meters["meter"] == "h0", "v"] += shift
        subject = town.right
        if is_model:
            subject = pydsse.train(model="wls", feeder=subject, readings=[town.scada, meters], out=name)
        found.append(pydsse.validate(subject, [town.scada, meters], groups=2).predictions["meters"])
    own = found[0].group == found[0].group[found[0].channels.names.index("v:load.h0")]
    for name in ("estimate", "sigma", "power_flow"):
        np.testing.assert_array_equal(*(getattr(each, name)[:, own] for each in found))
    assert not np.allclose(*(each.estimate[:, ~own] for each in found), equal_nan=True, rtol=1e-9)


def test_no_later_smart_meter_reaches_the_live_test(town, right):
    meters = town.meters()
    meters.loc[meters["time"] >= town.time[START], ["kwh", "v"]] *= [1.3, 1.01]
    changed = pydsse.validate(town.right, [town.scada, meters], groups=2)
    for name in ("estimate", "sigma", "power_flow"):
        np.testing.assert_array_equal(*(getattr(each.predictions["live"], name) for each in (right, changed)))


def test_a_model_is_tested_as_it_is_on_what_it_never_saw(town):
    readings = [town.scada, town.meters()]
    earlier = trained(town, "earlier", START)
    found = pydsse.validate(earlier, readings, groups=1)
    assert found.refitted == ("meters",)
    live = pydsse.estimate(earlier, town.scada[START:])
    volts = np.abs(live.voltages[:, found.predictions["live"].channels.node])
    np.testing.assert_allclose(
        found.predictions["live"].estimate[2::3], volts.reshape(-1, 3, 18).mean(axis=1)
    )
    assert pydsse.validate(trained(town, "all", STEPS), readings, groups=1).refitted == ("meters", "live")


def test_a_network_has_no_coverage_and_is_not_scored_on_its_training(series13):
    model = pydsse.train(series13, "mlp", epochs=1, out="network")
    table = pd.read_parquet(series13.path / "readings.parquet")
    found = pydsse.validate(model, table, groups=2)
    assert found.refitted == () and np.isnan(score(found)["inside_95"]) and score(found)["mae_pu"] < 0.01
    assert found.as_dict()["scores"][0]["inside_95"] is None
    with pytest.raises(pydsse.InputError, match="was trained on the readings from"):
        pydsse.validate(model, table[:300])


def test_dead_and_absurd_readings_are_counted_and_not_scored(town, right):
    meters = town.meters()
    meters.loc[meters.index[-5:], "v"] = [0, 0, 0, 24000, 2.4]
    found = score(pydsse.validate(town.right, [town.scada, meters], groups=2))
    assert found["left_out"] == 5 and found["mae_pu"] == pytest.approx(score(right)["mae_pu"], rel=0.05)


def test_smart_meters_alone_have_no_live_test(town):
    found = pydsse.validate(town.right, town.meters(), groups=2)
    assert list(found.predictions) == ["meters"] and score(found)["meters"] == len(HOUSES) - 1


def test_the_scored_steps_end_with_the_smart_meters(town):
    found = pydsse.validate(town.right, [town.scada, town.meters(steps=slice(300))], groups=1)
    assert found.time.equals(town.time[240:300].as_unit(found.time.unit))


def test_what_is_lacking_is_named(town):
    with pytest.raises(pydsse.InputError, match=r"two buses or more.*only at sub"):
        pydsse.validate(town.right, [town.scada, town.meters().drop(columns="v")])
    with pytest.raises(pydsse.InputError, match=r"two buses or more.*none"):
        pydsse.validate(town.right, town.meters().drop(columns="v"))
    with pytest.raises(pydsse.InputError, match=r"at least 30 steps.*these have 24"):
        pydsse.validate(town.right, [town.scada[:24], town.meters(steps=slice(24))])
    with pytest.raises(pydsse.InputError, match="at least 1, not 0"):
        pydsse.validate(town.right, town.scada, groups=0)


def test_the_command_prints_what_the_function_returns(town, right, cli):
    town.scada.to_parquet("scada.parquet")
    town.meters().to_parquet("meters.parquet")
    arguments = ("validate", town.right, "scada.parquet", "meters.parquet", "--groups", 2)
    status, out, _ = cli(*arguments, "--json")
    assert status == 0 and json.loads(out) == right.as_dict()
    status, out, _ = cli(*arguments)
    assert status == 0 and f"{score(right)['mae_pu']:.3%} off on average" in out and "v:load.h" in out


def test_the_power_flow_is_opendss_with_allocated_loads_and_working_regulators(reference):
    """Each phase's unmetered houses are at one share of their nominal power, which is what allocation assumes."""
    regulated = script(
        "edit line.m2 bus1=raised\n"
        "new transformer.reg phases=3 buses=[m1 raised] kvs=[12.47 12.47] kvas=[9000 9000] xhl=0.01\n"
        "new regcontrol.reg transformer=reg winding=2 vreg=124 band=1 ptratio=60 ctprim=200 r=3 x=3"
    )
    path = write("regulated.dss", regulated)
    feeder, real = pydsse.load_feeder(path), reference(path)
    real.run("set controlmode=static maxcontroliter=100")
    rows, volts = [], []
    for level, mill, shares in ((1.0, 1500, [0.4, 0.9, 1.2]), (1.04, 300, [1.1, 0.5, 0.2])):
        mill = mill * (1 + 0.3j)
        real.set_power(feeder.devices, np.append(mill, feeder.nominal_power[1:] * np.tile(shares, 6)))
        real.run(f"edit vsource.source pu={level}")
        real.solve()
        volts.append(np.abs(real.voltages(feeder.nodes)))
        row = {"p:load.mill": mill.real, "q:load.mill": mill.imag, "v:sub.1": volts[-1][0]}
        for phase, flow in enumerate(real.powers("line.head")[:3], 1):
            row |= {f"p:line.head.{phase}": flow.real, f"q:line.head.{phase}": flow.imag}
        rows.append(row | {"tap": real.tap("reg")})
    table = pd.DataFrame(rows, pd.date_range("2025-01-01", periods=2, freq="h"))
    assert abs(table.pop("tap").diff().iloc[1]) > 0.03
    readings = read_readings(table, feeder)
    ours = np.abs(Allocation(readings, readings.sensors.channels.of("v")).voltages(slice(None)))
    error = np.abs(ours - volts) / feeder.base_volts
    assert error.max() < 0.0065  # the band holds two positions
    assert error[:, [feeder.node_index[name] for name in ("m1.2", "h0.1", "h5.1")]].max() < 2e-4


def test_an_estimate_warns_of_a_wrong_script_only(town, cli):
    readings = [town.scada, town.meters()]
    assert pydsse.estimate_to_files(town.right, readings)["model_warning"] is None
    assert pydsse.estimate_to_files(town.right, readings, causal=True)["model_warning"] is None
    assert pydsse.estimate_to_files(town.path, town.scada)["model_warning"] is None
    town.scada.to_parquet("scada.parquet")
    town.meters().to_parquet("meters.parquet")
    out = cli("estimate", town.path, "scada.parquet", "meters.parquet")[1]
    assert "looks wrong: the voltage follows another phase at v:load.h1;" in out
    assert "most at v:load.h4" in out and "`pydsse calibrate`" in out


@pytest.mark.parametrize(
    ("mistake", "sign"),
    [
        (
            "edit transformer.h2 wdg=2 tap=1.025\nedit transformer.h7 wdg=2 tap=1.025",
            "off at v:load.h2, v:load.h7",
        ),
        ("new capacitor.bank bus1=m2 kv=12.47 kvar=900", "the status of capacitor.bank is not the script's"),
    ],
)
def test_a_steady_mistake_is_named(town, mistake, sign):
    path = write("mistaken.dss", script(f"{WRONG}\n{mistake}"))
    assert sign in pydsse.estimate_to_files(path, [town.scada, town.meters()])["model_warning"]


def test_a_regulator_keeps_its_settings_when_the_meters_beyond_it_are_hidden(opendss, tmp_path):
    """The head's Q then says a little of the tap, through the load's law, and says it wrongly at every step."""
    regulator = (
        "edit transformer.h0 wdg=1 bus=raised.1\n"
        "new transformer.reg phases=1 buses=[m0.1 raised.1] kvs=[7.2 7.2] kvas=[900 900] xhl=0.01\n"
        "new regcontrol.reg transformer=reg winding=2 vreg=121 band=2 ptratio=60\n"
    )
    field = Field(tmp_path, lambda path: Reference(path, tmp_path), steps=STEPS, errors=regulator, seed=2)
    path = write("believed.dss", script(regulator + "edit load.h0 model=2 pf=0.8"))
    found = pydsse.validate(path, [field.scada, field.meters()], groups=2)
    assert found.meters.query("channel == 'v:load.h0'")["mae_pu"].max() < 0.015
