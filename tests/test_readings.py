"""Tables as people save them give the same readings, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import pydsse
from pydsse import InputError, Layout, PydsseWarning
from pydsse.tables import gathering
from pydsse.tables.formats import delimited, sheets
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
IN_UNITS = "time,p:load.671,v:675.1\n" + "".join(
    f"{time},{p / 1000},{v / 1000}\n" for time, (p, v) in zip(TIME, VALUES, strict=True)
)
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
    "full-width digits": CLEAN.replace("1155", "\uff11\uff11\uff15\uff15"),
    "a repeated header": CLEAN.replace(
        "\n2024-03-14 10:30", "\n\ufefftime,p:load.671,v:675.1\n2024-03-14 10:30"
    ),
    "units in the header": IN_UNITS.replace("671,v:675.1", "671 (MW),v:675.1 [kV]"),
    "units as last words": IN_UNITS.replace("671,v:675.1", "671 MW,v:675.1/kV"),
    "a row of units": IN_UNITS.replace("675.1\n", "675.1\n,MW,kV\n"),
    "a row of units among words": IN_UNITS.replace("675.1\n", "675.1\n,MW avg,kV (rms)\n"),
    "a column of units": "time,tag,value,unit\n"
    + "".join(
        f"{t},p:load.671,{p / 1000},MW\n{t},v:675.1,{v},V\n" for t, (p, v) in zip(TIME, VALUES, strict=True)
    ),
    "any name for the key": LONG.replace("channel", "Signal").replace("value", "Wert"),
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
    "periods": lambda frame: frame.to_period("15min"),
    "dates beside times": lambda frame: frame.assign(date=TIME.normalize(), time=TIME.time).reset_index(
        drop=True
    ),
    "dates beside durations": lambda frame: frame.assign(
        date=TIME.date, time=TIME - TIME.normalize()
    ).reset_index(drop=True),
    "reversed": lambda frame: frame[::-1],
    "long": lambda frame: frame.rename_axis(index="time", columns="channel").melt(ignore_index=False),
}


@pytest.mark.parametrize("shape", FRAMES)
def test_data_frames_read_alike(feeder, shape):
    assert_clean(read_readings(FRAMES[shape](pd.DataFrame(VALUES, TIME, NAMES)), feeder))


def test_parquet_with_string_views_or_periods(feeder):
    table = pa.Table.from_pandas(pd.read_csv(io.StringIO(LONG), parse_dates=["time"]))
    pyarrow.parquet.write_table(
        table.set_column(1, "channel", table["channel"].cast(pa.string_view())), "views.parquet"
    )
    assert_clean(read_readings("views.parquet", feeder))
    pd.DataFrame(VALUES, TIME, NAMES).to_period("15min").to_parquet("periods.parquet")
    assert_clean(read_readings("periods.parquet", feeder))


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
        (CLEAN.replace("time", "when"), "--time-column when", Layout(time_column="When")),
        (CLEAN.replace("v:675.1", "v:999.1"), "--as v:999.1=ignore", Layout({"v:999.1": "ignore"})),
        (
            "meter,time,kw,multiplier\n671,2024-03-14,5,80\n",
            "--as multiplier=ignore",
            Layout({"multiplier": "ignore"}),
        ),
        ("time,671\n2024-03-14,5\n", "--as readings=p", Layout({"readings": "p"})),
        (
            "meter,time,Bezug [kW],status\n671,2024-03-14,5,ok\n",
            r"--as 'bezug \[kw\]=p'",
            Layout({"bezug [kw]": "p"}),
        ),
        ("time,kW\n2024-03-14,5\n", "--meter readings=load.671", Layout(meters={"readings": "671"})),
        ("time,p:load.671\n2024-03-14,990\n2024-03-15,1.288\n", "--decimal", Layout(decimal=",")),
        ("time;v:675.1\n2024-03-14;2.380\n", "--decimal", Layout(decimal=",")),
        (CLEAN.replace("2024-03-14", "24/03/14"), "--day-first or --year-first", Layout(year_first=True)),
        ("time,v:675.1\n2024-03-14 10:00 CST,2400\n", "--timezone", Layout(timezone="America/Chicago")),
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
        (CLEAN.replace("2381.5", "2381 kV"), "not numbers: '2381 kV' in column v:675.1, row 3"),
        (CLEAN.replace("v:675.1", "v:675.1 (kW)"), "not a unit of v:675.1"),
        (CLEAN.replace("675.1\n", "675.1\n,kVA,V\n"), "is in kva, which is not a unit of p:load.671"),
        ("meter,date,00:30,01:00,01:30\n671,2024-03-14,5,5,5\n", "a column for each time of day"),
        (CLEAN.replace("671", "671 (hp)"), r"\(hp\) is not a unit"),
        (CLEAN + "2024-03-14 10:45,1\n", "has 2 cells"),
        (CLEAN + "Total,1,2\n", "not a date and time: 'Total' in row 5"),
        (CLEAN + ",1,2\n", "no time"),
        (CLEAN.replace("10:15", "10:15Z"), "has an offset"),
        ("time,v:701.1,v:702.1,p:load.s701a\n2024-03-14,1,2,3\n", "for another feeder"),
    ],
)
def test_bad_tables_are_refused(feeder, text, message):
    with pytest.raises(InputError, match=message):
        read_readings(saved(text), feeder)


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


def test_an_encoding_is_an_option(feeder):
    sensors = saved("channel,meter\np:load.671,Zähler\n", "sensors.csv")
    for encoding in ("cp1252", "utf-16"):
        Path("readings.csv").write_text(CLEAN.replace("p:load.671", "Zähler"), encoding)
        with pytest.raises(InputError, match=f"--encoding readings={encoding}"):
            read_readings("readings.csv", feeder, sensors)
        for given in (encoding, {"readings": encoding}):
            assert_clean(read_readings("readings.csv", feeder, sensors, Layout(encoding=given)))


def test_status_words_are_gaps_and_are_counted(feeder):
    text = CLEAN + "2024-03-14 10:45,Comm Fail,#DIV/0!\n2024-03-14 11:00,Comm Fail,[-11059] No Good Data\n"
    with pytest.warns(PydsseWarning, match=r"gaps \(4\): 'Comm Fail' \(2\)"):
        readings = read_readings(saved(text), feeder)
    assert_clean(readings[:3])
    assert np.isnan(readings.values[3:]).all() and len(readings) == 5


@pytest.mark.parametrize(
    ("dropped", "kept"),
    [(None, [1, 0, 1, 1]), ("x", [1, 1, 0, 1]), (["Estimated", "X"], [1, 0, 0, 1]), ("", [1] * 4)],
)
def test_flags_drop_their_readings(feeder, dropped, kept, recwarn):
    flags = ["Actual", "Estimated", "X", ""]
    rows = [f"671,2024-03-14 10:{15 * k:02},250,{flag}\n" for k, flag in enumerate(flags)]
    readings = read_readings(
        saved("meter,time,kwh,Quality\n" + "".join(rows)), feeder, layout=Layout(drop_flags=dropped)
    )
    np.testing.assert_array_equal(readings.values[:, 0], np.where(kept, 1000, np.nan))
    assert len(recwarn) == (2 if dropped is None else not all(kept))


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [("Is Estimated", "N", "Y"), ("ESTIMATED_ACTUAL", "A", "E"), ("VEE Status", "OK", "Failed")],
)
def test_other_ways_to_flag_a_row(feeder, heading, good, bad):
    table = pd.DataFrame({"meter": "671", "kw": 5.0, heading: [good, bad, good]}, TIME)
    with pytest.warns(PydsseWarning, match="flagged"):
        assert read_readings(table, feeder).counts == 2


def test_open_and_closed_are_readings_only_of_a_switch(feeder):
    text = "time,tag,value\n2024-03-14,status:capacitor.cap1,CLOSED\n2024-03-14,Cap 2,off\n2024-03-14,p:load.671,Off\n"
    sensors = pd.DataFrame({"channel": ["status:capacitor.cap2"], "meter": "Cap 2"})
    with pytest.warns(PydsseWarning, match="gaps .1.: p:load.671"):
        np.testing.assert_equal(read_readings(saved(text), feeder, sensors).values[0], [1, 0, np.nan])


def test_a_flag_is_about_the_column_that_it_names(feeder):
    rows = zip(
        CLEAN.replace(",,", ",7,").splitlines(), ["p:load.671 quality", "Good", "Bad", "Good"], strict=True
    )
    with pytest.warns(PydsseWarning, match="flagged"):
        assert_clean(read_readings(saved("".join(f"{row},{flag}\n" for row, flag in rows)), feeder))


@pytest.mark.parametrize("text", [CLEAN, LONG])
def test_extra_columns_are_left_out_with_a_note(feeder, text):
    header, *rows = text.splitlines()
    text = "\n".join([f"{header},Operator,Temperature", *(f"{row},Ann,21.5" for row in rows)])
    with pytest.warns(PydsseWarning, match="left out .2.: 'operator', 'temperature'"):
        assert_clean(read_readings(saved(text), feeder))


def test_a_refusal_lists_every_problem_with_its_file_and_row(feeder):
    first = saved(
        "Title\n" + CLEAN.replace("2381.5", "23x1") + "\n,\n2024-03-14 10:45,1\nlater,1,1O\n", "a.csv"
    )
    second = saved(CLEAN.replace("load.671", "laod.671"), "b.csv")
    with pytest.raises(InputError) as refusal:
        read_readings([first, second, "c.csv"], feeder)
    for part in ("'23x1' in column v:675.1, row 4", "row 8 has 2 cells", "'1O' in column v:675.1, row 9"):
        assert part in str(refusal.value)
    for part in (
        "a.csv has cells that are not a date and time: 'later' in row 9",
        "b.csv",
        "nearest is p:load.671",
        "c.csv",
    ):
        assert part in str(refusal.value)


def test_a_header_repeated_with_other_columns_is_refused(feeder):
    with pytest.raises(InputError, match="'time' in row 5"):
        read_readings(saved(CLEAN + "time,v:675.1,p:load.671\n2024-03-14 10:45,2380,1100\n"), feeder)


@pytest.mark.parametrize(
    ("written", "layout", "meant"),
    [
        ("2024013117", {}, "2024-01-31 17:00"),
        ("202401312400", {}, "2024-02-01 00:00"),
        ("20240131174530", {}, "2024-01-31 17:45:30"),
        ("1706723100", {}, "2024-01-31 17:45Z"),
        ("45322.75", {}, "2024-01-31 18:00"),
        ("31-JAN-24 05.45.00.000000 PM", {}, "2024-01-31 17:45"),
        ("31.01.24 17.45", {}, "2024-01-31 17:45"),
        ("24/01/31 17:45", {"year_first": True}, "2024-01-31 17:45"),
        ("24/01/31 17:45", {"day_first": True}, "2031-01-24 17:45"),
        ("2024-07-31 17:45 America/Chicago", {}, "2024-07-31 22:45Z"),
        ("2024-07-31T17:45+02:00[Europe/Berlin]", {}, "2024-07-31 15:45Z"),
        ("2024-01-31 17:45 MSK", {"timezone": "Europe/Moscow"}, "2024-01-31 14:45Z"),
        ("2024-01-31 17:45 EST", {}, "2024-01-31 22:45Z"),
        ("2024-07-31 5:45 PM CEST", {}, "2024-07-31 15:45Z"),
        ("2024-01-31 17:45 CST", {"timezone": "America/Chicago"}, "2024-01-31 23:45Z"),
        ("2024-01-31 17:45 IST", {"timezone": "Asia/Kolkata"}, "2024-01-31 12:15Z"),
    ],
)
def test_ways_to_write_a_time(feeder, written, layout, meant):
    readings = read_readings(saved(f"time,v:675.1\n{written},2400\n"), feeder, layout=Layout(**layout))
    assert readings.time[0] == pd.Timestamp(meant)


def test_a_header_that_says_utc_is_believed(feeder):
    readings = read_readings(
        saved(CLEAN.replace("time", "Time (UTC)")), feeder, layout=Layout(timezone="Asia/Tokyo")
    )
    assert readings.time.tolist() == TIME.tz_localize("UTC").tolist()


@pytest.mark.parametrize(
    ("day", "hours"),
    [
        ("2024-03-10", [1, 2, *range(4, 25)]),
        ("2024-11-03", [1, 2, *range(2, 25)]),
        ("2024-03-10", [1, *range(3, 25)]),
        ("2024-03-10", range(1, 24)),
        ("2024-11-03", range(1, 26)),
        ("2024-11-03", ["HE01", "HE02", "HE02X", "HE03"]),
    ],
)
def test_hour_ending_stamps_across_clock_changes(feeder, day, hours):
    text = "Date,Hour Ending,kwh:load.671\n" + "".join(
        f"{day},{hour},{1000 + k % 3}\n" for k, hour in enumerate(hours)
    )
    readings = read_readings(saved(text), feeder, layout=Layout(timezone="America/Chicago"))
    assert (
        readings.time.tolist()
        == pd.date_range(day, periods=len(hours) + 1, freq="h", tz="America/Chicago")[1:].tolist()
    )
    assert readings.values[:, 0].tolist() == [1000 + k % 3 for k in range(len(hours))]


def test_meters_that_ignore_summer_time_are_told_apart_from_hour_ending_ones(feeder):
    frame = pd.DataFrame({"v:675.1": 2400.0}, pd.date_range("2024-03-10", periods=5, freq="h"))
    with pytest.raises(InputError, match="do not exist"):
        read_readings(frame, feeder, layout=Layout(timezone="America/Chicago"))


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("readings.xlsx")
    return "readings.xlsx"


def test_a_workbook_is_read_whole_whatever_size_it_states(feeder):
    pd.DataFrame(VALUES, TIME.rename("time"), NAMES).to_excel("whole.xlsx")
    with zipfile.ZipFile("whole.xlsx") as whole, zipfile.ZipFile("stale.xlsx", "w") as stale:
        for name in whole.namelist():
            stale.writestr(name, whole.read(name).replace(b'ref="A1:C4"', b'ref="A1:B2"'))
    assert_clean(read_readings("stale.xlsx", feeder))


def test_a_formula_without_a_value_is_named(feeder):
    with pytest.raises(InputError, match="formulas in B2 have no stored value"):
        read_readings(workbook([["time", "p:load.671"], [TIME[0], "=1000+100"]]), feeder)


def test_the_numbers_of_a_workbook_are_never_in_doubt(feeder):
    rows = [
        ["time", "p:load.671", "q:load.671"],
        [None, "kW", "kvar"],
        [TIME[0], 990, 990],
        [TIME[1], 1.288, 1.288],
    ]
    assert read_readings(workbook(rows), feeder).values.tolist() == [[990, 990], [1.288, 1.288]]


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("order", ["time", "meter", "none"])
def test_a_table_in_many_batches_reads_as_pandas_pivots_it(feeder, monkeypatch, kind, order):
    monkeypatch.setattr(sheets, "BATCH_ROWS", 700)
    monkeypatch.setattr(delimited, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(gathering, "METERS_TOGETHER", 4)
    random = np.random.default_rng(0)
    time = pd.date_range("2024-03-11", periods=250, freq="15min")
    table = pd.MultiIndex.from_product([time, feeder.devices], names=["time", "meter"]).to_frame(index=False)
    table["kw"] = random.uniform(0, 100, len(table)).round(2)
    table = table.sample(frac=0.9, random_state=0)
    table = table if order == "none" else table.sort_values([order, "time"])
    source = {"csv": "readings.csv", "parquet": "readings.parquet"}.get(kind, table)
    table.to_csv("readings.csv", index=False, date_format="%d/%m/%Y %H:%M")  # the first days could be months
    table.to_parquet("readings.parquet", index=False, row_group_size=300)
    expected = table.pivot(index="time", columns="meter", values="kw").add_prefix("p:")
    found = read_readings(source, feeder).to_frame()
    assert found.index.tolist() == time.tolist()
    np.testing.assert_array_equal(found[expected.columns], expected)


def test_a_late_batch_may_hold_words_and_its_rows_are_counted_on(feeder, monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 1000)
    rows = [f"{time},2400.5" for time in pd.date_range("2024-03-14", periods=300, freq="min")]
    rows[250] = rows[250].replace("2400.5", "Bad")
    with pytest.warns(PydsseWarning, match="'Bad'"):
        assert read_readings(saved("\r\n".join(["time,v:675.1", *rows])), feeder).counts == 299
    with pytest.raises(InputError, match="row 302"):
        read_readings(saved("\r\n".join(["time,v:675.1", *rows, "2024-03-15,1x"])), feeder)
