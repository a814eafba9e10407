"""`pydsse watch` as a service: a real process, with real signals and files that really cannot be written."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from watching import Process, assert_as_estimated, summary

import pydsse

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits"),
    pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning"),
]


@pytest.fixture
def readings(series13):
    return pd.read_parquet(series13.path / "readings.parquet").set_index("time")[:120]


@pytest.fixture
def start(series13):
    Path("in").mkdir()
    pydsse.train(series13, model="bayes", out="model")
    started = []

    def started_process():
        started.append(Process("model", "in", "--out", "out", "--patience", "1000"))
        started[-1].says("watching in")
        return started[-1]

    yield started_process
    for process in started:
        process.kill()


def test_a_service_takes_files_through_a_kill_and_a_full_disk(start, readings, cli):
    import resource

    duckdb = pytest.importorskip("duckdb")
    live, late = readings.iloc[:, ::2], readings.iloc[:60, 1::2]
    live[:20].to_csv("in/before.csv")
    process = start()
    status, _, error = cli("watch", "model", "in", "--out", "out", "--once")
    assert status == 2 and "another watcher" in error

    text = live[20:40].to_csv().rstrip()
    with Path("growing.csv").open("w") as file:
        print(text[:-4], end="", file=file, flush=True)
        Path("growing.csv").rename("in/growing.csv")
        Path("in/bad.csv").write_text("time,v:675.1\nnoon,2400\n")
        process.says("took in/before.csv", "waiting for in/growing.csv", "skipped in/bad.csv")
        assert len(pd.read_parquet("out/steps")) == 39
        print(text[-4:], file=file)
    process.says("took in/growing.csv")

    live[40:80].to_parquet("in/.copying")
    Path("in/.copying").rename("in/renamed.parquet")
    process.says("took in/renamed.parquet")
    process.kill()  # while it draws the report, or soon after
    Path("in/before.csv").unlink()
    live[80:100].to_csv("in/meanwhile.csv")
    process = start()
    process.says("took in/meanwhile.csv")
    assert sum("took" in line for line in process.log) == 1

    limits = resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (20_000, limits[1]))
    Path("in/ami").mkdir()
    late.to_csv("in/ami/yesterday.csv.gz")
    process.says("cannot be written")
    query = "SELECT count(*), count(DISTINCT (time, node)) FROM 'out/voltages/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(100 * 41, 100 * 41)]
    resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, limits)
    process.says("took in/ami/yesterday.csv.gz", "revising 100", "all is well again")
    assert process.stop() == 0

    result = assert_as_estimated("model", [live[:100], late])
    assert summary()["steps"] == 100 and [each["file"] for each in summary()["skipped"]] == ["bad.csv"]
    assert summary()["lowest"]["v_pu"] >= (np.abs(result.voltages) / result.feeder.base_volts).min() - 1e-3
    assert "100 steps" in Path("out/report.html").read_text(encoding="utf-8")
    assert "load.671" in pd.read_parquet("out/assets.parquet").to_csv()
    assert list(pd.read_parquet("out/events.parquet")) == list(result.events)
