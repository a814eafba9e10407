"""wls, bayes and a bare feeder, as users call them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_estimator_solver import solved

import pydsse
from pydsse.estimator.interface import Estimate
from pydsse.metering.degrade import with_noise
from pydsse.metering.measure import measure
from pydsse.opendss.builtin import commands

# No voltage is metered there, so nothing shows that a frozen series leaves the script's regulator still.
BEHIND_REG3 = ("25r", "26", "27", "31", "32", "33")


class Case:
    """A series, with models trained on its history, and its test steps as a table."""

    def __init__(self, folder, name, unscored=(), **options):
        self.folder, self.data = folder, pydsse.generate(name, steps=1500, out=folder / "data", **options)
        table, self.feeder = self.data.readings.to_frame(), self.data.feeder
        self.history, self.live = table.iloc[self.data.history], table.iloc[self.data.test]
        self.truth = self.data.truth[self.data.test]
        self.subjects = {kind: pydsse.train(self.data, kind, out=folder / kind) for kind in ("wls", "bayes")}
        self.subjects["feeder"] = self.feeder
        self.scored = [node.split(".")[0] not in unscored for node in self.feeder.nodes]

    def errors(self, result, truth=None):
        """The mean error per unit, the share inside the 95% intervals, and the RMS sigma over the RMS error."""
        error = np.abs(np.abs(result.voltages) - np.abs((truth or self.truth).voltages))
        error, sigma = ((each / self.feeder.base_volts)[:, self.scored] for each in (error, result.v_sigma))
        return error.mean(), (error <= 1.96 * sigma).mean(), np.sqrt(np.mean(sigma**2) / np.mean(error**2))

    def changed(self, power):
        """The test steps' readings and states, with other set points."""
        truth = solved(self.feeder, power, self.truth.source, self.feeder.state)
        sensors = self.data.readings.sensors
        values = with_noise(measure(sensors.channels, truth), sensors, np.random.default_rng(5))
        return pd.DataFrame(values, self.live.index, self.live.columns), truth


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("frozen"), "ieee123", BEHIND_REG3, controls="frozen")


@pytest.fixture(scope="module")
def moving(tmp_path_factory, opendss):
    return Case(tmp_path_factory.mktemp("moving"), "ieee34")


@pytest.fixture(params=["wls", "bayes", "feeder"])
def kind(request):
    return request.param


def with_gaps(frame, ratio):
    return frame.mask(np.random.default_rng(1).random(frame.shape) < ratio)


def flagged(result, frame):
    mask = np.zeros(frame.shape, bool)
    mask[
        frame.index.get_indexer(result.suspects["time"]),
        frame.columns.get_indexer(result.suspects["channel"]),
    ] = True
    return pd.DataFrame(mask, frame.index, frame.columns)


@pytest.mark.parametrize("missing", [0, 0.4])
def test_the_error_bars_hold_and_are_tight(frozen, kind, missing):
    result = pydsse.estimate(frozen.subjects[kind], with_gaps(frozen.live, missing))
    error, inside, width = frozen.errors(result)
    assert error < 7e-4 and inside > 0.92 and width < 2
    assert (np.abs(result.power.real - frozen.truth.drawn.real) < 1.96 * result.p_sigma).mean() > 0.9
    assert (result.status == "ok").all() and 0.6 < result.fit.mean() < 1.4
    assert len(result.suspects) < 0.001 * frozen.live.size


def test_correlations_help_where_loads_are_not_metered(frozen):
    live = with_gaps(frozen.live, 0.7)
    wls, bayes = (frozen.errors(pydsse.estimate(frozen.subjects[kind], live))[0] for kind in ("wls", "bayes"))
    assert bayes < 0.9 * wls


def test_a_step_with_no_readings_is_the_prior_and_says_so(frozen):
    live = frozen.live[:3].copy()
    live.iloc[1] = np.nan
    result, usual = (
        pydsse.estimate(frozen.subjects["wls"], live),
        np.abs(frozen.data.truth.voltages[frozen.data.history]),
    )
    assert list(result.status) == ["ok", "no-readings", "ok"]
    assert (np.abs(np.abs(result.voltages[1]) - usual.mean(axis=0)) < 0.3 * usual.std(axis=0)).all()
    np.testing.assert_allclose(result.v_sigma[1], usual.std(axis=0), rtol=0.35)


def test_gross_errors_are_flagged_and_do_not_bend_the_answer(frozen, kind):
    random, clean = np.random.default_rng(2), frozen.live
    wrong, is_voltage = random.random(clean.shape) < 0.02, clean.columns.str.startswith("v:")
    factor = np.where(
        is_voltage, random.choice([1.04, 1000], clean.shape), random.choice([-1, 1000], clean.shape)
    )
    wrong &= np.abs(clean.to_numpy()) > 1
    result = pydsse.estimate(frozen.subjects[kind], clean.mask(wrong, clean * factor))
    found = flagged(result, clean).to_numpy()
    assert found[wrong].mean() > 0.9 and found[~wrong].mean() < 0.01
    assert frozen.errors(result)[0] < 1.25 * frozen.errors(pydsse.estimate(frozen.subjects[kind], clean))[0]


