"""pydsse fleet, on real dask schedulers and workers on loopback."""

import csv
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from opendss_reference import BASES, TRUNK, write

import pydsse
from pydsse.fleets.manifest import read_entries

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.usefixtures("opendss")

# Loaded into each worker. A file named after a feeder makes its worker die, or wait, halfway through writing.
FAULTS = """
import os, pathlib, signal, time
from pydsse.outputs.run import Run
def faulty(self, estimate, add=Run.add):
    here = pathlib.Path({folder!r})
    if (here / f"die-{{estimate.feeder.name}}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if (wait := here / f"wait-{{estimate.feeder.name}}").exists():
        wait.unlink()
        (here / "pid").write_text(str(os.getpid()))
        (here / "pid").rename(here / "waiting")
        time.sleep(120)
    return add(self, estimate)
def dask_setup(worker):
    Run.add = faulty
"""


@contextmanager
def running_cluster(folder, workers):
    """As a user would start one, with dask's own commands. Yields the scheduler's address."""
    (folder / "faults.py").write_text(FAULTS.format(folder=str(folder)))
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", "scheduler.json"]
    worker = [
        "--nworkers",
        str(workers),
        "--nthreads",
        "1",
        "--preload",
        "faults.py",
        "--local-directory",
        ".",
    ]
    environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1"}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in (["scheduler", "--port", "0"], ["worker", *worker]):
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *command, *common],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        until((folder / "scheduler.json").exists)
        with distributed.Client(
            scheduler_file=str(folder / "scheduler.json"), set_as_default=False
        ) as client:
            client.wait_for_workers(workers, timeout=120)
            address = client.scheduler.address
        yield address


def until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def scheduler(switches):
    with running_cluster(switches, 2) as address:
        yield address


def feeder(name, volts=(7200, 7200), kw=700):
    """Every node is metered, at bus b exactly so; 0.95 pu is 6,840 V. Returns its row of a manifest."""
    write(
        f"{name}/Master.dss",
        TRUNK.replace("circuit.small", f"circuit.{name}") + "redirect loads.dss\n" + BASES,
    )
    write(f"{name}/loads.dss", f"new load.x bus1=b kv=12.47 kw={kw} kvar=200\n")
    stamps = pd.date_range("2024-06-01", periods=len(volts), freq="h", name="time")
    pd.DataFrame({f"v:b.{phase}": volts for phase in (1, 2, 3)}, stamps).to_csv(f"{name}/now.csv")
    return {"name": name, "feeder": f"{name}/Master.dss", "readings": f"{name}/now.csv"}


def manifest(*rows):
    pd.DataFrame(rows).to_csv("fleet.csv", index=False)
    return "fleet.csv"


def statuses(rows):
    return {row["name"]: row["status"] for row in rows}


