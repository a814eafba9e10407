"""What a watcher makes of the files that it finds. test_watch_process.py runs it as a service."""

import contextlib
import errno
import gc
import gzip
import os
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from field import Field
from opendss_reference import Reference
from watching import assert_as_estimated, summary

import pydsse
from pydsse.estimator import tracking
from pydsse.live import backlog, estimation, follower, inbox, parts, publishing, run, state

pytestmark = pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")


@pytest.fixture(scope="module")
def town(opendss, tmp_path_factory):
    folder = tmp_path_factory.mktemp("town")
    return Field(folder, lambda path: Reference(path, folder), steps=420)


@pytest.fixture(scope="module")
def model(town, tmp_path_factory):
    history = [town.scada[:96], town.meters(steps=slice(96))]
    out = tmp_path_factory.mktemp("model") / "bayes"
    return pydsse.train(model="bayes", feeder=town.path, readings=history, out=out)


@pytest.fixture(autouse=True)
def _an_inbox(_in_a_scratch_folder, monkeypatch):
    Path("in").mkdir()
    monkeypatch.setattr(inbox, "QUIET_SECONDS", 0)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it is slow in a process that has run many tests
    monkeypatch.setattr(publishing.estimates, "page", lambda *_: "")  # the real process makes these two
    monkeypatch.setattr(publishing, "whole_table", lambda *_: pd.DataFrame())


def take(subject, **options):
    notices = []
    pydsse.watch(subject, "in", "out", once=True, notify=notices.append, **{"patience": 0} | options)
    return notices


def named(notices, kind):
    return {notice.file: notice.text for notice in notices if notice.kind == kind}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def follow(subject, *acts, **options):
    """Does each act when the watcher has taken, skipped or begun to wait for a file. The first comes at its start."""
    notices, waiting, stop = [], list(acts), threading.Event()

    def notify(notice):
        notices.append(notice)
        if notice.kind in ("started", "taken", "skipped", "waiting"):
            waiting.pop(0)() if waiting else stop.set()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inbox, "LISTING_SECONDS", 0)
        patch.setattr(inbox, "LISTING_SHARE", np.inf)
        patch.setattr(inbox, "TICK_SECONDS", 0.01)
        pydsse.watch(subject, "in", "out", stop=stop, notify=notify, **{"patience": 1e6} | options)
    return notices


def drop(name, table):
    return lambda: table.to_csv(f"in/{name}", index="time" not in table)


def test_late_meters_revise_the_past_of_a_bare_feeder(town):
    scada, meters = town.scada[270:310], town.meters(steps=slice(270, 300))
    first, second = drop("a.csv", scada[:25]), drop("b.csv", scada[25:])
    notices = follow(town.path, first, second, drop("ami.csv", meters), tables=["lines"])
    result = assert_as_estimated(town.path, [scada, meters])
    assert notices[-1].text.endswith("revising 38")
    assert names_in("out/voltages") == ["2025-05-05.parquet", "2025-05-06.parquet"]
    np.testing.assert_allclose(pd.read_parquet("out/lines")["i"], pydsse.to_frame(result, "lines")["i"], 1e-4)
    expected = pydsse.estimate_to_files(town.path, [scada, meters], causal=True)
    assert {key: summary()[key] for key in ("steps", "start", "end", "missing")}.items() <= expected.items()
    assert summary()["lowest"] == expected["lowest"] | {"v_pu": pytest.approx(expected["lowest"]["v_pu"])}


@pytest.mark.parametrize("export", ["interval", "register", "faster", "jitter"])
def test_files_of_one_stamp_mean_what_they_would_together(town, model, export):
    scada, meters, layout = town.scada[96:105], town.meters(steps=slice(96, 105)), None
    subject = town.path if export == "interval" else model  # which has not learned the interval
    if export == "register":
        meters["kwh"] = 50_000 + meters.groupby("meter")["kwh"].cumsum()
        layout = pydsse.Layout(energy="total")
    if export == "faster":
        layout = pydsse.Layout(every="15min")
    if export == "jitter":
        scada = scada.set_axis(scada.index + pd.to_timedelta([1, -2, 3] * 3, "s")).rename_axis("time")
    acts = []
    for k, (_, rows) in enumerate(meters.groupby("time")):
        acts += [
            drop(f"s{k}a.csv", scada[3 * k : 3 * k + 1]),
            drop(f"s{k}b.csv", scada[3 * k + 1 : 3 * k + 3]),
        ]
        acts += [drop(f"m{k}.csv", rows)]
    assert not named(follow(subject, *acts[:7], layout=layout), "skipped")
    assert not named(follow(subject, *acts[7:], layout=layout), "skipped")
    assert_as_estimated(subject, sorted(Path("in").iterdir()), layout=layout)


