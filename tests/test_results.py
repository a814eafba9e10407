"""The tables, the summary and the safety of outputs, from estimates that are known exactly."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from scripted import Scripted

import pydsse
from pydsse import InputError, estimate_to_files

WIDE = (0.9, 1.1)


@pytest.fixture
def model(monkeypatch):
    """150 steps of IEEE 13, in three chunks."""
    monkeypatch.setattr("pydsse.estimator.interface.CHUNK_VALUES", 1)
    return Scripted(pydsse.load_feeder("ieee13"), 150)


def set_per_unit(model, step, node, value):
    k = model.feeder.nodes.index(node)
    model.voltages[step, k] *= value * model.feeder.base_volts[k] / np.abs(model.voltages[step, k])


@pytest.mark.parametrize("ending", ["csv", "csv.gz", "parquet"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_files_hold_what_python_gives(model, ending, zone):
    model.voltages[70], model.suspect_steps, readings = np.nan, [3, 140], model.readings.tz_localize(zone)
    tables = {table: f"{table}.{ending}" for table in ("voltages", "devices", "lines", "suspects", "steps")}
    estimate_to_files(model, readings, tables=tables)
    for table, path in tables.items():
        expected = pydsse.to_frame(pydsse.estimate(model, readings), table)
        found = pd.read_parquet(path) if ending == "parquet" else pd.read_csv(path, parse_dates=["time"])
        assert list(found) == list(expected)
        assert (found["time"] == expected["time"]).all()
        assert found.iloc[:, 1].tolist() == expected.iloc[:, 1].tolist()
        np.testing.assert_allclose(found.iloc[:, 2:].astype(float), expected.iloc[:, 2:], rtol=1e-11)


def test_the_voltages_table(model):
    table, feeder = pydsse.to_frame(pydsse.estimate(model, model.readings)), model.feeder
    assert ",".join(table) == "time,node,v,v_pu,vang,v_sigma,vang_sigma"
    last = table[table["time"] == model.readings.index[-1]]
    assert tuple(last["node"]) == feeder.nodes
    np.testing.assert_allclose(last["v"] * np.exp(1j * np.radians(last["vang"])), feeder.voltages)
    np.testing.assert_allclose(last["v_pu"] * feeder.base_volts, last["v"])


def test_a_line_that_feeds_one_load_carries_its_power(model):
    row = (
        pydsse.to_frame(pydsse.estimate(model, model.readings[:1]), "lines")
        .set_index("terminal")
        .loc["line.684652.1"]
    )
    load = model.feeder.drawn_power[model.feeder.devices.index("load.652")]
    assert (row["p"], row["q"]) == pytest.approx((load.real, load.imag), rel=0.01)
    assert row["loading"] == pytest.approx(row["i"] / 400)


def test_the_summary(model):
    set_per_unit(model, [10, 100], "611.3", 0.8995)
    set_per_unit(model, 130, "611.3", 0.899)
    set_per_unit(model, 130, "675.2", 1.12)
    set_per_unit(model, 5, "652.1", 0.901)
    model.voltages[64:128:63], model.suspect_steps = np.nan, [3, 70, 140]
    model.readings.iloc[:50, 0] = np.nan
    summary, time = estimate_to_files(model, model.readings, limits=WIDE), model.readings.index.astype(str)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary["lowest"] == {"node": "611.3", "v_pu": pytest.approx(0.899), "time": time[130]}
    assert (summary["nodes_outside"], summary["steps_outside"]) == (2, 3)
    assert [
        (row["node"], row["steps"], row["probability"]) for row in summary["violations"] + summary["at_risk"]
    ] == [
        ("675.2", 1, 1),
        ("611.3", 3, pytest.approx(norm.cdf(1))),
        ("652.1", 0, pytest.approx(norm.cdf(-1))),
    ]
    assert summary["failed_times"] == [time[64], time[127]]
    assert summary["suspects"] == [{"channel": "p:load.671", "readings": 3, "share": 0.03, "sigmas": 8}]
    phases = model.voltages[130, [model.feeder.nodes.index(f"675.{k}") for k in (1, 2, 3)]]
    _, negative, positive = np.abs(np.fft.fft(phases))
    assert summary["unbalance"] == {
        "bus": "675",
        "ratio": pytest.approx(negative / positive),
        "time": time[130],
    }


def test_limits_apply_line_to_line_without_a_ground():
    model = Scripted(pydsse.load_feeder("ieee37"), 2)
    before = estimate_to_files(model, model.readings)
    model.voltages[:, model.feeder.floating] += 100
    after = estimate_to_files(model, model.readings)
    assert before["lowest"]["node"] == "799.3.1"
    assert [row["v_pu"] for row in after["violations"]] == pytest.approx(
        [row["v_pu"] for row in before["violations"]]
    )


def test_neutrals_are_left_out(opendss):
    Path("neutral.dss").write_text(
        "new circuit.n basekv=0.4 bus1=a\nnew load.house bus1=a.1.4 phases=1 kv=0.23 kw=2\n"
        "new reactor.earth phases=1 bus1=a.4 r=0.5 x=0\nset voltagebases=[0.4]\ncalcv\nsolve\n"
    )
    model = Scripted(pydsse.load_feeder("neutral.dss"), 1)
    assert "a.4" in model.feeder.nodes
    assert estimate_to_files(model, model.readings)["nodes_outside"] == 0


def test_a_run_that_failed_throughout_still_has_a_summary_and_a_report(model):
    model.voltages[:] = np.nan
    summary = estimate_to_files(model, model.readings, report="report.html")
    assert (summary["lowest"], summary["unbalance"], summary["statuses"]["failed"]) == (None, None, 150)
    assert "Failed snapshots" in Path("report.html").read_text("utf-8")


def test_names_stay_text_in_a_csv(model):
    names = ("=1+1.1", '@a,"b".1')
    feeder = dataclasses.replace(model.feeder, nodes=(*names, *model.feeder.nodes[2:]))
    estimate_to_files(Scripted(feeder, 1), model.readings[:1], tables={"voltages": "out.csv"})
    assert pd.read_csv("out.csv")["node"].tolist()[:3] == [*(f"'{name}" for name in names), feeder.nodes[2]]


def test_an_interrupted_run_leaves_nothing_and_harms_nothing(model):
    Path("out.csv").write_text("earlier")
    model.breaks_at = 64
    with pytest.raises(KeyboardInterrupt):
        estimate_to_files(
            model,
            model.readings,
            tables={"voltages": "out.csv", "lines": "l.parquet"},
            report="r.html",
            force=True,
        )
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out.csv", "earlier")]


@pytest.mark.parametrize(
    ("tables", "force", "message"),
    [
        ({"voltages": "folder/../in.csv"}, True, "is an input"),
        ({"voltages": "earlier.csv"}, False, "--force"),
        ({"voltages": "a.csv", "lines": "./a.csv"}, True, "two outputs"),
        ({"voltages": "a.xlsx"}, True, "must end in"),
        ({"volts": "a.csv"}, True, "one of voltages"),
    ],
)
def test_bad_outputs_are_refused(model, tables, force, message):
    model.readings.to_csv("in.csv")
    Path("earlier.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match=message):
        estimate_to_files(model, "in.csv", tables=tables, force=force)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
