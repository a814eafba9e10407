"""Ctrl-C, a kill, a full disk and two commands at once leave whole outputs or none, and harm no earlier one."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
from opendss_reference import small, write

import pydsse
from pydsse.storage import staging

resource = pytest.importorskip("resource")

# The real command, which signals itself once it has written part of its output.
SIGNALLED = """
import os, signal, sys, pydsse.outputs.run, pydsse.storage.manifests as manifests
from pydsse.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
number = int(sys.argv.pop(1))
manifests.write_manifest = pydsse.outputs.run.Run.add = lambda *_: os.kill(os.getpid(), number)
main()
"""
COMMANDS = {
    "generate": "generate ieee13 --steps 200 --controls frozen --out output",
    "train": "train DATA --model wls --out output",
    "estimate": "estimate ieee13 DATA/readings.parquet --out output.csv --lines lines.parquet",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return pydsse.generate(
        "ieee13", steps=40, controls="frozen", out=tmp_path_factory.mktemp("short") / "data"
    ).path


@pytest.fixture(params=COMMANDS)
def command(request, data):
    return [word.replace("DATA", str(data)) for word in COMMANDS[request.param].split()]


def contents(hidden=True):
    return {
        str(path): path.is_file() and path.read_bytes()
        for path in Path().rglob("*")
        if hidden or not path.parts[0].startswith(".")
    }


@contextmanager
def full_disk(room_bytes):
    """The system fails each write beyond this size of a file, in every library alike."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_a_signal_harms_no_earlier_output(cli, command, number):
    assert cli(*command)[0] == 0
    before = contents()
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(int(number)), *command, "--force"],
        capture_output=True,
        text=True,
    )
    if number == signal.SIGKILL:
        assert (done.returncode, contents(hidden=False)) == (-number, before)
        assert contents() != before
        assert cli(*command, "--force")[0] == 0
        assert contents().keys() == before.keys()
    else:
        assert (done.returncode, done.stderr, contents()) == (130, "error: interrupted\n", before)


@pytest.mark.parametrize("room_bytes", [0, 3000, 20_000])
def test_a_full_disk_leaves_nothing_and_harms_nothing(cli, command, room_bytes):
    for _ in ("with no earlier output", "with one"):
        before = contents()
        with full_disk(room_bytes):
            status, output, error = cli(*command, "--force")
        assert (status, output, error.count("\n"), contents()) == (1, "", 1, before)
        assert "cannot be written: File too large" in error
        assert cli(*command, "--force")[0] == 0


def test_a_disk_that_fills_with_the_last_table_keeps_every_earlier_table(cli, data):
    command = ("estimate", "ieee13", data / "readings.parquet", "--out", "v.parquet", "--status", "steps.csv")
    assert cli(*command)[0] == 0
    size = Path("v.parquet").stat().st_size
    write("steps.csv", "earlier")
    before = contents()
    with full_disk(size - 1):  # only the footer, which is written on closing, does not fit
        assert cli(*command, "--force")[0] == 1
    assert contents() == before


def test_a_network_survives_a_full_disk_and_resumes(cli, data):
    def fill_after_an_epoch(task, done, total):
        if list(Path().glob(".*.checkpoint")):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    options = {"epochs": 3, "width": 8, "device": "cpu"}
    with full_disk(1 << 30), pytest.raises(OSError, match="cannot be written"):
        pydsse.train(data, "mlp", out="model", progress=fill_after_an_epoch, **options)
    assert [path.suffix for path in Path().iterdir()] == [".checkpoint"]
    pydsse.train(data, "mlp", out="model", resume=True, **options)
    pydsse.train(data, "mlp", out="unbroken", **options)
    assert Path("model/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()


@pytest.mark.parametrize("renames", range(1, 5))
@pytest.mark.parametrize("after", [False, True])
def test_ctrl_c_at_any_moment_of_a_replacement_leaves_one_whole_dataset(monkeypatch, data, renames, after):
    shutil.copytree(data, "output")
    rename, calls = Path.rename, []

    def interrupted(path, target):
        calls.append(path)
        try:
            return rename(path, target) if after or len(calls) != renames else None
        finally:
            if len(calls) == renames:
                raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pydsse.generate("ieee13", steps=12, controls="frozen", out="output", force=True)
    steps = sorted(len(pydsse.load_dataset(path).truth.voltages) for path in Path().iterdir())
    assert Path("output").exists()
    assert steps in ([40], [12], [12, 40])


def at_once(count, job):
    """Each job calls `meet`, which returns when all have. The results are theirs, or their errors."""
    barrier = Barrier(count, timeout=60)
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(job, k, barrier.wait) for k in range(count)]
    return [future.exception() or future.result() for future in futures]


