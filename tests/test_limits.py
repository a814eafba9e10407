"""What is too large, or would run a program, is refused."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from opendss_reference import BASES, TRUNK, small, write

import pydsse
from pydsse import limits
from pydsse.opendss import libraries
from pydsse.opendss.engine import empty_engine

pytestmark = pytest.mark.usefixtures("opendss")
resource = pytest.importorskip("resource")


def capped(*arguments):
    """With 4 GB of addresses and 30 s of processor time, of which a refusal needs a small part."""
    caps = (
        "import resource as r; r.setrlimit(r.RLIMIT_AS, (4 << 30,) * 2); r.setrlimit(r.RLIMIT_CPU, (30, 30))"
    )
    command = [
        sys.executable,
        "-c",
        f"{caps}; from pydsse.cli.main import main; main()",
        *map(str, arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def sparse(name, size):
    with Path(name).open("wb") as file:
        file.truncate(size)
    return name


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("redirect small.dss", "includes itself"),
        ("redirect twice0.dss", "includes of"),
        ("redirect huge.dss", "bytes in"),
        ("new loadshape.s npts=2000000000 mult=(1 2)", "npts is 2000000000"),
        ("new line.x bus1=a bus2=c Phases = 30000", "phases is 30000"),
        ("solve maxiterations=2000000000", "the limit is 100,000"),
    ],
)
def test_a_script_that_would_crash_or_never_end(command, cause):
    for k in range(40):
        write(f"twice{k}.dss", f"redirect twice{k + 1}.dss\n" * 2 * (k < 39))
    sparse("huge.dss", 8 << 30)
    assert cause in capped("inspect", small(after=command))


def test_requests_that_cannot_fit(series13):
    assert "the limit is 17,179,869,184" in capped("estimate", "ieee13", sparse("huge.csv", 20 << 30))
    assert "the limit is 20,000,000" in capped("generate", "ieee13", "--steps", 20_000_001)
    assert "limited to 4.3 GB" in capped("train", series13.path, "--width", 20_000, "--device", "cpu")
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["huge.csv"]


def test_many_slow_meters_on_the_steps_of_a_fast_one_cannot_fit():
    fast, *slow = [f"{part}:{node}" for part in "pqv" for node in pydsse.load_feeder("ieee123").nodes]
    time = pd.date_range("2024-01-01", periods=1_000_000, freq="s", name="time")
    pd.DataFrame({fast: 1.0}, time).to_parquet("fast.parquet")
    pd.DataFrame(1.0, time[::3600], slow).to_parquet("slow.parquet")
    assert "--every" in capped("estimate", "ieee123", "fast.parquet", "slow.parquet")


def test_a_dataset_that_the_disk_cannot_hold(cli, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10**9}))
    status, _, error = cli("generate", "ieee123", "--steps", 1_000_000)
    assert (status, "1.0 GB free" in error, list(Path("datasets").iterdir())) == (2, True, [])


@pytest.mark.parametrize(("limit", "size"), [("NODES", 9), ("SCRIPT_COMMANDS", 7)])
def test_a_feeder_at_a_limit_loads_and_one_beyond_does_not(monkeypatch, limit, size):
    monkeypatch.setattr(limits, limit, size)
    pydsse.load_feeder(path := write("plain.dss", TRUNK))
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(pydsse.InputError, match=f"the limit is {size - 1}"):
        pydsse.load_feeder(path)


def test_too_many_channels(monkeypatch):
    monkeypatch.setattr(limits, "CHANNELS", 2)
    with pytest.raises(pydsse.InputError, match="3 columns"):
        pydsse.estimate("ieee13", write("r.csv", "time,v:675.1,v:675.2\n2024-01-01,2400,2400\n"))


def test_a_clean_table_has_the_same_limits(monkeypatch):
    frame = pd.DataFrame(
        {"v:675.1": 2400.0, "v:675.2": 2400.0}, pd.date_range("2024-01-01", periods=100_000, freq="min")
    )
    frame.rename_axis("time").to_parquet("r.parquet")
    for name, value, readings, cause in (
        ("STEPS", 99_999, frame, "100,000 time stamps"),
        ("CHANNELS", 1, frame, "2 channels"),
        ("FILE_BYTES", 2_000_000, "r.parquet", "unpacked"),
        ("memory_bytes", lambda: 1e8, frame, "use estimate_to_files"),
    ):
        with monkeypatch.context() as patch, pytest.raises(pydsse.InputError, match=cause):
            patch.setattr(limits, name, value)
            pydsse.estimate("ieee13", readings)


def test_a_container_limits_the_memory(monkeypatch):
    monkeypatch.setattr(
        limits, "_CONTAINER_LIMITS", [write("none", "max\n"), write("some", "500000000\n"), "absent"]
    )
    assert limits.memory_bytes() == 5e8


@pytest.mark.parametrize(
    "body",
    [
        "doscmd touch {mark}",
        '"doscmd" touch {mark}',
        "var @run=doscmd\n@run touch {mark}",
        "set editor={program}\nsolve\nshow voltages\nfileedit {program}\nset showexport=yes\nexport voltages",
        'solve\n"export" voltages {mark}',
        "solve\n=export voltages {mark}",
        "solve\nCommand = export voltages {mark}",
        "solve\nvar @write=export\n@write voltages {mark}",
    ],
)
def test_a_script_starts_no_program_and_writes_no_file(cli, monkeypatch, body):
    monkeypatch.setenv("DSS_CAPI_ALLOW_DOSCMD", "1")
    mark = Path("mark").absolute()
    (program := write("editor", f"#!/bin/sh\ntouch {mark}\n")).chmod(0o755)
    assert cli("inspect", small(after=body.format(mark=mark, program=program)))[0] in (0, 2)
    assert sorted(path.name for path in Path().iterdir()) == ["editor", "small.dss"]


GENERATOR = "new generator.g bus1=b kv=12.47 kw=1"


@pytest.mark.parametrize(
    "body",
    [
        f"{GENERATOR} UserModel=x.so",
        f"{GENERATOR} us=x.so",
        f'{GENERATOR} "shaftmodel" = [x.so]',
        f"{GENERATOR} d=1 x.so",
        f"{GENERATOR} usermodel=none/../x.so",
        f"{GENERATOR}\n~ user=x.so",
        f"{GENERATOR}\nuser=x.so",
        f"{GENERATOR}\nedit g user=x.so",
        f"{GENERATOR}\nnew load.y bus1=b\nGenerator.g.user=x.so",
        f"{GENERATOR}\nnew load.y bus1=b\nselect generator.g\nm d=1, x.so",
        f"{GENERATOR}\nnew load.y bus1=b\nbatchedit generator..* user=x.so",
        f'{GENERATOR}\ngenerator.g.kw=(1" user="x.so)',
        f"{GENERATOR}\nnew load.y bus1=b\nset class=generator\nedit g user=x.so",
        "var @kind=generator\nnew @kind.g bus1=b user=x.so",
        "new object=storage.s bus1=b dynad=x.so",
        "new pvsystem.p bus1=b user=x.so",
        "new capcontrol.c user=x.so",
    ],
)
def test_a_script_loads_no_library(body):
    with pytest.raises(pydsse.InputError, match="would load a program library"):
        pydsse.load_feeder(small(body))


def test_what_only_resembles_a_library_is_read():
    body = f'{GENERATOR} usermodel=none shaftmodel=""\nnew line.generator bus1=b bus2=c linecode=wire u=km\n~ u=m'
    assert "generator.g" in pydsse.load_feeder(write("m.dss", f"{TRUNK}{body}\n{BASES}")).devices


def test_no_other_class_of_opendss_takes_a_library():
    found = set()
    with empty_engine("test") as engine:
        engine.run("new circuit.test")
        for kind in map(str.lower, engine.dss.Basic.Classes()):
            try:
                engine.run(f"new {kind}.x")
            except pydsse.InputError:
                assert engine.dss.Element.Name().lower() == f"{kind}.x"
            names = map(str.lower, engine.dss.Element.AllPropertyNames())
            found |= {(kind, name) for name in names if name.endswith(("dll", "usermodel", "shaftmodel"))}
    assert tuple(map(set, zip(*found, strict=True))) == (set(libraries.KINDS), set(libraries.PROPERTIES))