def voltages(name):
    return pd.read_parquet(f"results/fleet/feeders/{name}/voltages.parquet")


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_results_equal_estimate_and_train_and_the_worst_come_first(cli, scheduler, series13):
    table = pd.read_parquet(series13.path / "readings.parquet")
    for name, steps in {"past-1": slice(30), "past-2": slice(30, 60), "now": slice(60, 70)}.items():
        table[steps].to_parquet(f"{name}.parquet")
    sensors = series13.path / "sensors.csv"
    learned = {"feeder": "IEEE13", "readings": "now.parquet", "sensors": sensors, "history": "past-*.parquet"}
    manifest(
        feeder("calm"),
        feeder("once", [7200, 6600, 7200]),
        feeder("twice", [6600, 6600, 7200]),
        feeder("near", [6950, 7200]),
        learned | {"name": "=learned", "model": "WLS"},
    )
    tables = ("--table", "voltages.parquet", "--table", "lines.csv", "--reports")
    status, output, _ = cli("fleet", "fleet.csv", "--scheduler", scheduler, "--json", *tables)
    rows = [row for row in json.loads(output) if row["name"] != "=learned"]
    assert status == 0
    assert [(row["name"], row["steps_outside"]) for row in rows] == [
        ("twice", 2),
        ("once", 1),
        ("near", 0),
        ("calm", 0),
    ]
    assert names("results/fleet/feeders/once") == [
        "lines.csv",
        "report.html",
        "result.json",
        "voltages.parquet",
    ]

    summary = pd.read_csv("results/fleet/summary.csv", index_col="name")
    assert summary["rank"].tolist() == [1, 2, 3, 4, 5]
    assert summary.loc["'=learned", ["model", "results"]].tolist() == ["wls", "feeders/learned"]
    assert summary.loc["once", "nodes_outside"] == voltages("once").query("v_pu < 0.95")["node"].nunique()

    history = ("--readings", "past-1.parquet", "past-2.parquet", "--sensors", sensors)
    assert cli("train", "--model", "wls", "--feeder", "ieee13", *history, "--out", "model")[0] == 0
    assert cli("estimate", "model", "now.parquet", "--out", "learned.parquet")[0] == 0
    assert cli("estimate", "once/Master.dss", "once/now.csv", "--out", "once.parquet")[0] == 0
    for name in ("learned", "once"):
        pd.testing.assert_frame_equal(voltages(name), pd.read_parquet(f"{name}.parquet"), rtol=1e-6)


def test_a_bad_feeder_is_reported_and_stops_no_other(cli, scheduler):
    good, causes = feeder("good"), {}
    write("broken.dss", TRUNK + "new line.x bus1=a bus2=c linecode=absent\n")
    write("other.csv", "time,v:675.1\n2024-06-01,2400\n")
    rows = [good]
    for k, (change, cause) in enumerate(
        [
            ({"feeder": "absent.dss"}, "absent.dss does not exist"),
            ({"feeder": "broken.dss"}, "line 8"),
            ({"feeder": ""}, "no feeder"),
            ({"readings": ""}, "no readings"),
            ({"readings": "2025-*.csv"}, "2025-*.csv"),
            ({"readings": "other.csv"}, "675.1"),
            ({"sensors": "good"}, "no sensors file"),
            ({"history": good["readings"]}, "at least 24 steps"),
            ({"history": good["readings"], "model": "dt"}, "wls or bayes"),
        ]
    ):
        rows.append(good | change | {"name": f"bad{k}"})
        causes[f"bad{k}"] = cause
    status, output, errors = cli("fleet", manifest(*rows), "--scheduler", scheduler)
    summary = pd.read_csv("results/fleet/summary.csv", index_col="name")
    assert (status, summary.index[0], names("results/fleet/feeders")) == (2, "good", ["good"])
    assert "good" in output
    for (name, cause), line in zip(causes.items(), errors.splitlines()[:-1], strict=True):
        assert line == f"error: {name}: {summary.loc[name, 'error']}"
        assert cause in line


