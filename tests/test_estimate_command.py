"""`pydsse estimate` and `pydsse inspect`, as users run them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse.metering.channels import parse_channels
from pydsse.tables.reader import read_readings
from pydsse.tables.sensor_file import read_sensor_file

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_tutorial(cli, opendss):
    shutil.copytree(DOCS / "example", ".", dirs_exist_ok=True)
    _, first, _ = results = [cli(*shlex.split(command)[1:]) for command in blocks("tutorial.md", "sh")[:3]]
    assert [status for status, _, _ in results] == [0, 0, 0]
    assert re.search(r"Lowest voltage +0\.[89]\d+ pu at farm\.1", first[1])
    assert re.search(r"Suspect meters\n.*\n.*\nv:school\.3 +8 ", first[1])
    assert len(pd.read_csv("loads.csv")) == 6 * 72
    for excerpt, name in zip(blocks("tutorial.md", "text"), ("export.csv", "meters.csv"), strict=True):
        assert Path(name).read_text().startswith(excerpt)
    exec(blocks("tutorial.md", "python")[0], names := {})
    np.testing.assert_allclose(names["table"]["v"], pd.read_csv("voltages.csv")["v"])


def test_the_tutorials_wrong_model(cli, opendss):
    shutil.copytree(DOCS / "example", ".", dirs_exist_ok=True)
    commands = blocks("tutorial.md", "sh")[3:]
    commands.append(commands[2].replace("calibrated/Master.dss", "Village.dss"))
    results = [cli(*shlex.split(command)[1:]) for command in commands]
    assert [status for status, _, _ in results] == [0] * 5
    data, text = pydsse.load_dataset("history"), (DOCS / "tutorial.md").read_text("utf-8")
    for error in data.errors.itertuples():
        assert f"| `{error.kind}` | `{error.loads if error.kind == 'transformer' else error.element}`" in text
    findings = pd.read_csv("calibrated/findings.csv").set_index(["kind", "element"])["found"]
    assert findings["phase", "transformer.beech"] == "3" and ("generation", "load.ash1") in findings
    assert findings["capacitor", "capacitor.green"] == "off"
    after, before = (float(re.search(r"Hidden meters +([\d.]+)%", results[k][1])[1]) for k in (2, 4))
    assert after < 0.9 * before and "v:load.fir" in results[4][1]
    estimated = pd.read_parquet("village.parquet").pivot(index="time", columns="node", values="v")
    error = estimated[list(data.feeder.nodes)] - np.abs(data.truth.voltages)
    assert (error.abs() / data.feeder.base_volts).to_numpy().mean() < 1.5e-3


@pytest.mark.filterwarnings("ignore:no voltage is metered")
def test_the_examples_of_the_reference_pages():
    feeder, (*tables, sensors) = pydsse.load_feeder("ieee13"), blocks("readings.md", "csv")
    channels = re.findall(
        r"`(\w+:[\w.]+\d)`", (DOCS / "readings.md").read_text("utf-8").split("## Layouts")[0]
    )
    assert len(parse_channels(feeder, channels)) > 15
    Path("sensors.csv").write_text(sensors)
    assert read_sensor_file("sensors.csv", feeder).by_meter["busbar kv"].channel == "v:675.1"
    for table in tables:
        Path("readings.csv").write_text(table)
        assert read_readings("readings.csv", feeder).values[0, 0] == pytest.approx(1155, abs=1)
    exec(blocks("results.md", "python")[0], names := {"pydsse": pydsse})
    assert len(names["voltages"]) == len(pd.read_parquet("voltages.parquet")) == 2 * 41


def test_the_trackers_example(series13):
    pydsse.train(series13, "bayes", out="models/north")
    series13.readings[-8:].to_frame().to_csv("today.csv")
    exec(blocks("estimator.md", "python")[0], names := {})
    expected = pydsse.estimate("models/north", "today.csv", causal=True)
    np.testing.assert_allclose(names["result"].voltages, expected.voltages[3:], rtol=1e-7)


def test_an_estimate_loads_neither_torch_nor_plotly(series13):
    script = "import sys; from pydsse.cli.main import run; print(run(sys.argv[1:]), {'torch', 'plotly', 'jinja2'} & {*sys.modules})"
    command = [
        sys.executable,
        "-c",
        script,
        "estimate",
        "ieee13",
        series13.path / "readings.parquet",
        "--out",
        "out.parquet",
    ]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("0 set()\n")
    volts = pd.read_parquet("out.parquet")["v"].to_numpy().reshape(600, -1)
    assert np.abs(volts / np.abs(series13.truth.voltages) - 1).mean() < 0.002


def test_a_network_estimates_with_absent_channels_and_refuses_another_feeder(cli, series13):
    model = pydsse.train(series13, "mlp", epochs=1).path
    pd.read_parquet(series13.path / "readings.parquet").iloc[:9, :-5].to_csv("some.csv", index=False)
    status, out, _ = cli("estimate", model, "some.csv", "--out", "out.csv", "--json")
    assert (status, json.loads(out)["statuses"]["ok"]) == (0, 9)
    assert pd.read_csv("out.csv").notna().all().tolist() == [True] * 5 + [False] * 2

    cli("inspect", "ieee37", "--write-readings", "other.csv")
    for arguments, message in (
        (["other.csv"], "another feeder"),
        (["some.csv", "--devices", "devices.csv"], "no device powers"),
        (["some.csv", "--limits", "1.05,0.95"], "the lower first"),
        (["some.csv", "--report", model / "model.json", "--force"], "is an input"),
    ):
        status, _, error = cli("estimate", model, *arguments)
        assert status == 2 and message in error
    assert not Path("devices.csv").exists()


@pytest.mark.parametrize("name", ["ieee13", "ieee37"])
def test_the_starter_files_estimate_the_base_case(cli, name):
    assert cli("inspect", name, "--write-sensors", "sensors.csv", "--write-readings", "readings.csv")[0] == 0
    result = pydsse.estimate(name, "readings.csv", "sensors.csv")
    np.testing.assert_allclose(result.voltages[0], result.feeder.voltages, rtol=1e-3)
    assert cli("inspect", name, "--write-sensors", "sensors.csv")[0] == 2


def test_inspect_lists_what_looks_wrong(cli, opendss):
    script = (DOCS / "example/Master.dss").read_text()
    Path("sound.dss").write_text(script)
    assert "Nothing looks suspicious" in cli("inspect", "sound.dss")[1]
    faults = """New Line.tie bus1=school bus2=mill linecode=trunk length=1 units=km normamps=1
