"""Tables as people save them give the same readings, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse import InputError, Layout, PydsseWarning
from pydsse.tables.reader import read_readings

CLEAN = """time,p:load.671,v:675.1
2024-03-14 10:00,1155.5,2380.25
2024-03-14 10:15,,2381.5
2024-03-14 10:30,0,2379.75
"""
NAMES = ["p:load.671", "v:675.1"]
TIME = pd.date_range("2024-03-14 10:00", periods=3, freq="15min")
VALUES = np.array([[1155.5, 2380.25], [np.nan, 2381.5], [0, 2379.75]])
GERMAN = CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25").replace(".75", ",75")
LONG = "time,channel,value\n" + "".join(
    f"{time},{name},{value}\n"
    for time, row in zip(TIME, VALUES, strict=True)
    for name, value in zip(NAMES, row, strict=True)
)


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


def saved(text, name="readings.csv"):
    Path(name).write_bytes(text.encode())
    return name


def assert_clean(readings):
    names = readings.sensors.channels.names
    assert sorted(names) == NAMES
    assert readings.time.tolist() == TIME.tolist()
    np.testing.assert_allclose(readings.values[:, [names.index(name) for name in NAMES]], VALUES, rtol=1e-14)


SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1155", "1.155"),
    "thousands commas": CLEAN.replace("1155.5", '"1,155.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "upper case": CLEAN.upper(),
    "stray spaces": CLEAN.replace(",", " , ").replace("p:", "p : "),
    "title": "Meter export, week 11\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "null": CLEAN.replace(",,", ",null,"),
    "time named otherwise": CLEAN.replace("time", "Date/Time"),
    "time last": "".join(
        ",".join([*line.split(",")[1:], line.split(",")[0]]) + "\n" for line in CLEAN.splitlines()
    ),
    "date and time apart": CLEAN.replace("time", "date,time").replace("-14 ", "-14,"),
    "newest first": "\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]),
    "a repeated row": CLEAN + CLEAN.splitlines()[1],
    "day first": CLEAN.replace("2024-03-14", "14/03/2024"),
    "month first": CLEAN.replace("2024-03-14", "3/14/24"),
    "month name": CLEAN.replace("2024-03-14", "14 Mar 2024"),
    "long": LONG,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(feeder, spelling):
    assert_clean(read_readings(saved(SPELLINGS[spelling]), feeder))


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zip", "parquet", "xlsx"])
def test_file_formats_read_alike(feeder, kind):
    path, frame = Path(f"readings.{kind}"), pd.DataFrame(VALUES, TIME.rename("time"), NAMES)
    if kind == "parquet":
        frame.to_parquet(path)
    elif kind == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame(["Exported on Friday"]).to_excel(book, sheet_name="Notes", header=False, index=False)
            frame.to_excel(book, sheet_name="Data", startrow=2)
    elif kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("export.csv", GERMAN)
    else:
        path.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[kind].compress(CLEAN.encode()))
    assert_clean(read_readings(path, feeder))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        read_readings(path, feeder)


FRAMES = {
    "index": lambda frame: frame,
    "time column": lambda frame: frame.rename_axis("time").reset_index(),
    "text": lambda frame: frame.astype(str).set_axis(TIME.astype(str)),
    "nullable": lambda frame: frame.astype("Float64"),
    "categories": lambda frame: pd.read_csv(io.StringIO(LONG.replace(",p:", ", P:", 1)), dtype="category"),
    "reversed": lambda frame: frame[::-1],
    "long": lambda frame: frame.rename_axis(index="time", columns="channel").melt(ignore_index=False),
}


@pytest.mark.parametrize("shape", FRAMES)
def test_data_frames_read_alike(feeder, shape):
    assert_clean(read_readings(FRAMES[shape](pd.DataFrame(VALUES, TIME, NAMES)), feeder))


def test_a_clean_frame_is_not_copied_and_its_channels_are_kept(feeder):
    frame, sensors = pd.DataFrame(VALUES, TIME, NAMES), pd.DataFrame({"channel": ["v:675.1"], "sigma": [2.0]})
    first = read_readings(frame, feeder, sensors)
    again = read_readings(pd.DataFrame(VALUES[:1], TIME[:1], list(NAMES)), feeder, sensors.copy())
    assert np.shares_memory(first.values, frame.to_numpy())
    assert again.sensors is first.sensors
    assert read_readings(saved(CLEAN), feeder).sensors.channels is first.sensors.channels


def test_changed_sensors_are_read_again(feeder):
    frame, sensors = pd.DataFrame(VALUES, TIME, NAMES), pd.DataFrame({"channel": ["v:675.1"], "sigma": [2.0]})
    for sigma in (2.0, 3.0):
        sensors.loc[0, "sigma"] = sigma
        sensors.to_csv("sensors.csv", index=False)
        for source in (sensors, "sensors.csv"):
            assert read_readings(frame, feeder, source).sensors.absolute[1] == sigma


def test_an_infinity_in_a_frame_is_refused(feeder):
    with pytest.raises(InputError, match=r"p:load\.671 holds an infinity"):
        read_readings(pd.DataFrame(VALUES, TIME, NAMES).replace(0, np.inf), feeder)


@pytest.mark.parametrize(
    ("text", "message", "layout"),
    [
        (CLEAN.replace("2024-03-14", "03/04/2024"), "--day-first or --month-first", Layout(day_first=True)),
        (
            CLEAN + "2024-03-14 10:30,7,\n",
            "two different readings .* --duplicates",
            Layout(duplicates="mean"),
        ),
        ('time,p:load.671\n2024-03-14,"1,155"\n', "--decimal", Layout(decimal=".")),
        (CLEAN.replace("time", "when"), "--time-column", Layout(time_column="When")),
        (CLEAN.replace("v:675.1", "quality"), "--as quality=ignore", Layout({"quality": "ignore"})),
        (LONG.replace("\n", ",ok\n"), "--as ok=ignore", Layout({"ok": "ignore"})),
        ("time,kwh:load.671\n2024-03-14,5\n", "--energy-hours", Layout(energy_hours=1)),
    ],
)
def test_a_message_names_the_option_that_settles_it(feeder, text, message, layout):
    with pytest.raises(InputError, match=message):
        read_readings(saved(text), feeder)
    assert np.isfinite(read_readings(saved(text), feeder, layout=layout).values).any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("load.671", "laod.671"), r"the nearest is p:load\.671"),
        (CLEAN.replace("v:675.1", "P:Load.671"), "two columns named"),
        (CLEAN.replace("2381.5", "#DIV/0!"), "'#DIV/0!' in column v:675.1 is not a number"),
        (CLEAN + "2024-03-14 10:45,1\n", "has 2 cells"),
        (CLEAN + "Total,1,2\n", "'Total' is not a date"),
        (CLEAN + ",1,2\n", "no time"),
        (CLEAN.replace("10:15", "10:15Z"), "has an offset"),
        ("time,v:701.1,v:702.1,p:load.s701a\n2024-03-14,1,2,3\n", "for another feeder"),
    ],
)
def test_bad_tables_are_refused(feeder, text, message):
    with pytest.raises(InputError, match=message):
        read_readings(saved(text), feeder)


def test_other_encodings_are_refused(feeder):
    Path("readings.csv").write_text(CLEAN, "utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        read_readings("readings.csv", feeder)


@pytest.mark.parametrize("day", ["2024-03-10", "2024-11-03"])
@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("style", ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M%z"])
def test_clock_changes(feeder, day, newest_first, style):
    time = pd.date_range(day, periods=16, freq="15min", tz="America/Chicago")
    rows = [f"{stamp:{style}},{name},{k}" for k, stamp in enumerate(time) for name in NAMES]
    text = "\n".join(["time,channel,value", *(rows[::-1] if newest_first else rows)])
    readings = read_readings(saved(text), feeder, layout=Layout(timezone="America/Chicago"))
    assert readings.time.tolist() == time.tolist()
    assert readings.values.T.tolist() == [list(range(16))] * 2


def test_the_repeated_hour_is_not_guessed_from_shuffled_rows(feeder):
    time = pd.date_range("2024-11-03", periods=16, freq="15min", tz="America/Chicago").tz_localize(None)
    frame = pd.DataFrame({"v:675.1": np.arange(16.0)}, time).sample(frac=1, random_state=0)
    with pytest.raises(InputError, match="came twice"):
        read_readings(frame, feeder, layout=Layout(timezone="America/Chicago"))


def test_a_file_a_quantity_with_bare_names(feeder):
    files = [
        saved("671,time\n5,2024-03-14 10:00\n", "Real.csv"),
        saved("675.1,time\n2400,2024-03-14 10:00\n", "volts.csv"),
    ]
    readings = read_readings(files, feeder, layout=Layout({"real": "p", "volts": "v"}))
    assert dict(zip(readings.sensors.channels.names, readings.values[0], strict=True)) == {
        "p:load.671": 5,
        "v:675.1": 2400,
    }


def test_a_row_a_meter_is_mapped_and_scaled_by_the_sensors_file(feeder):
    sensors = saved(
        "Channel;Sigma;Meter;Scale\np:load.671;1,5%;007:W;-0,001\nv:675.1;4;007:kV;1000\n", "sensors.csv"
    )
    text = "meter,time,W,kV\n" + "".join(
        f"007,{t},{-1000 * p},{v / 1000}\n" for t, (p, v) in zip(TIME, VALUES, strict=True)
    )
    readings = read_readings(saved(text), feeder, sensors)
    assert_clean(readings)
    assert readings.sensors.sigma(np.array([100, 2400])).tolist() == [1.5, 4]


def test_a_misspelt_sensors_column_is_refused_and_another_is_noted(feeder):
    with pytest.raises(InputError, match="'scales'"):
        read_readings(saved(CLEAN), feeder, saved("channel,sigma,scales\nv:675.1,1,1000\n", "sensors.csv"))
    with pytest.warns(PydsseWarning, match="'owner'"):
        assert_clean(
            read_readings(saved(CLEAN), feeder, saved("channel,sigma,owner\nv:675.1,1,us\n", "sensors.csv"))
        )


def test_energy_is_the_mean_power_of_the_interval_that_it_ends(feeder):
    volts = pd.DataFrame({"v:675.1": 2400.0}, pd.date_range("2024-03-14 00:15", periods=8, freq="15min"))
    energy = pd.DataFrame({"kwh:load.671": [10, 20, 40]}, volts.index[[1, 3, 7]])
    readings = read_readings([energy, volts], feeder)
    np.testing.assert_equal(readings.values[:, 0], [20, 20, 40, 40, np.nan, np.nan, 80, 80])
    with pytest.raises(InputError, match="longer than the intervals"):
        read_readings(energy, feeder, layout=Layout(every="2h", duplicates="mean"))


def test_a_register_is_refused_but_a_rising_load_is_not(feeder):
    time, rising = pd.date_range("2024-03-14", periods=12, freq="15min"), 10 + np.arange(12) / 2
    assert read_readings(pd.DataFrame({"kwh:load.671": rising}, time), feeder).values[0, 0] == 40
    with pytest.raises(InputError, match="register"):
        read_readings(pd.DataFrame({"kwh:load.671": 48_000 + rising.cumsum()}, time), feeder)


def test_every_aligns_stamps_that_are_seconds_apart(feeder):
    text = LONG.replace(":00,v", ":07,v")
    assert len(read_readings(saved(text), feeder)) == 6
    assert_clean(read_readings(saved(text), feeder, layout=Layout(every="15min")))