def test_a_rerun_redoes_only_what_changed(scheduler):
    week = 7200 + 20 * np.sin(np.arange(30))
    rows = [feeder(name) for name in ("same", "script", "readings", "damaged", "sensors")]
    for name in ("today", "history"):
        rows.append(feeder(name) | {"history": shutil.copy(feeder("past", week)["readings"], name + ".csv")})
    rows[4]["sensors"] = write("sensors.csv", "channel,sigma\nv:b.1,5\n").name

    def run(**options):
        found = pydsse.fleet(manifest(*rows), scheduler=scheduler, **options)
        return {row["name"] for row in found if row["status"] != "unchanged"}

    def identities():
        return {str(path.parent): path.stat().st_mtime_ns for path in Path("results").glob("*/*/*/*.json")}

    everything = {row["name"] for row in rows}
    assert run() == everything
    before = identities()
    Path("same/now.csv").touch()
    rows.reverse()
    assert (run(), identities()) == (set(), before)

    feeder("script", kw=900)  # only the included file differs
    stamp = Path("readings/now.csv").stat()
    feeder("readings", [7100, 7200])
    os.utime("readings/now.csv", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    feeder("today", [7100, 7200])
    shutil.copy(feeder("past", week + 30)["readings"], "history.csv")
    write("sensors.csv", "channel,sigma\nv:b.1,9\n")
    Path("results/fleet/feeders/damaged/voltages.parquet").write_text("")
    assert run() == everything - {"same"}
    assert {Path(path).parts[-2:] for path, _ in identities().items() & before.items()} == {
        ("feeders", "same"),
        ("models", "today"),
    }
    assert voltages("readings").query("node == 'b.1'")["v"].tolist() == pytest.approx([7100, 7200], abs=15)
    assert len(voltages("damaged")) == 18
    assert run(limits=(0.9, 1.1)) == run(limits=(0.9, 1.1), force=True) == everything


def test_a_killed_worker_loses_and_doubles_nothing(scheduler, switches):
    levels = {f"f{k}": 6900 + 20 * k for k in range(10)}
    manifest(*(feeder(name, [level] * 3) for name, level in levels.items()))
    (switches / "wait-f4").touch()
    command = [sys.executable, "-c", "from pydsse.cli.main import main; main()", "fleet", "fleet.csv"]
    with subprocess.Popen([*command, "--scheduler", scheduler, "--json"], stdout=subprocess.PIPE) as process:
        until((switches / "waiting").exists)
        try:
            assert list(Path("results/fleet/feeders").glob(".f4.*.partial"))
            with pytest.raises(pydsse.InputError, match="another fleet is writing"):
                pydsse.fleet("fleet.csv", scheduler=scheduler)
        finally:
            os.kill(int((switches / "waiting").read_text()), signal.SIGKILL)
        rows = json.loads(process.communicate(timeout=120)[0])
    assert process.returncode == 0
    assert [row["name"] for row in rows] == pd.read_csv("results/fleet/summary.csv")["name"].tolist()
    assert sorted(row["name"] for row in rows) == names("results/fleet/feeders") == list(levels)
    for name, level in levels.items():
        assert voltages(name).query("node == 'b.2'")["v"].tolist() == pytest.approx([level] * 3, abs=9)


def test_a_feeder_that_kills_its_workers_fails_alone(cli, scheduler, switches):
    (switches / "die-poison").touch()
    others = [f"f{k}" for k in range(4)]
    status, output, errors = cli(
        "fleet", manifest(*map(feeder, ["poison", *others])), "--scheduler", scheduler, "--json"
    )
    rows = json.loads(output)
    assert (status, rows[-1]["name"], rows[-1]["status"]) == (1, "poison", "failed")
    assert sorted(row["name"] for row in rows if row["rank"]) == others
    assert "poison: each worker that took it died" in errors


def test_a_worker_that_lacks_the_folder_says_so(scheduler):
    def unshare(*_):
        Path("results/fleet/.fleet").unlink(missing_ok=True)

    (row,) = pydsse.fleet(manifest(feeder("one")), scheduler=scheduler, progress=unshare)
    assert "every machine must have it" in row["error"]
    assert not Path("results/fleet/feeders").exists()


def test_losing_the_scheduler_ends_the_run(monkeypatch):
    monkeypatch.setattr("pydsse.fleets.cluster.CONNECT_SECONDS", 2)
    quiet = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=quiet) as cluster:
        closing = threading.Thread(target=lambda: (until(lambda: cluster.scheduler.tasks), cluster.close()))
        closing.start()
        with (
            pytest.warns(pydsse.PydsseWarning, match="no workers yet"),
            pytest.raises(pydsse.PydsseError, match="the scheduler is gone"),
        ):
            pydsse.fleet(manifest(feeder("one")), scheduler=cluster.scheduler_address)
        closing.join()


