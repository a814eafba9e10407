"""Energy and other means fall in their own intervals, on steps that suit all the meters."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse import Layout, PydsseWarning
from pydsse.tables.reader import read_readings

pytestmark = pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
KWH = "kwh:load.671"
MINUTE = pd.Timedelta(minutes=1)


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


def clock(periods, freq="15min", start="2024-03-14", **rest):
    """The ends of the intervals from `start` on."""
    return pd.date_range(start, periods=periods + 1, freq=freq, **rest)[1:]


def power(time, seed=0, noise=0.05):
    day = 1000 + 300 * np.sin(np.arange(len(time)) * 2 * np.pi * ((time[1] - time[0]) / pd.Timedelta(days=1)))
    return pd.Series(day * np.random.default_rng(seed).lognormal(0, noise, len(time)), time)


def means(series, interval):
    return series.resample(interval, closed="right", label="right").mean()


def read(feeder, *frames, **layout):
    return read_readings(list(frames), feeder, layout=Layout(**layout)).to_frame()


def assert_same(found, expected):
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_meters_on_four_clocks_keep_their_own(feeder):
    kw = power(clock(240, "min"))
    loads = {1: "671", 5: "645", 15: "646", 60: "692"}
    long = pd.concat(
        pd.DataFrame({"meter": load, "kwh": means(kw, span * MINUTE) * span / 60, "volts": 2400.0})
        for span, load in loads.items()
    )
    readings = read_readings(long, feeder)
    assert [(each.span, each.start, each.values.shape) for each in readings.series] == [
        (span, 0, (240 // span, 2)) for span in loads
    ]
    for span, load in loads.items():
        assert_same(
            readings.to_frame()[f"kwh:load.{load}"], means(kw, span * MINUTE).reindex(kw.index).bfill()
        )
    assert readings.sensors.mean_over.tolist() == [span * MINUTE for span in loads for _ in range(2)]
    assert readings.counts.tolist() == [240 // span for span in loads for _ in range(2)]
    assert readings.sensors.share.tolist() == [0.01, 0.002] * 4


@pytest.mark.parametrize("steps", [slice(0, 1), slice(2, 9), slice(5, 5), slice(-3, None)])
def test_a_slice_or_a_choice_of_channels_is_that_of_the_dense_table(feeder, steps):
    volts = pd.DataFrame({"v:675.1": 2400.0 + np.arange(14)}, clock(16)[2:])
    readings = read_readings([pd.DataFrame({KWH: [5.0, 9, 6, 8]}, clock(4, "h")), volts], feeder)
    assert readings.series[1].start == -2
    np.testing.assert_array_equal(readings[steps].values, readings.values[steps])
    np.testing.assert_array_equal(
        readings.columns(np.array([1, 0]))[steps].values, readings.values[steps, ::-1]
    )


def test_missing_rows_are_gaps(feeder):
    volts = pd.DataFrame({"v:675.1": 2400.0}, clock(8))
    energy = pd.DataFrame({KWH: [10, 20, 40]}, volts.index[[1, 3, 7]])
    np.testing.assert_equal(
        read(feeder, energy, volts)[KWH].to_numpy(), [20, 20, 40, 40, np.nan, np.nan, 80, 80]
    )


@pytest.mark.parametrize("seed", range(4))
def test_rows_missing_by_chance_are_not_taken_for_longer_intervals(feeder, seed):
    kw = power(clock(2000), seed, noise=0.5)
    kept = kw.sample(frac=0.6, random_state=seed).sort_index()
    found = read(feeder, (kept / 4).to_frame(KWH))[KWH]
    np.testing.assert_allclose(found[kept.index], kept)


@pytest.mark.parametrize("stated", [None, "15min", "1h"])
@pytest.mark.parametrize("hours", [3, 24])
@pytest.mark.parametrize("hourly_first", [True, False])
def test_an_interval_that_changes(feeder, hourly_first, hours, stated):
    kw = power(clock(8 * hours))
    slow, fast = (kw[: 4 * hours], kw[4 * hours :])[:: 1 if hourly_first else -1]
    table = pd.DataFrame({KWH: pd.concat([means(slow, "1h"), fast / 4]).sort_index(), "v:load.671": 2400.0})
    readings = read_readings(table, feeder, layout=Layout(mean_over=stated))
    expected = pd.concat([means(slow, "1h").reindex(slow.index).bfill(), fast]).sort_index()
    assert_same(readings.to_frame()[KWH], expected[table.index[0] :])
    assert [(each.span, len(each.columns)) for each in readings.series] == [(1, 2), (4, 2)]
    assert readings.sensors.mean_over.tolist() == [(15 if hourly_first else 60) * MINUTE] * 2


@pytest.mark.parametrize("stamps", ["end", "start"])
@pytest.mark.parametrize("missed", [1, 3, 40])
def test_a_catch_up_reading_is_spread_over_its_gap(feeder, missed, stamps):
    kw = power(clock(96))
    gap = kw.index[20 : 21 + missed]
    table = pd.DataFrame({KWH: kw / 4, "v:load.671": 2400.0})
    table.loc[gap[-1], KWH] = kw[gap].sum() / 4
    table = table.drop(gap[:-1])
    table.index -= (15 if stamps == "start" else 0) * MINUTE
    found = read(feeder, table, stamps=stamps)
    assert_same(found[KWH], kw.mask(kw.index.isin(gap), kw[gap].mean()))
    assert found["v:load.671"].isna().sum() == missed


def houses(feeder, rows, seed):
    """Energies to the watt-hour, with appliances that run for an interval or two."""
    random = np.random.default_rng(seed)
    shape = rows, len(feeder.devices)
    kw = random.lognormal(-1, 0.3, shape) + random.exponential(3, shape) * (random.random(shape) < 0.05)
    return pd.DataFrame((kw / 4).round(3), clock(rows), [f"kwh:{name}" for name in feeder.devices])


@pytest.mark.parametrize("rows", [96, 2000])
@pytest.mark.parametrize("missing", [0.02, 0.3])
def test_an_appliance_that_runs_after_a_gap_is_no_catch_up(feeder, rows, missing):
    energy = houses(feeder, rows, 0)
    energy = energy.mask(np.random.default_rng(1).random(energy.shape) < missing)
    assert_same(read(feeder, energy).reindex(energy.index), 4 * energy)


def test_one_more_count_after_a_gap_is_no_catch_up(feeder):
    energy = pd.DataFrame({KWH: [1.0, 1, 1, 1, np.nan, 2, 1, 1]}, clock(8))
    assert_same(read(feeder, energy), 4 * energy)


def test_a_doubtful_catch_up_is_asked_about_and_an_option_settles_it(feeder):
    energy = houses(feeder, 400, 0)[[KWH]]
    energy.iloc[99:105, 0] = [0.1, np.nan, np.nan, np.nan, 1.1 * energy[KWH].max(), 0.1]
    with pytest.warns(PydsseWarning, match="give --energy since-last"):
        assert_same(read(feeder, energy), 4 * energy)
    assert read(feeder, energy, energy="since-last")[KWH][100:104].tolist() == pytest.approx(
        [energy[KWH].max()] * 4
    )
    steady = pd.DataFrame({KWH: [250.0] * 6 + [np.nan, 500, 250]}, clock(9))
    assert_same(read(feeder, steady, energy="interval"), 4 * steady)
    assert read(feeder, steady)[KWH].tolist() == pytest.approx([1000] * 9)


def test_an_extra_reading_between_two_stamps_loses_no_energy(feeder):
    energy = pd.Series(500.0, clock(12, "30min"))
    energy[energy.index[5] - 19 * MINUTE], energy[energy.index[5]] = 200, 400
    assert read(feeder, energy.sort_index().to_frame(KWH))[KWH].tolist() == pytest.approx(
        [1000] * 5 + [1200] + [1000] * 6
    )


WRITTEN_INTERVALS = {
    "a header that says start": ("Interval Start,kWh", "{start:%F %R},{kwh}"),
    "words run together": ("IntervalStartDateTime,kWh", "{start:%F %R},{kwh}"),
    "both ends": ("From,To,kWh", "{start:%F %R},{end:%F %R},{kwh}"),
    "a date and inclusive ends": ("Date,Start Time,End Time,Usage", "{start:%F,%R},{last:%R},{kwh}"),
    "a date and ends that pass midnight": ("Date,Start,End,kWh", "{start:%F,%R},{end:%R},{kwh}"),
    "two dates and two times": (
        "Start Date,Start Time,End Date,End Time,kWh",
        "{start:%F,%R},{end:%F,%R},{kwh}",
    ),
    "a duration": ("Date,Start Time,Duration,Consumption", "{start:%m/%d/%Y,%I:%M %p},15,{kwh}"),
    "a period": ("Time period,Usage (kilowatt-hours)", "{start:%F %T} to {end:%F %T},{kwh}"),
    "watt-hours": ("Interval End,Energy [Wh]", "{end:%F %R},{wh}"),
}


@pytest.mark.parametrize("form", WRITTEN_INTERVALS)
@pytest.mark.parametrize("day", ["2024-03-14", "2024-03-10", "2024-11-03"])
def test_a_table_can_say_what_its_intervals_are(feeder, form, day):
    header, row = WRITTEN_INTERVALS[form]
    kw = power(clock(300 if day < "2024-11" else 1000, start=day, tz="America/Chicago"))
    rows = (
        row.format(start=end - 15 * MINUTE, end=end, last=end - MINUTE, kwh=value / 4, wh=250 * value)
        for end, value in kw.items()
    )
    Path("671.csv").write_text("\n".join([header, *rows]))
    assert_same(read(feeder, "671.csv", timezone="America/Chicago", day_first=False)[KWH], kw)


def test_a_stated_interval_of_its_own_length_is_spread(feeder):
    ends = clock(8).delete([3, 4])
    starts = ends.insert(0, ends[0] - 15 * MINUTE)[:-1]
    table = pd.DataFrame({"start": starts, "end": ends, KWH: [250, 260, 270, 330, 280, 290]})
    assert read(feeder, table)[KWH].tolist() == pytest.approx([1000, 1040, 1080, 440, 440, 440, 1120, 1160])


def test_a_duration_holds_where_the_rows_are_further_apart(feeder):
    table = pd.DataFrame({"meter": "671", "Interval Length": 15, "kWh": 250.0}, clock(5, "h"))
    assert read(feeder, table)[KWH].dropna().tolist() == [1000] * 5


def test_files_that_overlap_in_other_units_continue_a_register(feeder):
    kw = power(clock(200))
    totals = 48_000 + (kw / 4).cumsum()
    first = pd.DataFrame({"meter": "671", "kWh": totals[:120]})
    second = pd.DataFrame({"meter": "671", "Wh": 1000 * totals[100:]})
    assert_same(read(feeder, second, first)[KWH], kw[1:])
    with pytest.raises(pydsse.InputError, match="mark their intervals differently"):
        read(feeder, first, second.rename_axis("start"))


REGISTERS = {
    "plain": lambda energy: 48_000 + energy.cumsum(),
    "from zero": lambda energy: energy.cumsum(),
    "rolling over": lambda energy: (80_000 + energy.cumsum()) % 100_000,
    "reset each day": lambda energy: energy.groupby((energy.index - MINUTE).date).cumsum(),
}


@pytest.mark.parametrize("register", REGISTERS)
@pytest.mark.parametrize("rows", [14, 300])
def test_running_totals_are_differenced(feeder, register, rows):
    kw = power(clock(rows))
    with pytest.warns(PydsseWarning, match="running totals"):
        assert_same(read(feeder, REGISTERS[register](kw / 4).to_frame(KWH))[KWH], kw[1:])


def test_a_register_with_a_gap_a_dropout_and_a_new_meter(feeder):
    kw = power(clock(300))
    totals = 48_000 + (kw / 4).cumsum()
    totals.iloc[100:102] = 0
    totals.iloc[200:] += 700_000
    expected = kw.copy()
    expected.iloc[[100, 101, 102, 200]] = np.nan
    expected.iloc[50:54] = kw[50:54].mean()
    assert_same(read(feeder, totals.drop(kw.index[50:53]).to_frame(KWH))[KWH], expected[1:])


def test_a_register_keeps_a_load_that_is_idle_for_weeks_and_then_runs(feeder):
    kw = pd.Series(np.where(np.arange(2000) < 1500, 2.0, 1000), clock(2000))
    totals = pd.DataFrame({KWH: 48_000 + (kw / 4).cumsum(), "kwh:load.611": 9000.0, "kwh:load.645": 40.0})
    found = read(feeder, totals)[1:]
    assert_same(found[KWH], kw[1:])
    assert found.iloc[0, 1:].tolist() == [0, 160]  # a register that stands still, and a steady load


def test_a_register_that_is_polled_at_any_time(feeder):
    seconds = np.random.default_rng(0).uniform(400, 1400, 200).cumsum()
    totals = pd.DataFrame(
        {KWH: 5000 + 1100 * seconds / 3600}, pd.Timestamp("2024-03-14") + pd.to_timedelta(seconds, "s")
    )
    found = read(feeder, totals)[KWH]
    assert set(np.diff(found.index)) == {np.timedelta64(15, "m")}
    np.testing.assert_allclose(found, 1100, rtol=1e-6)


@pytest.mark.parametrize(
    "energy", [10 + np.arange(12) / 2, 250 + np.arange(200), 25 * np.arange(1, 20), [900, 1000, 1200]]
)
def test_a_rising_load_is_no_register_unless_the_user_says_so(feeder, energy):
    table = pd.DataFrame({KWH: energy}, clock(len(energy)))
    np.testing.assert_allclose(read(feeder, table)[KWH], 4 * np.array(energy))
    np.testing.assert_allclose(read(feeder, table, energy="total")[KWH], 4 * np.diff(energy))


def test_a_heading_that_wrongly_says_register_is_asked_about(feeder):
    kw = power(clock(96), noise=0.2)
    table = pd.DataFrame({"meter": "671", "Register kWh": kw / 4})
    with pytest.raises(pydsse.InputError, match="--energy interval"):
        read(feeder, table)
    assert_same(read(feeder, table, energy="interval")[KWH], kw)
    table["Register kWh"] = 90_000 + ((kw - 1000) / 4).cumsum()
    assert_same(read(feeder, table)[KWH], kw[1:] - 1000)


def test_volts_are_means_beside_an_energy_or_where_the_sensors_file_says_so(feeder):
    ami = pd.DataFrame({"meter": "671", "time": clock(4, "h"), "kwh": 1000.0, "v": 2400.0})
    scada = pd.DataFrame({"v:675.1": 2400.0, "p:load.611": [np.nan, 170] * 8}, clock(16))

    def minutes(**stated):
        sensors = pd.DataFrame(
            {"channel": ["v:load.671", "p:load.611"], "mean_over": [stated.get(k) for k in "vp"]}
        )
        readings = read_readings([ami, scada], feeder, sensors)
        return (readings.sensors.mean_over / np.timedelta64(1, "m")).tolist(), (
            ~np.isnan(readings.values)
        ).sum(axis=0).tolist()

    assert minutes() == ([60, 60, 0, 0], [16, 16, 16, 8])
    assert minutes(v="0", p="30min") == ([60, 0, 0, 30], [16, 4, 16, 16])


def test_a_model_remembers_intervals_and_sigmas_for_lone_and_late_rows(feeder):
    history = pd.DataFrame({KWH: power(clock(48)) / 4, "v:load.671": 2380.0, "v:675.1": 2370.0})
    sensors = pd.DataFrame({"channel": [KWH, "v:675.1"], "sigma": [2, None], "mean_over": [None, "0"]})
    known = pydsse.load_model(
        pydsse.train(model="wls", feeder=feeder, readings=history, sensors=sensors).path
    ).sensors
    long = pd.DataFrame({"meter": "671", "time": clock(5)[[4, 0]], "kwh": 250.0, "v": 2380.0})
    for rows in (pd.DataFrame({KWH: [250.0], "v:load.671": 2380.0}, clock(1)), long[:1], long):
        readings = read_readings(rows, feeder, known=known)
        assert readings.values[[0, -1]].tolist() == [[1000, 2380]] * 2
        assert readings.sensors.mean_over.tolist() == [15 * MINUTE] * 2
        assert readings.sensors.absolute[0] == 8
    assert read_readings(pd.DataFrame({KWH: 1000.0}, clock(6, "h")), feeder, known=known).values.max() == 1000


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("freq", "seconds"), [("1min", 5), ("5min", 20), ("15min", 59)])
def test_stamps_that_are_seconds_apart_share_their_steps(feeder, freq, seconds, wide):
    random, time = np.random.default_rng(0), clock(100, freq)
    expected = pd.DataFrame(
        random.uniform(1, 99, (100, len(feeder.devices))), time, [f"p:{name}" for name in feeder.devices]
    )
    table = expected.rename_axis(index="time", columns="channel").melt(ignore_index=False).reset_index()
    table["time"] += pd.to_timedelta(random.integers(0, seconds, len(table)), "s")
    with pytest.warns(PydsseWarning, match=f"100 steps, {freq} apart: stamps moved by up to {seconds - 1}s"):
        found = read(feeder, table.pivot(index="time", columns="channel", values="value") if wide else table)
    assert_same(found[expected.columns], expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "time",
    [
        clock(20, "7min", "2024-03-14 00:03:11"),
        clock(20, "33333us"),
        clock(20, "D", "2024-03-01", tz="America/Chicago"),
        clock(5, "MS"),
        clock(20) + pd.to_timedelta(np.arange(20) % 3, "s"),
        pd.to_datetime(
            ["2020-01-01 00:00:00", "2020-01-01 00:00:01", "2022-06-01 12:34:56", "2024-12-31 00:00:00"]
        ),
    ],
)
def test_one_clock_or_scattered_snapshots_keep_their_stamps_with_no_note(feeder, time):
    table = pd.DataFrame({"v:675.1": 2400.0 + np.arange(len(time))}, time)
    assert_same(read(feeder, table[::-1]), table)


def test_meters_that_are_minutes_out_of_step_are_not_moved(feeder):
    first, second = (
        pd.DataFrame({name: 100.0}, clock(96) + k * 5 * MINUTE)
        for k, name in enumerate(["p:load.611", "p:load.645"])
    )
    found = read(feeder, first, second)
    assert_same(found[["p:load.645"]].dropna(), second)
    assert len(found) == 96 * 3 - 1


def test_a_stretch_with_no_rows_is_a_gap_but_years_are_not_filled(feeder):
    kw = power(clock(96)).to_frame("p:load.671")
    with pytest.warns(PydsseWarning, match="24 steps have no rows"):
        assert_same(read(feeder, kw.drop(kw.index[30:54])), kw.drop(kw.index[30:54]).reindex(kw.index))
    twice = pd.concat([kw, kw.shift(1000, "D")])
    with pytest.warns(PydsseWarning, match="longest gaps"):
        assert_same(read(feeder, twice), twice)
    hourly = means(twice["p:load.671"], "1h").dropna().rename("kwh:load.645")
    found = read(feeder, twice, hourly.to_frame())["kwh:load.645"].dropna()
    assert_same(found, hourly.reindex(twice.index).bfill())


def test_a_historian_that_reports_changes_gets_regular_steps(feeder):
    random = np.random.default_rng(0)
    offsets = pd.to_timedelta(random.uniform(0, 86_400, (len(feeder.devices), 200)).ravel().round(), "s")
    table = pd.DataFrame(
        {"time": pd.Timestamp("2024-03-14") + offsets, "meter": np.repeat(feeder.devices, 200), "kw": 5}
    )
    assert set(np.diff(read(feeder, table).index)) == {np.timedelta64(5, "m")}


@pytest.mark.parametrize(
    ("zone", "every"), [(None, "1h"), ("Asia/Kolkata", "1h"), ("America/Chicago", "1D"), (None, "25min")]
)
def test_every_averages_in_local_time(feeder, zone, every):
    kw = power(clock(852, "5min", "2024-03-09", tz=zone))
    table = pd.DataFrame(
        {"p:load.645": kw, KWH: kw / 12, "tap:transformer.reg1": 1 + np.arange(852) % 5 / 160}
    )
    found = read(feeder, table, every=every, timezone=zone)
    grouped = table.groupby(table.index.tz_localize(None).ceil(every).tz_localize(zone))
    assert_same(found["p:load.645"], grouped.mean()["p:load.645"])
    assert_same(found[KWH], grouped.mean()["p:load.645"])
    assert_same(found["tap:transformer.reg1"], grouped.last()["tap:transformer.reg1"])


@pytest.mark.parametrize("every", ["1h", "6h"])
def test_every_follows_the_offset_that_stamps_are_written_with(feeder, every):
    table = pd.DataFrame({"p:load.671": [1.0, 2, 3]}, clock(3, every, tz="Asia/Kolkata").rename("time"))
    table.to_csv("readings.csv")
    found = read(feeder, "readings.csv", every=every)
    assert_same(found, table)
    assert str(found.index.tz) == "UTC"


def test_every_averages_angles_around_the_circle_and_splits_intervals_that_straddle_it(feeder):
    angles = pd.DataFrame({"vang:675.1": [179.0, -177]}, clock(2, "30min"))
    assert read(feeder, angles, every="1h").to_numpy() == pytest.approx(-179)
    energy = pd.DataFrame({KWH: [100.0, 200, 100] * 2}, clock(6, "10min"))
    assert read(feeder, energy, every="15min")[KWH].tolist() == pytest.approx([800] * 4)