@pytest.mark.parametrize("factor", [3, -2], ids=["a load triples", "unmodelled pv"])
def test_a_real_event_is_followed(frozen, kind, factor):
    metered = [k for k, name in enumerate(frozen.feeder.devices) if f"p:{name}" in frozen.live]
    device, power = max(metered, key=lambda k: frozen.feeder.nominal_power[k].real), frozen.truth.power.copy()
    power[100:130, device] = (
        factor * power[100:130, device].real + 1j * abs(factor) * (factor > 0) * power[100:130, device].imag
    )
    live, truth = frozen.changed(power)
    result = pydsse.estimate(frozen.subjects[kind], live)
    np.testing.assert_allclose(
        result.power[100:130, device].real, truth.drawn[100:130, device].real, rtol=0.05
    )
    assert flagged(result, live)[100:130].to_numpy().mean() < 0.002
    assert frozen.errors(result, truth)[1] > 0.92


def test_lasting_pv_behind_no_meter_is_not_blamed_on_the_head_meter(frozen, kind):
    hidden = [k for k, name in enumerate(frozen.feeder.devices) if f"p:{name}" not in frozen.live]
    device, power = max(hidden, key=lambda k: frozen.feeder.nominal_power[k].real), frozen.truth.power.copy()
    power[100:130, device] -= 3 * frozen.feeder.nominal_power[device].real
    live, truth = frozen.changed(power)
    result = pydsse.estimate(frozen.subjects[kind], live)
    assert flagged(result, live)[100:130].to_numpy().sum() <= 6
    np.testing.assert_allclose(
        result.power[100:130].real.sum(axis=1), truth.drawn[100:130].real.sum(axis=1), atol=60
    )


def test_several_faults_in_one_step_are_not_taken_for_an_event(frozen, kind):
    live = frozen.live[:64].copy()
    wrong = [name for name in live if name.startswith("q:")][0:12:5]
    live.loc[live.index[30], wrong] *= -1
    suspects = pydsse.estimate(frozen.subjects[kind], live).suspects
    assert set(suspects["channel"][suspects["time"] == live.index[30]]) >= set(wrong)


@pytest.mark.parametrize("kind", ["wls", "bayes"])
def test_a_meter_that_is_moved_to_the_wrong_phase_is_flagged(frozen, kind):
    nodes, volts = frozen.feeder.nodes, np.abs(frozen.truth.voltages)
    name = next(
        name
        for name in frozen.live.columns[::-1]
        if name.startswith("v:") and name.endswith(".1") and f"{name[2:-1]}2" in nodes
    )
    live = frozen.live.copy()
    ratio = volts[:, nodes.index(f"{name[2:-1]}2")] / volts[:, nodes.index(name[2:])]
    live[name] *= ratio
    result = pydsse.estimate(frozen.subjects[kind], live)
    found = flagged(result, live)
    assert found[name][np.abs(ratio - 1) > 0.01].mean() > 0.9 and found.drop(columns=name).mean().max() < 0.05
    assert frozen.errors(result)[1] > 0.92


@pytest.mark.parametrize("reports", ["now and then", "never"])
def test_taps_that_are_not_reported_widen_the_bars(moving, reports):
    taps, live = list(moving.feeder.controls), moving.live.copy()
    if reports == "never":
        model = pydsse.train(model="bayes", feeder=moving.feeder, readings=moving.history.drop(columns=taps))
        live = live.drop(columns=taps)
    else:
        model = moving.subjects["bayes"]
        live.loc[np.arange(len(live)) % 8 > 0, taps] = np.nan
    known, result = pydsse.estimate(moving.subjects["bayes"], moving.live), pydsse.estimate(model, live)
    np.testing.assert_allclose(known.state, moving.truth.state)
    error, inside, width = moving.errors(result)
    assert error < 1.5e-3 and inside > 0.9 and width < 2
    assert result.v_sigma.mean() > 1.2 * known.v_sigma.mean()
    assert (np.abs(result.state - moving.truth.state) < 0.007).mean() > 0.95


def test_skipping_the_sigmas_changes_no_voltage(frozen, moving, kind):
    for case in (frozen, moving):
        live = with_gaps(case.live, 0.3)
        live.iloc[7, 9] = 1e6
        full, bare = (
            pydsse.estimate(case.subjects[kind], live, uncertainty=wanted) for wanted in (True, False)
        )
        assert bare.v_sigma is None and len(bare.suspects) == len(full.suspects) > 0
        np.testing.assert_allclose(bare.voltages, full.voltages, rtol=1e-12)