def test_the_hour_that_comes_twice_may_come_in_several_files(town, model):
    time = pd.date_range("2025-11-02 05:30", periods=7, freq="30min", tz="UTC", name="time")
    scada = town.scada[96:103].set_axis(time.tz_convert("America/Chicago"))
    local, layout = scada.tz_localize(None), pydsse.Layout(timezone="America/Chicago")
    for k, rows in enumerate([local[:2], local[2:3], local[3:4]]):  # up to the second 01:00
        rows.to_csv(f"in/{k}.csv")
    take(model, layout=layout)
    local[4:].to_csv("in/3.csv")
    take(model, layout=layout)
    assert_as_estimated(model, scada)


def test_a_number_that_is_cut_is_waited_for(town, model):
    text = town.scada[96:100].to_csv().encode()
    path, seen = Path("in/scada.csv"), []

    def finish():
        seen.append(pd.read_parquet("out/steps")["time"].tolist())
        path.write_bytes(text)

    notices = follow(model, lambda: path.write_bytes(text[:-5]), finish)
    assert seen == [town.scada.index[96:99].tolist()]
    assert "last line" in named(notices, "waiting")["scada.csv"]
    assert_as_estimated(model, town.scada[96:100])


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz", "a.xlsx", "header.csv", "empty.csv", "utf16.csv"])
def test_half_a_file_is_waited_for(town, model, name):
    scada, layout = town.scada[96:100], None
    if name.endswith((".parquet", ".xlsx")):
        (scada.to_parquet if name.endswith("parquet") else scada.to_excel)(name)
        whole = Path(name).read_bytes()
    elif name == "utf16.csv":
        whole, layout = scada.to_csv().encode("utf-16"), pydsse.Layout(encoding="utf-16")
    else:
        whole = (gzip.compress if name.endswith("gz") else bytes)(scada.to_csv().encode())
    cut = {"header.csv": whole.find(b"\n") + 1, "empty.csv": 0}.get(name, len(whole) - 7)
    path = Path("in", name)
    notices = follow(
        model, lambda: path.write_bytes(whole[:cut]), lambda: path.write_bytes(whole), layout=layout
    )
    assert [each.kind for each in notices if each.file] == ["waiting", "taken"]
    assert_as_estimated(model, scada)


def test_a_last_line_with_no_end_is_taken_once_nothing_follows(town, model):
    Path("in/a.csv").write_text(town.scada[96:100].to_csv().rstrip())
    assert list(named(take(model, patience=0.05), "taken")) == ["a.csv"]
    assert_as_estimated(model, town.scada[96:100])


def test_bad_files_are_named_and_the_others_taken(town, model):
    scada = town.scada[96:110]
    scada[:7].to_csv("in/a.csv")
    scada[7:].to_csv("in/z.csv")
    Path("in/number.csv").write_text("time,v:sub.1\n2025-05-05 08:10,7x00\n")
    Path("in/letter.txt").write_text("Dear all,\nthe meters follow.\n")
    Path("in/torn.parquet").write_bytes(b"PAR1 and no more")
    scada[9:].tz_localize("UTC").to_csv("in/zone.csv")
    (scada[9:12] * ([1] * 6 + [1e-3] * 3)).to_csv("in/kilovolts.csv")
    (scada[9:11] * ([1e3] * 6 + [1] * 3)).to_csv("in/watts.csv")
    scada[:2].shift(freq="70000D").to_csv("in/future.csv")
    for name in ("in/.a.csv.Xy12", "in/b.csv.part", "in/~$b.xlsx", "in/b.tmp"):
        Path(name).write_text("nothing yet")
    if hasattr(os, "mkfifo"):
        os.mkfifo("in/pipe")
    skipped = named(take(model), "skipped")
    assert set(skipped) == {"letter.txt", "torn.parquet"} | {
        f"{name}.csv" for name in ("number", "zone", "future", "kilovolts", "watts")
    }
    assert "7x00" in skipped["number.csv"] and "future" in skipped["future.csv"]
    assert "pydsse-" not in "".join(skipped.values())
    assert {each["file"] for each in summary()["skipped"]} == set(skipped)
    assert_as_estimated(model, scada)


