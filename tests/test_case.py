"""Plain OpenDSS solves a written case to the estimate. With outages and switching, also the tables and the summary."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from opendss_reference import PUBLIC, Reference, small, write
from scripted import Scripted

import pydsse
from pydsse import InputError, estimate_to_files
from pydsse.estimator.events import incidents_table

OUTAGE = {
    "hours": 0.25,
    "kind": "outage",
    "likeliest": "line.692675",
    "element": "line.692675.2",
    "probability": 1.0,
    "customers": 1,
    "kw": 68.0,
}
STORED = Path(__file__).parent / "stored"
DEVICES = "\n".join(
    [
        *(
            f"new load.m{model}{conn} bus1=b kv=12.47 conn={conn} kw=60 model={model} vmaxpu=1.01 "
            "cvrwatts=0.7 zipv=[0.2 0.3 0.5 0.6 0.1 0.3 0.5]"
            for model in range(1, 9)
            for conn in ("wye", "delta")
        ),
        *(
            f"new generator.g{model} bus1=b kv=12.47 kw=30 model={model} vmaxpu=1.01"
            for model in (1, 2, 4, 5, 7)
        ),
        "new generator.across phases=1 bus1=b.1.2 conn=delta kv=12.47 kw=30 model=2",
        "new load.open phases=2 bus1=b.1.2.3 conn=delta kv=12.47 kw=50",
        "new load.star bus1=b.1.2.3.4 kv=12.47 kw=50 model=2",
        'new "load.odd (name)" phases=1 bus1=b.3 kv=7.2 kw=400',
        "new pvsystem.roof bus1=b kv=12.47 pmpp=200 kva=220 limitcurrent=yes",
        "new storage.cell bus1=b kv=12.47 kwrated=100 kwhrated=400 kw=-50",
        "new capacitor.ring bus1=b kv=12.47 conn=delta kvar=150",
        "new transformer.t buses=[b y] conns=[wye delta] kvs=[12.47 0.48] leadlag=lead",
        "new transformer.n buses=[b n.1.2.3.4] conns=[delta wye] kvs=[12.47 0.48] wdg=2 rneut=2",
        "new vsource.second bus1=far basekv=12.47 pu=1.02 mvasc3=20 mvasc1=20",
        "new line.far bus1=far bus2=b linecode=wire length=9 units=km",
    ]
)


@pytest.fixture
def solved(opendss, tmp_path):
    """The circuit of a case as its script leaves it."""
    opendss.dss.Basic.AllowChangeDir(False)
    dss = opendss.dss.NewContext()

    def solve(folder="case"):
        dss.Text.Command(f'redirect "{Path(folder, "Master.dss").absolute()}"')
        assert dss.Solution.Converged()
        return dss

    yield solve
    dss.Basic.ClearAll()


def error_pu(dss, estimate, step=0):
    found = pd.Series(np.array(dss.Circuit.AllBusVolts()).view(complex), dss.Circuit.AllNodeNames())
    feeder = estimate.feeder
    return (np.abs(found[list(feeder.nodes)] - estimate.voltages[step]) / feeder.base_volts).max()


def estimate_off_the_base_case(feeder):
    """With other loads, a higher and unbalanced source, and no tap reported."""
    source = [f"v:{feeder.nodes[k]}" for k in feeder.source_nodes[:3]]
    readings = Scripted(feeder, 1, [*source, *(f"p:{name}" for name in feeder.devices[::2])]).readings
    readings *= [1.01, 1.005, 1.014, *np.random.default_rng(0).uniform(0.6, 0.9, readings.shape[1] - 3)]
    return pydsse.estimate(feeder, readings)


@pytest.mark.parametrize("name", ["ieee13", "ieee34", "ieee37", "ieee123"])
def test_the_built_in_feeders(solved, name):
    estimate = estimate_off_the_base_case(pydsse.load_feeder(name))
    assert pydsse.write_case(estimate, "case")["error_pu"] == pytest.approx(
        error_pu(solved(), estimate), abs=1e-7
    )
    assert error_pu(solved(), estimate) < 2e-5
    assert "as the branches" not in Path("case/Master.dss").read_text()


@pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
@pytest.mark.parametrize(
    "name", ["switches", "neutrals", "open-delta", "wye-delta", "smartds", "iowa240", "ieee123-pv"]
)
def test_the_public_feeders(solved, public_data, name):
    estimate = estimate_off_the_base_case(pydsse.load_feeder(public_data / "feeders" / PUBLIC[name]))
    pydsse.write_case(estimate, "case")
    assert error_pu(solved(), estimate) < 2e-5


@pytest.mark.filterwarnings("ignore:round-off")
def test_every_device_keeps_its_model_and_draws_its_estimate(solved):
    estimate = estimate_off_the_base_case(pydsse.load_feeder(small(DEVICES)))
    pydsse.write_case(estimate, "case")
    dss = solved()
    assert error_pu(dss, estimate) < 2e-5 and "as the branches" not in Path("case/Master.dss").read_text()
    for name, kva in zip(estimate.devices, estimate.power[0], strict=True):
        written = name if name.startswith(("load", "generator")) else f"generator.{name.replace('.', '_')}"
        assert dss.Circuit.SetActiveElement(written) >= 0
        assert np.array(dss.CktElement.Powers()).view(complex).sum() == pytest.approx(kva, rel=1e-4)
    for model in range(1, 9):
        dss.Loads.Name(f"m{model}delta")
        assert dss.Loads.Model() == model


@pytest.mark.parametrize("is_stored", [False, True])
def test_every_kind_of_element_with_its_controls_moved(solved, is_stored):
    feeder = (
        pydsse.load_dataset(STORED / "plant").feeder
        if is_stored
        else pydsse.load_feeder(STORED / "plant.dss")
    )
    readings = Scripted(feeder, 1, ["v:src.1", "p:load.mill"]).readings
    moved = {"tap:transformer.reg": 1.01875, "status:capacitor.bank": 1, "status:line.tie": 1}
    estimate = pydsse.estimate(feeder, readings.assign(**moved))
    pydsse.write_case(estimate, "case")
    assert error_pu(solved(), estimate) < 1e-6
    controls = pydsse.to_frame(estimate, "controls").set_index("control")["value"]
    assert controls[list(moved)].tolist() == pytest.approx(list(moved.values()))


def test_a_model_of_format_1_at_its_peak_or_at_a_time(solved, cli):
    shutil.copytree(STORED / "bayes", "model")
    readings = STORED / "dataset/readings.parquet"
    estimate = pydsse.estimate("model", readings)
    peak = int(estimate.power.real.sum(axis=1).argmax())
    status, out, _ = cli("estimate", "model", readings, "--case", "case", "--json")
    assert (status, json.loads(out)["case"]["time"]) == (0, str(estimate.time[peak]))
    assert error_pu(solved(), estimate, peak) < 1e-5
    assert cli("estimate", "model", readings, "--case", "case", "--at", estimate.time[3], "--force")[0] == 0
    assert error_pu(solved(), estimate, 3) < 1e-5


def test_what_a_case_refuses(opendss):
    model = Scripted(pydsse.load_feeder(write("own/Master.dss", small().read_text())), 12)
    model.readings.index = pd.date_range("2024-10-27 01:00", periods=12, freq="15min", tz="Europe/Berlin")
    model.voltages[1] = np.nan
    estimate = pydsse.estimate(model, model.readings)
    write("neighbour/Master.dss", small().read_text())
    with pytest.raises(InputError, match="not an earlier case"):
        estimate_to_files(model, model.readings, case="neighbour", force=True)
    for folder, at, message in (
        ("neighbour", None, "not an earlier case"),
        ("own", None, "is an input"),
        ("small.dss", None, "is a file"),
        ("case", "01/02/2024 10:00", "such as"),
        ("case", "2024-10-27 09:00", "no step is at"),
        ("case", "2024-10-27 02:15", "comes twice"),
        ("case", "2024-10-27 01:15", "failed"),
    ):
        with pytest.raises(InputError, match=message):
            pydsse.write_case(estimate, folder, at, force=True)
    assert not Path("case/Master.dss").exists()
    assert pydsse.write_case(estimate, "case", "2024-10-27T01:16Z")["time"] == "2024-10-27 02:15:00+01:00"
    with pytest.raises(InputError, match="--force"):
        pydsse.write_case(estimate, "case")
    with pytest.raises(InputError, match="--case"):
        estimate_to_files(model, model.readings, at="2024-10-27 01:00")


def test_a_phase_that_a_delta_feeds_back_is_without_supply():
    model = Scripted(pydsse.load_feeder("ieee13"), 2)
    estimate = pydsse.estimate(model, model.readings)
    estimate.voltages[:, estimate.nodes.index("675.2")] *= 0.3
    incidents = incidents_table(estimate.time[:1], [OUTAGE])
    row = pydsse.to_frame(replace(estimate, incidents=incidents), "assets").set_index("name").loc["load.675b"]
    assert (row["hours_without_supply"], row["hours_outside"]) == (0.25, 0.25)
    assert row["lowest_time"] == estimate.time[1]


RING = """clear
new circuit.ring basekv=12.47 pu=1.03 bus1=sub mvasc3=200 mvasc1=210
new linecode.main nphases=3 units=km r1=0.35 x1=0.45 r0=0.7 x0=1.3 c1=9 c0=4
new line.head bus1=sub bus2=fork linecode=main length=1 units=km
new line.east bus1=fork bus2=east linecode=main length=2 units=km
new line.end bus1=east bus2=end linecode=main length=2 units=km
new line.west bus1=fork bus2=west linecode=main length=5 units=km
new line.tie bus1=west bus2=end switch=yes
open line.tie 1
"""
PLACES = [(bus, phase) for bus in ("east", "end", "west") for phase in (1, 2, 3)]
DURING = range(58, 70)  # across two chunks


@pytest.mark.parametrize(
    ("commands", "kind", "statuses", "cut_off"),
    [
        (["open line.east 1 2"], "outage", {"status:line.east.2": 0}, ["east.2", "end.2"]),
        (["open line.end 1"], "outage", {"status:line.end": 0}, ["end.1", "end.2", "end.3"]),
        (
            ["open line.end 1", "close line.tie 1"],
            "transfer",
            {"status:line.end": 0, "status:line.tie": 1},
            [],
        ),
        (["edit vsource.source pu=1e-9"], "outage", {}, [f"{bus}.{phase}" for bus, phase in PLACES]),
    ],
)
def test_during_an_event(solved, monkeypatch, tmp_path, commands, kind, statuses, cut_off):
    monkeypatch.setattr("pydsse.outputs.estimate_to_files.chunk_steps", lambda feeder: 1)
    loads = "".join(
        f"new load.{bus}{k} phases=1 bus1={bus}.{k} kv=7.2 kw=250 vminpu=0.7\n" for bus, k in PLACES
    )
    path = write("ring.dss", f"{RING}{loads}set voltagebases=[12.47]\ncalcv\n")
    normal, switched = Reference(path, tmp_path), Reference(path, tmp_path)
    switched.run(*commands)
    names, nodes = [f"load.{bus}{k}" for bus, k in PLACES], [f"{bus}.{k}" for bus, k in [("sub", 1), *PLACES]]
    random, rows, amperes, lost, demand = np.random.default_rng(0), [], [], [], []
    for step in range(96):
        real, kw = switched if step in DURING else normal, random.normal(250, 15, 9)
        real.set_power(names, kw * (1 + 0.3j))
        real.solve()
        head, drawn = real.powers("line.head")[:3], [real.powers(name).sum().real for name in names]
        rows.append([*head.real, *head.imag, *drawn, *np.abs(real.voltages(nodes))])
        amperes.append(np.abs(real.currents("line.end")[:3]))
        lost.append(real.dss.Circuit.Losses()[0] / 1000)
        demand.append(kw.sum() - sum(drawn))
    channels = [f"{part}:line.head.{k}" for part in "pq" for k in (1, 2, 3)]
    channels += [*(f"p:{name}" for name in names), *(f"v:{node}" for node in nodes)]
    time = pd.date_range("2025-03-03", periods=96, freq="15min")
    readings = pd.DataFrame(np.array(rows) * random.normal(1, 3e-4, np.shape(rows)), time, channels).round(1)

    tables = {table: f"{table}.csv" for table in ("events", "controls", "lines", "assets")}
    summary = estimate_to_files(path, readings, tables=tables, case="case", at=time[60], limits=(0.9, 1.1))
    estimate = pydsse.estimate(path, readings)
    assert error_pu(solved(), estimate, 60) < 2e-5

    (event,) = pd.read_csv("events.csv", parse_dates=["start", "end"]).itertuples()
    assert (event.start, event.end, event.kind) == (time[DURING[0]], time[DURING[-1]], kind)
    assert event.customers == summary["customers"]["without_supply"] == len(cut_off)
    assert summary["kwh_not_supplied"] == pytest.approx(sum(demand) / 4, rel=0.1, abs=1)
    assert summary["kwh_not_supplied"] == pytest.approx(estimate.events["kwh_not_supplied"].sum())
    assert pydsse.to_frame(estimate, "events")["element"].tolist() == [summary["events"][0]["element"]]
    assert (summary["nodes_outside"], summary["nodes_at_risk"], summary["customers"]["outside"]) == (0, 0, 0)
    assert summary["lowest"]["v_pu"] > 0.9 and summary["unbalance"]["ratio"] < 0.02
    assert pd.read_csv("assets.csv")["hours_without_supply"].sum() == 3 * len(cut_off)

    controls = pd.read_csv("controls.csv").pivot(index="time", columns="control", values="value")
    assert controls.iloc[60].dropna().to_dict() == {"status:line.tie": 0} | statuses
    assert controls.iloc[10].dropna().to_dict() == {"status:line.tie": 0}
    found = pd.read_csv("lines.csv").query("terminal.str.startswith('line.end')")["i"]
    np.testing.assert_allclose(found.to_numpy().reshape(96, 3), amperes, atol=1.5)
    assert summary["energy"]["loss_kwh"] == pytest.approx(sum(lost) / 4, rel=0.01)
