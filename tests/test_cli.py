"""generate, train, evaluate and bench, as a user types them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pydsse

GENERATE = ("generate", "ieee13", "--steps", "60", "--controls", "frozen")
KEYS = {
    "model",
    "path",
    "missing",
    "noise",
    "v_mae",
    "v_rmse",
    "i_mae",
    "i_rmse",
    "vmag_mae_pu",
    "vmag_rmse_pct",
    "vang_mae_rad",
}


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_the_main_job_with_no_paths(cli):
    assert cli(*GENERATE)[0] == cli(*GENERATE, "--seed", "1")[0] == 0
    assert names("datasets") == ["ieee13", "ieee13-2"]
    for model in (("dt", "--missing", "0.4"), ("mlp", "--physics", "layer")):
        status, _, notes = cli("train", "--epochs", "1", "--model", *model)
        assert status == 0
        assert "ieee13-2" in notes
    status, output, _ = cli(
        "evaluate", "--json", "--missing", "0,0.4", "--noise", "0,0.05", "--gaps", "outage"
    )
    rows = json.loads(output)
    assert status == 0
    assert all(row.keys() >= KEYS for row in rows)
    assert sorted((row["model"], row["missing"], row["noise"]) for row in rows) == [
        (model, missing, noise)
        for model in ("dt", "mlp", "no-readings")
        for missing in (0, 0.4)
        for noise in (0, 0.05)
    ]
    voltages = pydsse.load_dataset("datasets/ieee13-2").truth.voltages
    of_the_mean = np.abs(voltages[48:] - voltages[:48].mean(axis=0)).mean()
    assert [row["v_mae"] for row in rows if row["model"] == "no-readings"] == pytest.approx([of_the_mean] * 4)
    status, output, _ = cli("evaluate")
    assert (status, output.count("no-readings"), output.count("40%")) == (0, 3, 3)


def test_an_existing_output_needs_force(cli):
    assert cli(*GENERATE, "--out", "data")[0] == 0
    status, _, error = cli(*GENERATE, "--out", "data", "--steps", "30")
    assert (status, "--force" in error, pydsse.load_dataset("data").steps) == (2, True, 60)
    assert cli(*GENERATE, "--out", "data", "--steps", "30", "--force")[0] == 0
    assert (pydsse.load_dataset("data").steps, names(".")) == (30, ["data"])
    train = ("train", "data", "--model", "mlp", "--epochs", "1", "--out", "model")
    assert [cli(*train)[0], cli(*train)[0], cli(*train, "--force")[0]] == [0, 2, 0]
    assert cli(*GENERATE, "--out", "model", "--force")[0] == 2
    assert pydsse.load_model("model").kind == "mlp"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("simulate", "simulate"),
        ("generate", "FEEDER"),
        ("generate ieee14", "ieee14"),
        ("generate ieee13 --steps many", "--steps"),
        ("generate ieee13 --steps 0", "steps"),
        ("generate ieee13 --steps 99999999999", "steps"),
        ("generate ieee13 --start -1", "start"),
        ("generate ieee13 --seed -1", "seed"),
        ("generate ieee13 --scenario yearly", "yearly"),
        ("generate ieee13 --controls off", "off"),
        ("generate ieee13 --source-drift 1", "drift"),
        ("generate ieee13 --source-drift nan", "drift"),
        ("generate ieee13 --pv -1", "pv"),
        ("generate ieee13 --missing 40", "missing"),
        ("generate ieee13 --gaps all", "all"),
        ("generate ieee13 --sensors absent.csv", "absent.csv"),
        ("generate ieee13 --profiles absent.csv", "absent.csv"),
        ("generate ieee13 --scenario uniform --start 5", "start"),
        ("train", "pydsse generate"),
        ("train absent", "absent"),
        ("train DATA --model forest", "forest"),
        ("train DATA --missing 40", "missing"),
        ("train DATA --physics maybe", "maybe"),
        ("train DATA --epochs 0", "epochs"),
        ("train DATA --device tpu", "tpu"),
        ("evaluate", "pydsse generate"),
        ("evaluate absent", "absent"),
        ("evaluate DATA", "model"),
        ("bench everything", "everything"),
        ("bench --feeder ieee14", "ieee14"),
        ("bench --batch 0", "batch"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, series13, command, named):
    status, output, error = cli(*(series13.path if word == "DATA" else word for word in command.split()))
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert named in error
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_the_power_flow_benchmark(cli, opendss):
    status, output, _ = cli(
        "benchmark", "powerflow", "--feeder", "ieee13", "--batch", "16", "--device", "cpu", "--json"
    )
    assert status == 0
    assert all(row["feeder"] == "ieee13" and row["ratios"] for row in json.loads(output))


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_help_imports_nothing_heavy():
    done = python(
        "import sys; from pydsse.cli.main import run; run(['--help']); print(*sys.modules, file=sys.stderr)"
    )
    assert "generate" in done.stdout
    assert not {"torch", "opendssdirect", "numpy", "pandas"} & set(done.stderr.split())


def test_the_kernel_benchmark_and_frozen_built_ins_need_no_opendss():
    done = python(
        "import sys; sys.modules.update(opendssdirect=None, dss=None); from pydsse.cli.main import run\n"
        "run('bench kernel --feeder ieee13 --batch 4 --device cpu --json'.split()); sys.stdout = sys.stderr\n"
        f"print(run({list(GENERATE)}), run(['generate', 'ieee13']))"
    )
    rows = json.loads(done.stdout)
    assert {row["pass"] for row in rows} == {"forward", "forward+backward"}
    assert rows[0]["seconds"].keys() >= {"pydsse", "torch_dense", "torch_csr", "scipy_by_hand", "floor"}
    assert done.stderr.splitlines()[-2:] == [
        "error: this needs OpenDSS, which is not installed: pip install opendssdirect.py",
        "0 1",
    ]
