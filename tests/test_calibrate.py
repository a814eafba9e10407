"""Calibration, on feeders whose real state plain OpenDSS simulates."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("opendssdirect")

from wrong_models import START, meter_volts, readings, saved, solved, suburb, village

import pydsse
from pydsse.calibration import bands
from pydsse.calibration.diagnosis import diagnose
from pydsse.calibration.finding import Finding, tabulated
from pydsse.calibration.history import MOST_INTERVALS, History
from pydsse.calibration.proof import proven
from pydsse.calibration.regression import Evidence, Noise, Regression, Terms
from pydsse.opendss import corrections
from pydsse.tables.plausibility import read_plausible

WRONG_WIRES = [
    "edit line.lateral bus1=b1.3",
    "edit transformer.t7 wdg=1 bus=b3.1",
    "edit load.farm52 bus1=b5.3",
    "edit line.s4a bus1=x5.1.2",
    "edit line.s9b length=0.06",
    "edit transformer.t10 wdg=1 tap=0.975",
    "edit capacitor.bank enabled=no",
    "edit regcontrol.reg vreg=125",
]
SOLAR = {"h1a": 5, "h8c": 4, "h6b": 1.5}
TRANSFER = ["close line.tie 2", "open line.section 2"]


def read(script, table):
    return read_plausible(table, pydsse.load_feeder(saved(script)), None, None)


def diagnosed(script, table):
    """The table of findings, and a script with those that are applied."""
    findings = diagnose(History.of(read(script, table))).findings
    return tabulated(findings), [
        *script,
        *(line for each in findings if each.applied for line in each.commands),
    ]


def told(details):
    """What was found, other than impedances."""
    rows = details[(details.kind != "impedance") & (details.probability >= 0.9)]
    return {(row.kind, row.element): row.found for row in rows.itertuples()}


def number(text):
    return float(re.search(r"\d+\.?\d*", text)[0])


def volts(commands):
    dss = solved(commands)
    return np.array([meter_volts(dss, load) for load in dss.Loads.AllNames()])


def drop_for_a_kw(commands, load):
    dss = solved([*commands, "solve", "set controlmode=off"])
    before = abs(meter_volts(dss, load))
    dss.Loads.Name(load)
    dss.Text.Command(f"edit load.{load} kw={dss.Loads.kW() + 1} kvar={dss.Loads.kvar()}")
    dss.Solution.Solve()
    return before - abs(meter_volts(dss, load))


@pytest.fixture(scope="module")
def sound():
    return readings(suburb())


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder with spaces")
    script = saved(suburb(), folder / "feeder.dss")
    table = readings(suburb(), WRONG_WIRES, solar=SOLAR, days=5)
    table["p:load.h5c"] *= 0.4
    return pydsse.calibrate(script, table, out=folder / "out"), script, table


def test_every_error_of_the_script_is_found_and_nothing_else(calibrated):
    found = told(calibrated[0].details)
    assert number(found.pop(("tap", "transformer.reg"))) == pytest.approx(125, abs=0.6)
    assert number(found.pop(("under-recording", "load.h5c"))) == pytest.approx(40, abs=5)
    for load, kw in SOLAR.items():
        assert number(found.pop(("generation", f"load.{load}"))) == pytest.approx(kw, rel=0.3)
    assert found == {
        ("phase", "line.lateral"): "3",
        ("phase", "transformer.t7"): "1",
        ("phase", "load.farm52"): "3",
        ("transformer", "load.h4a"): "transformer.t5",
        ("tap", "transformer.t10"): "0.975",
        ("capacitor", "capacitor.bank"): "off",
    }


def test_plain_opendss_solves_the_corrected_script_to_the_real_feeder(calibrated):
    result, script, _ = calibrated
    ours, real = [f'redirect "{result.path / "Master.dss"}"'], [*suburb(), *WRONG_WIRES]
    assert np.abs(volts(suburb()) / volts(real) - 1).max() > 1
    assert np.abs(volts(ours) / volts(real) - 1).max() < 0.008  # a regulator's step
    assert drop_for_a_kw(ours, "h9b") == pytest.approx(drop_for_a_kw(real, "h9b"), rel=0.05)
    assert script.read_text(encoding="utf-8").splitlines() == suburb()


def test_the_folder_has_the_findings_and_is_a_model_of_the_real_meters(calibrated):
    result, _, table = calibrated
    written = pd.read_csv(result.path / "findings.csv")
    assert list(written) == ["kind", "element", "model", "found", "probability", "note"]
    pd.testing.assert_frame_equal(written, result.findings, check_dtype=False)
    assert "reason to inspect" in written.note[written.kind == "under-recording"].item()
    json.dumps(result.summary(), allow_nan=False)

    found = pydsse.estimate(result.path, table[-24:], uncertainty=False)
    drawn = found.power.real[:, found.devices.index("load.h5c")]
    assert drawn.mean() == pytest.approx(table["p:load.h5c"][-24:].mean() / 0.4, rel=0.15)


def test_hidden_meters_are_predicted_better_after(calibrated):
    result = calibrated[0]
    assert result.after.scores.mae_pu[0] < 0.6 * result.before.scores.mae_pu[0]
    assert result.readings.index[-1] < result.after.time[0]
    before, after = (
        (each / result.readings - 1).std().max() for each in (result.modelled_before, result.modelled_after)
    )
    assert after < before / 5


def test_a_right_script_is_left_alone(sound):
    details, corrected = diagnosed(suburb(), sound)
    assert not told(details)
    assert corrected == suburb()


def test_meters_with_a_wrong_gain_ratio_sign_clock_or_label(sound):
    table = sound.copy()
    table["v:load.h0a"] *= 1.02
    table["v:load.h3b"] *= 0.5
    table[["p:line.head.1", "q:line.head.1"]] *= 1.5
    table[["p:load.h7a", "q:line.head.2"]] *= -1
    table["p:load.h5c"] = 0
    table[["v:load.h9a", "p:load.h9a"]] = table[["v:load.h9a", "p:load.h9a"]].shift(4)
    found = told(diagnosed(suburb(), table.rename(columns={"v:sub.1": "v:sub.3", "v:sub.3": "v:sub.1"}))[0])
    for channel, gain, within in (
        ("v:load.h0a", 1.02, 0.004),
        ("v:load.h3b", 0.5, 0.004),
        ("p:line.head.1", 1.5, 0.05),
    ):
        assert number(found.pop(("meter", channel))) == pytest.approx(gain, abs=within)
    assert found == {
        ("meter", "load.h7a"): "reversed",
        ("meter", "q:line.head.2"): "reversed",
        ("meter", "load.h9a"): "60 min late",
        ("under-recording", "load.h5c"): "0% recorded",
        ("phase", "v:sub.1"): "3",
        ("phase", "v:sub.3"): "1",
    }


def test_changes_during_the_history_get_their_dates():
    later = {
        2: "edit capacitor.bank enabled=no",
        3: "edit transformer.t7 wdg=1 bus=b3.1",
        4: "edit line.s4a bus1=x5.1.2",
    }
    table = readings(suburb(), later=later)
    table.loc[START + pd.Timedelta(days=2.5) :, "p:load.h0b"] *= 0.3
    table.loc[START + pd.Timedelta(days=3.5) :, "v:load.h10b"] *= 1.02
    details = diagnosed(suburb(), table)[0].query("kind != 'impedance' and applied").set_index("element")
    days = (details.since - START) / pd.Timedelta(days=1)
    real = {"capacitor.bank": 2, "transformer.t7": 3, "load.h4a": 4, "load.h0b": 2.5, "v:load.h10b": 3.5}
    assert days.to_dict() == pytest.approx(real, abs=0.25)
    assert details.found["load.h4a"] == "transformer.t5"


def test_gaps_gross_errors_and_unmetered_customers():
    table, rng = readings(suburb(), WRONG_WIRES[1:4:2]), np.random.default_rng(0)
    table = table.mask(rng.random(table.shape) < 0.25)
    table *= np.where(
        rng.random(table.shape) < 0.005, np.where(table.columns.str.startswith("v:"), 1.05, -3), 1
    )
    table = table.drop(columns=[name for name in table if name.endswith(("1c", "6a"))])
    found = told(diagnosed(suburb(), table)[0])
    assert found == {("phase", "transformer.t7"): "1", ("transformer", "load.h4a"): "transformer.t5"}


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (TRANSFER, {("switch", "line.tie"): "closed", ("switch", "line.section"): "open"}),
        (["open capacitor.bank 1 2"], {("capacitor", "capacitor.bank"): "off on phase 2"}),
    ],
)
def test_switches_and_fuses(edits, expected):
    details, corrected = diagnosed(suburb(), readings(suburb(), edits, days=4))
    assert told(details) == expected
    assert np.abs(volts(corrected) / volts([*suburb(), *edits]) - 1).max() < 0.002


def test_a_transfer_that_was_undone_is_no_error_of_the_script():
    later = {
        2: TRANSFER[0],
        2 + 1 / 32: TRANSFER[1],
        2.5: "close line.section 2",
        2.5 + 1 / 32: "open line.tie 2",
    }
    assert diagnosed(suburb(), readings(suburb(), later=later, days=5))[1] == suburb()


def test_a_stuck_regulator_is_reported_and_not_corrected():
    stuck = ["edit regcontrol.reg enabled=no", "edit transformer.reg wdg=2 tap=0.98"]
    details, corrected = diagnosed(suburb(), readings(suburb(), stuck, days=4))
    assert told(details) == {("tap", "transformer.reg"): "not regulating"}
    assert corrected == suburb()


def test_a_bank_too_small_to_see_is_listed_as_such(sound):
    details, _ = diagnosed([*suburb(), "new capacitor.tiny bus1=b0 kv=12.47 kvar=3"], sound)
    row = details.set_index("element").loc["capacitor.tiny"]
    assert (row.found, row.applied) == ("cannot tell", False)
    assert "too small to see" in row.note


def test_a_four_wire_cable_with_one_bad_conductor():
    cable = village()[5].partition("units=km")[2].replace("rmatrix=[0.37|", "rmatrix=[0.7|")
    edits = ["edit load.h12 bus1=b1.1.4", f"edit line.m1 {cable}"]
    details, corrected = diagnosed(village(), readings(village(), edits, kvar=True, days=4))
    assert told(details) == {("phase", "load.h12"): "1"}
    for load in ("h20", "h21"):  # on that conductor, and beside it
        assert drop_for_a_kw(corrected, load) == pytest.approx(
            drop_for_a_kw([*village(), *edits], load), rel=0.03
        )


def test_a_correction_that_predicts_worse_is_withdrawn():
    given = read(village(), readings(village(), days=2))
    feeder = given.sensors.channels.feeder
    harmful = Finding(
        "impedance", "line.head", "", "", 1.0, "", "b0", 18, 0.01, commands=("edit line.head length=0.6",)
    )

    def corrected(findings):
        edits = [("", each.commands) for each in findings if each.applied]
        return pydsse.load_feeder(corrections.write_scripts(feeder, edits, Path()))

    (finding,), after, *_ = proven([harmful], [], given, corrected, lambda *_: None)
    assert not finding.applied and "worse" in finding.full_note
    assert after.fingerprint == feeder.fingerprint


def test_a_long_history_is_sampled_with_its_latest_part_whole(sound):
    table = pd.concat([sound] * 8).set_axis(pd.date_range(START, periods=8 * len(sound), freq="15min"))
    history = History.of(read(suburb(), table))
    assert len(history) == MOST_INTERVALS and history.time[0] == START
    assert (np.diff(history.number[-MOST_INTERVALS // 2 :]) == 1).all()
    assert np.array_equal(history.values[0], table.loc[history.time, history.sensors.channels.names[0]])


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (lambda table: table[:60], "at least 96 intervals of history, and these readings have 60"),
        (lambda table: table.filter(regex="^[pq]:"), "needs voltage meters, and these readings have none"),
        (lambda table: table.filter(regex="^[pq]:|^v:sub"), "at two buses or more"),
    ],
)
def test_the_command_says_what_the_readings_lack(sound, cli, cut, message):
    cut(sound).to_csv("history.csv")
    status, _, errors = cli("calibrate", saved(suburb()), "history.csv", "--out", "out")
    assert status and message in " ".join(errors.split())
    assert not Path("out").exists()


def test_the_command_prints_json_and_replaces_no_folder_unasked(cli):
    readings(village(), ["edit load.h12 bus1=b1.1.4"], days=2).to_csv("history.csv")
    command = "calibrate", saved(village()), "history.csv", "--out", "out", "--json"
    status, output, _ = cli(*command)
    assert not status and json.loads(output)["applied"]["phase"] == 1
    status, _, errors = cli(*command)
    assert status and "out exists" in errors


def test_the_evidence_is_that_of_the_dense_gaussian():
    rng, meters, intervals = np.random.default_rng(0), 5, 2 * bands.BLOCK
    noise = Noise(
        rng.uniform(1, 2, (meters, 4)), rng.normal(size=(3, meters)), rng.uniform(1, 2, (3, 4)), np.arange(3)
    )
    fitted, tried = (
        Terms(np.array([0, 0, 1]), rng.normal(size=(3, meters)), rng.normal(size=(3, intervals)))
        for _ in "ab"
    )
    residual, variance = rng.normal(size=(meters, intervals)), np.array([0.3, 2.0])
    fit = Regression(
        residual, lambda rows: np.ones((len(rows), intervals)), noise, fitted, 2, residual[:0], 3
    )
    fit.solve(np.zeros(2), variance)
    evidence = Evidence(fit, tried, 2)

    def effects(terms):
        whole = np.einsum("km,kt->ktm", terms.direction, bands.split(terms.series)).reshape(3, -1)
        return np.array([whole[:2].sum(axis=0), whole[2]])

    band_of_column = np.repeat(range(4), bands.sizes(intervals))
    covariance = sum(np.kron(np.diag(band_of_column == k), noise.covariances[k]) for k in range(4))
    covariance += effects(fitted).T * variance @ effects(fitted)
    weighted = np.linalg.solve(covariance, effects(tried).T).T
    assert evidence.score == pytest.approx(weighted @ bands.split(residual).T.ravel())
    assert evidence.information == pytest.approx(np.diag(weighted @ effects(tried).T))