@pytest.mark.parametrize("out", [None, "output"])
def test_commands_at_once_never_share_a_folder(out):
    def job(k, meet):
        with staging.staged_folder("dataset", out, "feeder") as staged:
            (staged.path / "owner").write_text(str(k))
            meet()
        return staged.final

    results = at_once(6, job)
    winners = {k: path for k, path in enumerate(results) if not isinstance(path, pydsse.InputError)}
    assert len(winners) == len(list(Path().rglob("owner"))) == (1 if out else 6)
    assert all((path / "owner").read_text() == str(k) for k, path in winners.items())


def test_commands_at_once_never_share_a_file():
    def job(k, meet):
        with staging.staged_file(name) as partial:
            partial.write_text(str(k))
            meet()
        return k

    for name in (names := [f"{attempt}.csv" for attempt in range(30)]):
        (winner,) = [k for k in at_once(4, job) if not isinstance(k, pydsse.InputError)]
        assert Path(name).read_text() == str(winner)
    assert contents().keys() == set(names)


def test_a_file_system_without_links(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    with staging.staged_file("new.csv") as partial:
        partial.write_text("whole")
    assert contents() == {"new.csv": b"whole"}


def test_a_roundabout_path_is_no_way_past_force():
    write("earlier.csv", "earlier")
    with pytest.raises(pydsse.InputError, match="--force"), staging.staged_file("absent/../earlier.csv"):
        pass
    assert contents() == {"earlier.csv": b"earlier"}


def test_force_keeps_a_private_file_private():
    write("private.csv", "earlier").chmod(0o600)
    with staging.staged_file("private.csv", force=True) as partial:
        partial.write_text("later")
    assert (Path("private.csv").stat().st_mode & 0o777, contents()) == (0o600, {"private.csv": b"later"})


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("estimate small.dss now.csv --out now.csv", "is an input"),
        ("estimate small.dss now.csv --out link.csv", "is an input"),
        ("estimate small.dss now.csv --sensors meters.csv --out meters.csv", "is an input"),
        ("estimate small.dss now.csv --report small.dss", "is an input"),
        ("estimate small.dss now.csv --report parts/shapes.dss", "is an input"),
        ("estimate small.dss now.csv --out parts/kw.csv", "is an input"),
        ("estimate small.dss now.csv --lines xy.csv", "is an input"),
        ("estimate model data/readings.parquet --report model/model.json", "is an input"),
        ("estimate small.dss now.csv --report pipe", "a folder or a device"),
        ("estimate small.dss now.csv --report parts", "a folder or a device"),
        ("inspect small.dss --write-readings parts/kw.csv", "is an input"),
        ("evaluate model --data data --report data/sensors.csv", "is an input"),
        ("generate ieee13 --sensors data/sensors.csv --out data", "holds the input sensors.csv"),
        ("generate ieee13 --profiles data/readings.parquet --out data", "holds the input"),
        ("generate small.dss --out parts", "not a pydsse dataset"),
        ("generate ieee13 --out tracked", "also holds .git"),
        ("generate ieee13 --out .", "the working folder"),
        ("train data --model wls --out data", "not a pydsse model"),
    ],
)
def test_force_never_replaces_an_input_or_a_users_file(cli, opendss, data, command, cause):
    small("redirect parts/shapes.dss", "buscoords xy.csv")
    write("parts/shapes.dss", "new loadshape.s npts=2 interval=1 mult=(file=KW.csv)")
    for name, text in {
        "parts/kw.csv": "1\n2\n",
        "xy.csv": "a,1,2\n",
        "meters.csv": "channel\nv:b.1\n",
    }.items():
        write(name, text)
    Path("link.csv").symlink_to(write("now.csv", "time,v:b.1\n2024-01-01,7200\n"))
    os.mkfifo("pipe")
    shutil.copytree(data, "data")
    Path(shutil.copytree(data, "tracked"), ".git").mkdir()
    if " model " in command:
        pydsse.train("data", "wls", out="model")
    before = contents()
    status, _, error = cli(*command.split(), "--force")
    assert (status, error.count("\n"), contents()) == (2, 1, before)
    assert cause in error


def test_one_seed_gives_one_result_at_any_thread_count(opendss):
    commands = [
        "generate ieee34 --steps 150 --missing 0.1 --seed 3 --out data",
        "train data --model bayes --missing 0.1 --seed 3 --out model",
        "estimate model data/readings.parquet --out voltages.parquet",
    ]
    code = f"from pydsse.cli.main import run; assert not any(run(each.split()) for each in {commands})"
    for threads in "13":
        Path(threads).mkdir()
        environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
        subprocess.run([sys.executable, "-c", code], cwd=threads, env=environment, check=True)
    for name in ("readings.parquet", "voltages.npy", "state.npy"):
        assert Path("1/data", name).read_bytes() == Path("3/data", name).read_bytes()
    np.testing.assert_allclose(*(pd.read_parquet(f"{k}/voltages.parquet")["v"] for k in "13"), rtol=1e-8)