def test_wrong_units_are_skipped_until_an_option_mends_them(town, model):
    scada = town.scada[96:110]
    (scada * ([1] * 6 + [1e-3] * 3)).to_csv("in/a.csv")
    with pytest.warns(pydsse.PydsseWarning, match=r"skipped in.a\.csv.*--unit"):
        assert pydsse.watch(model, "in", "out", once=True)["steps"] == 0
    take(model, layout=pydsse.Layout(units={"v": "kV"}))
    assert summary()["skipped"] == []
    assert_as_estimated(model, scada)


def test_a_blackout_is_not_taken_for_a_wrong_unit(town, model):
    scada = town.scada[96:108].copy()
    scada[8:] *= 2e-4
    notices = follow(model, drop("a.csv", scada[:8]), drop("b.csv", scada[8:]))
    assert list(named(notices, "taken")) == ["a.csv", "b.csv"]
    events = assert_as_estimated(model, scada, layout=pydsse.Layout(unit_check=False)).events
    pd.testing.assert_frame_equal(pd.read_parquet("out/events.parquet"), events, check_dtype=False)


def test_a_replaced_file_revises_and_a_moved_one_does_not(town, model):
    scada = town.scada[96:110]
    wrong = scada.copy()
    wrong.iloc[5, 6:] += 20
    wrong.to_csv("in/a.csv")
    take(model)
    scada[5:6].to_csv("in/mended.csv")
    assert "3 earlier readings" in named(take(model), "note")[None]
    Path("in/done").mkdir()
    Path("in/a.csv").rename("in/done/a.csv")
    assert not named(take(model), "taken")
    assert_as_estimated(model, scada)

    before = Path("in/mended.csv").stat()
    wrong[5:6].to_csv("in/mended.csv")
    os.utime("in/mended.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    take(model)
    assert_as_estimated(model, wrong)


def test_options_name_files_without_their_dates(town, model):
    scada = town.scada[96:104]
    volts = scada.iloc[:, 6:].rename(columns=lambda name: name[2:]) / 1000
    layout = pydsse.Layout(quantities={"volts": "v", "log": "ignore"}, units={"volts": "kV"})
    acts = [drop("head.csv", scada.iloc[:, :6]), drop("volts_2025-05-05.csv", volts[:4])]
    Path("in/log-1.txt").write_text("started\nstopped\n")
    notices = follow(model, *acts, drop("Volts20250506.csv", volts[4:]), layout=layout)
    assert not named(notices, "skipped") and named(notices, "note")[None].endswith("named volts")
    assert_as_estimated(model, scada)


def test_a_backlog_longer_than_what_is_kept_is_taken_in_order_of_time(town, model, monkeypatch):
    for module, name, value in [
        *((module, "KEPT_STEPS", 96) for module in (tracking, follower)),
        (tracking, "COVERED", 2),
        (backlog, "_OVERLAP_STAMPS", 48),
        (backlog, "BATCH_BYTES", 1),
        (follower, "CHUNK_STEPS", 32),
        (estimation, "SAVING_STEPS", 32),
        (parts, "PART_ROWS", 3000),
    ]:
        monkeypatch.setattr(module, name, value)
    for first in range(96, 420, 54):
        town.scada[first : first + 54].to_parquet(f"in/scada-{1000 - first}.parquet")
        town.meters(steps=slice(first, first + 54)).to_csv(f"in/ami-{first}.csv", index=False)
    assert len(named(take(model, window="2h"), "taken")) == 12
    assert_as_estimated(model, [town.scada[96:], town.meters(steps=slice(96, None))])
    assert summary()["steps"] == 24 and len(names_in("out/voltages")) > 4
    with state.opened(Path("out"), model) as kept:
        assert max(len(block.time) for block in kept.rows().blocks) < 240

    town.scada[:50].to_csv("in/old.csv")
    assert "can be revised" in named(take(model), "skipped")["old.csv"]
    assert_as_estimated(model, [town.scada[96:], town.meters(steps=slice(96, None))])


def test_a_switch_that_starts_reporting_and_a_new_sigma_are_followed(town, model, monkeypatch):
    monkeypatch.setattr(estimation, "SAVING_STEPS", 1)
    scada = town.scada[96:116]
    reports = pd.DataFrame({"status:line.m3": 1.0}, scada.index[8:10])
    follow(model, drop("a.csv", scada[:8]), drop("b.csv", scada[8:10].join(reports)))
    follow(model, drop("c.csv", scada[10:15]))
    assert_as_estimated(model, [scada[:15], reports])
    follow(model, drop("d.csv", scada[15:]), layout=pydsse.Layout(sigmas={"v": "2%"}))
    sigma = pd.read_parquet("out/voltages").query("node == 'sub.1'")["v_sigma"].to_numpy()
    assert sigma[-1] > 1.5 * sigma[14] and summary()["steps"] == 20


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_killed", [True, False])
def test_it_goes_on_after_a_failure_at_any_write(town, model, monkeypatch, is_killed):
    """Each try fails one write later than the last. A full disk is waited out, and a kill needs a new start."""
    monkeypatch.setattr(estimation, "SAVING_STEPS", 1)
    scada, meters = town.scada[270:282], town.meters(steps=slice(270, 279))
    scada[:9].to_csv("in/a.csv")
    take(model)
    scada[9:].to_csv("in/b.csv")
    meters.to_csv("in/ami.csv", index=False)
    rename, writes, tries, stop = Path.replace, 0, 1, threading.Event()

    def failing(partial, target):
        nonlocal writes, tries
        if (writes := writes + 1) == tries:
            writes, tries = 0, tries + 1
            found = pd.read_parquet("out/voltages")
            assert not found.duplicated(["time", "node"]).any() and found["time"].nunique() >= 9
            raise Killed if is_killed else OSError(errno.ENOSPC, "No space left on device")
        rename(partial, target)

    def notify(notice):
        assert notice.kind != "skipped", notice.text
        if notice.kind == "taken":
            stop.set()

    monkeypatch.setattr(Path, "replace", failing)
    monkeypatch.setattr(run, "RETRY_SECONDS", 0)
    monkeypatch.setattr(inbox, "TICK_SECONDS", 0.01)
    while not stop.is_set():
        with contextlib.suppress(Killed):
            pydsse.watch(model, "in", "out", stop=stop, notify=notify)
    assert tries > 5
    monkeypatch.setattr(Path, "replace", rename)
    for path in Path("in").iterdir():
        path.unlink()
    take(model)
    assert_as_estimated(model, [scada, meters])
    assert summary()["steps"] == 12


def test_the_output_and_the_sensors_may_lie_in_the_watched_folder(town, model):
    town.scada[96:100].to_csv("in/a.csv")
    Path("in/sensors.csv").write_text("channel,sigma\nv:sub.1,0.1%\n")
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert pydsse.watch(model, "in", "in/out", "in/sensors.csv", once=True)["steps"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ieee13 nowhere --out out", "no folder nowhere"),
        ("ieee13 in --out in", "holds the watched folder"),
        ("ieee13 in --out mine", "holds other files"),
        ("ieee13 in --out out --table volts", "one of voltages"),
        ("ieee13 in --out out --window soon", "not an interval"),
        ("ieee13 in --out out --patience -1", "seconds"),
        ("ieee13 in --out out --sensors none.csv", "none.csv"),
    ],
)
def test_bad_arguments_are_refused(cli, arguments, message):
    Path("mine").mkdir()
    Path("mine/summary.json").write_text("mine")
    status, _, error = cli("watch", *arguments.split(), "--once")
    assert status == 2 and message in error
    assert not Path("out").exists() and names_in("mine") == ["summary.json"]


def test_a_folder_is_not_continued_with_another_model(town, model, cli):
    town.scada[96:100].to_csv("in/a.csv")
    status, printed, _ = cli("watch", model.path, "in", "--out", "out", "--once")
    assert status == 0 and "4 steps" in printed
    with pytest.raises(pydsse.InputError, match="another feeder or model"):
        take(town.path)