def test_the_local_cluster_is_private_silent_and_gone_afterwards(capfd):
    me, environment, listening, started = psutil.Process(), dict(os.environ), set(), set()
    earlier = {me, *me.children(recursive=True)}
    not_ours = {each.laddr for each in me.net_connections("inet")}

    def look(*_):
        started.update(set(me.children(recursive=True)) - earlier)
        for process in (me, *started):
            listening.update(
                each.laddr for each in process.net_connections("inet") if each.status == "LISTEN"
            )
        for address in listening - not_ours:
            assert address.ip == "127.0.0.1"
        assert not any("libtorch" in part.path for each in started for part in each.memory_maps())

    rows = pydsse.fleet(pd.DataFrame([feeder("one"), feeder("two")]), workers=2, progress=look)
    assert statuses(rows) == {"one": "estimated", "two": "estimated"}
    assert len(listening - not_ours) >= 5  # the scheduler, and two workers with their nannies
    assert [
        each for each in started if each.is_running() and "resource_tracker" not in str(each.cmdline())
    ] == []
    assert (capfd.readouterr(), dict(os.environ)) == (("", ""), environment)


def test_ctrl_c_stops_the_local_cluster_and_a_rerun_does_the_rest(scheduler):
    manifest(*(feeder(f"f{k}") for k in range(12)))
    code = (
        "import contextlib, os, signal, pydsse.cli.fleet, pydsse.cli.main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "interrupt = lambda task, done, total: done == 2 and os.killpg(0, signal.SIGINT)\n"
        "pydsse.cli.fleet.progress_bar = lambda: contextlib.nullcontext(interrupt)\n"
        "pydsse.cli.main.main()"
    )
    command = [sys.executable, "-c", code, "fleet", "fleet.csv", "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert (done.returncode, done.stderr) == (130, "error: interrupted\n")
    assert not Path("results/fleet/summary.csv").exists()
    finished = {name for name in names("results/fleet/feeders") if not name.startswith(".")}
    rows = pydsse.fleet("fleet.csv", scheduler=scheduler)
    assert {row["name"] for row in rows if row["status"] == "unchanged"} == finished
    assert len(finished) >= 2
    assert len(names("results/fleet/feeders")) == 12


def test_the_local_cluster_takes_no_work_without_its_key():
    from pydsse.fleets.cluster import local_client

    with local_client(1, 1) as client, pytest.raises(OSError):
        distributed.Client(client.scheduler.address.replace("tls:", "tcp:"), timeout=1, set_as_default=False)


def test_without_the_extra_the_command_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, error = cli("fleet", manifest(feeder("one")))
    assert (status, "pydsse[fleet]" in error) == (1, True)


CLEAN = "name,feeder,readings,sensors\n007,north/Master.dss,north/now.csv,\nSüd 1,ieee13,a b.csv,meters.csv\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("name,feeder,readings", "NAME,Feeder,Readings ").replace(",", " , "),
        "Our feeders,,,\n\n" + CLEAN + ",,,\n\n",
        None,
    ],
)
def test_a_manifest_reads_however_it_was_saved(text):
    if text is None:
        book = openpyxl.Workbook()
        for row in csv.reader(io.StringIO(CLEAN)):
            book.active.append(row)
        book.save("saved.xlsx")
    entries = read_entries(write("saved.csv", text) if text else "saved.xlsx")
    assert [(each.name, each.folder, each.feeder, each.readings, each.sensors) for each in entries] == [
        ("007", "007", "north/Master.dss", "north/now.csv", ""),
        ("Süd 1", "Süd-1", "ieee13", "a b.csv", "meters.csv"),
    ]


def test_every_feeder_has_its_own_folder_inside_the_output():
    rows = ["../../up,x,r", "A/1,x,r", "a 1,x,r", "..,x,r", ",north\\Master.dss,r", ",ieee13,a", ",ieee13,b"]
    entries = read_entries(write("m.csv", "\n".join(["name,feeder,readings", *rows])))
    assert [each.folder for each in entries] == "up A-1 a-1-2 feeder north-master ieee13 ieee13-2".split()