def test_chunks_do_not_change_the_estimates(moving):
    readings, model = moving.data.readings[moving.data.test], moving.subjects["bayes"]
    readings = type(readings).of_snapshots(
        readings.time, with_gaps(moving.live, 0.3).to_numpy(), readings.sensors
    )
    whole, pieces = (Estimate.joined(model.chunks(readings, size), readings.time) for size in (1024, 64))
    np.testing.assert_allclose(pieces.voltages, whole.voltages, rtol=1e-10)
    np.testing.assert_allclose(pieces.v_sigma, whole.v_sigma, rtol=1e-7)


def test_history_may_have_gaps_faults_and_other_channels_than_the_live_readings(frozen, cli):
    history = with_gaps(frozen.history, 0.3)
    history = history.mask(np.random.default_rng(3).random(history.shape) < 0.005, 1000 * history)
    history[:600].to_csv("first.csv", index_label="time")
    history[600:].to_parquet("second.parquet")
    assert (
        cli(
            "train",
            "--model",
            "bayes",
            "--feeder",
            "ieee123",
            "--readings",
            "first.csv",
            "second.parquet",
            "--out",
            "m",
        )[0]
        == 0
    )
    few = frozen.live[[name for k, name in enumerate(frozen.live) if ":load." not in name or k % 10 < 2]]
    (error, inside, _), clean = (
        frozen.errors(pydsse.estimate(model, few)) for model in ("m", frozen.subjects["bayes"])
    )
    assert error < 1.15 * clean[0] and inside > 0.92


def test_history_in_the_wrong_unit_or_too_short_is_refused(frozen):
    watts = frozen.history * np.where(frozen.history.columns.str.startswith("p:"), 1000, 1)
    for history, message in ((watts, "look like W"), (frozen.history[:5], "at least 24 steps")):
        with pytest.raises(pydsse.InputError, match=message):
            pydsse.train(model="wls", feeder="ieee123", readings=history)
    assert not list(Path().glob("models/*"))


def test_evaluate_reports_coverage(frozen, cli):
    status, out, _ = cli("evaluate", frozen.folder / "bayes", "--missing", "0", "--json")
    row, blind = json.loads(out)
    result = pydsse.estimate(frozen.subjects["bayes"], frozen.live)
    error = np.abs(np.abs(result.voltages) - np.abs(frozen.truth.voltages))
    error, inside = (error / frozen.feeder.base_volts).mean(), (error < 1.96 * result.v_sigma).mean()
    assert status == 0 and blind["coverage"] is None
    assert (row["vmag_mae_pu"], row["coverage"]) == pytest.approx((error, inside), rel=1e-3)


def test_a_feeder_with_no_devices(opendss):
    Path("bare.dss").write_text(
        "new circuit.bare basekv=12.47\nnew line.l bus1=sourcebus bus2=b\nset voltagebases=[12.47]\ncalcv\n"
    )
    live = pd.DataFrame({"v:b.1": 7250.0}, pd.date_range("2024-01-01", periods=30, freq="h"))
    np.testing.assert_allclose(np.abs(pydsse.estimate("bare.dss", live).voltages), 7250, rtol=2e-3)


def test_wrong_impedances_still_leave_honest_bars(opendss, frozen):
    random = np.random.default_rng(0)
    script, edits = re.subn(
        r"length=([\d.]+)",
        lambda m: f"length={float(m[1]) * random.uniform(0.9, 1.1)}",
        "\n".join(commands("ieee123")),
    )
    assert edits > 100
    Path("real.dss").write_text(script)
    real = Case(Path(), "real.dss", BEHIND_REG3, controls="frozen")
    model = pydsse.train(model="bayes", feeder="ieee123", readings=real.history)
    assert real.errors(pydsse.estimate(model, real.live))[1] > 0.9


def test_a_prior_fitted_to_a_real_recording_beats_nominal_loads(public_data):
    """The recorded run had PV that the model lacks."""
    folder = public_data / "readings/oedisi-recorder"
    p, q, real, imaginary = (
        pd.read_csv(folder / f"{name}.csv", index_col="time", parse_dates=True)
        .iloc[1:]
        .rename(columns=str.lower)
        for name in ("power_real", "power_imag", "voltage_real", "voltage_imag")
    )
    feeder, volts = (
        pydsse.load_feeder(public_data / "feeders/smartds-p1u/Master.dss"),
        np.hypot(real, imaginary),
    )
    live = with_gaps(
        pd.concat([p.add_prefix("p:"), q.add_prefix("q:"), volts.iloc[:, ::5].add_prefix("v:")], axis=1), 0.4
    )
    truth = volts[list(feeder.nodes)].to_numpy()
    fitted = np.abs(pydsse.estimate(feeder, live).voltages)
    alone = np.abs(
        np.vstack([pydsse.estimate(feeder, live[k : k + 16]).voltages for k in range(0, len(live), 16)])
    )
    assert np.abs(fitted / truth - 1).mean() < min(3e-4, np.abs(alone / truth - 1).mean())