New Load.lost bus1=nowhere kv=12.47 kw=5
New Load.misrated bus1=farm.1 phases=1 kv=12.47 kw=5
New Load.empty bus1=mill kv=12.47 kw=0
Set voltagebases"""
    Path("odd.dss").write_text(script.replace("Set voltagebases", faults))
    status, out, _ = cli("inspect", "odd.dss")
    assert status == 0
    for concern in (
        "no source reaches nowhere",
        "rating .* line.tie",
        "rated voltage.* load.misrated",
        "no nominal.* load.empty",
        "1 loop",
    ):
        assert re.search(concern, out)


def test_a_recording_with_a_file_a_quantity(cli, public_data):
    kinds = {"power_real": "p", "power_imag": "q", "voltage_real": "vre", "voltage_imag": "vim"}
    files = [public_data / f"readings/oedisi-recorder/{name}.csv" for name in kinds]
    options = [f"--as={name}={quantity}" for name, quantity in kinds.items()]
    feeder = public_data / "feeders/smartds-p1u/Master.dss"
    assert cli("estimate", feeder, *files, *options, "--duplicates", "last", "--out", "out.csv")[0] == 0
    real, imaginary = (
        pd.read_csv(file, index_col="time").iloc[1:].rename(columns=str.lower) for file in files[2:]
    )
    volts = pd.read_csv("out.csv").pivot(index="time", columns="node", values="v")
    assert (volts / np.hypot(real, imaginary) - 1).abs().to_numpy().mean() < 0.001


def test_a_smart_meter_export_with_a_row_a_bus(cli, public_data):
    feeder, export = public_data / "feeders/iowa240/Master.dss", public_data / "readings/ami-long/loc1.csv"
    Path("sensors.csv").write_text(
        "channel,meter\np:load.load_1016,bus1:kw_reading\nq:load.load_1016,bus1:kvar_reading\n"
    )
    options = ["--sensors", "sensors.csv", "--as", "v_reading=ignore", "--devices", "loads.csv"]
    assert cli("estimate", feeder, export, *options)[0] == 0
    estimated = pd.read_csv("loads.csv").query("device == 'load.load_1016'")["p"]
    np.testing.assert_allclose(estimated, pd.read_csv(export)["kw_reading"], rtol=0.05)