def test_paths_start_from_the_manifest(scheduler, monkeypatch):
    Path("our [new] data").mkdir()
    with monkeypatch.context() as inside:
        inside.chdir("our [new] data")
        manifest(feeder("one") | {"feeder": "one\\Master.dss", "readings": "one\\n*.csv"})
    assert statuses(pydsse.fleet("our [new] data/fleet.csv", scheduler=scheduler)) == {"one": "estimated"}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", "", "is empty"),
        ("feeder,readings\n", "", "lists no feeders"),
        ("name,feeder\na,ieee13\n", "", "needs the columns"),
        ("feeder,readings,sensor\nieee13,a,b\n", "", "is it sensors?"),
        ("name,feeder,readings\na,ieee13,a\na,ieee34,b\n", "", "more than one row"),
        (CLEAN, "--limits 95,105", "per unit"),
        (CLEAN, "--table volts.csv", "volts"),
        (CLEAN, "--table lines.txt", "must end in"),
        (CLEAN, "--table lines.csv --table lines.parquet", "each table once"),
        (CLEAN, "--workers 0", "workers"),
        (CLEAN, "--workers 2 --scheduler 127.0.0.1:CLOSED", "a scheduler has its own"),
        (CLEAN, "--scheduler 127.0.0.1:CLOSED", "no dask scheduler answers"),
        (CLEAN, "--scheduler nonsense://127.0.0.1:CLOSED", "no dask scheduler answers"),
        (CLEAN, "--out . --force", "no fleet wrote"),
        (CLEAN, "--out fleet.csv", "cannot be made"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, monkeypatch, text, options, cause):
    monkeypatch.setattr("pydsse.fleets.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = options.replace("CLOSED", str(closed.getsockname()[1]))
        status, output, error = cli("fleet", write("fleet.csv", text), *options.split())
    assert (status, output, error.count("\n"), names(".")) == (2, "", 1, ["fleet.csv"])
    assert cause in error


def test_feeders_are_calibrated_and_ranked_by_what_was_found(scheduler, cli):
    village = Path(__file__).parents[1] / "docs" / "example" / "Village.dss"
    rows = [feeder("unmetered", volts=(6500, 6500))]
    for name, errors in (("right", None), ("wrong", "phase=0.2")):
        data = pydsse.generate(village, steps=288, sensors="ami-kvarh", errors=errors, out=name)
        files = {"readings": f"{name}/readings.parquet", "sensors": f"{name}/sensors.csv"}
        rows.append({"name": name, "feeder": str(village), **files})
    pd.DataFrame(rows).to_csv("region.csv", index=False)
    command = "fleet", "region.csv", "--calibrate", "--scheduler", scheduler
    status, shown, notes = cli(*command)
    assert status == 0 and "customers misconnected" in shown and "unmetered: not calibrated" in notes

    summary = pd.read_csv("results/region/summary.csv").set_index("name")
    assert summary["rank"].fillna(0).to_dict() == {"wrong": 1, "right": 2, "unmetered": 0}
    assert summary["customers_misconnected"].tolist()[:2] == [6, 0]
    assert summary["model"].tolist() == ["bayes", "bayes", "nominal"]
    phases = pd.read_csv("results/region/findings.csv").query("kind == 'phase' and probability > 0.9")
    assert sorted(phases["name"] + phases["element"]) == sorted("wrong" + data.errors["element"])

    again = json.loads(cli(*command, "--rank", "voltages", "--json")[1])
    assert again[0]["name"] == "unmetered" and {row["status"] for row in again} == {"unchanged"}
    assert {row["found_phase"] for row in again} == {None, 0, 2}
    assert cli("fleet", "region.csv", "--rank", "findings")[0] == 2
