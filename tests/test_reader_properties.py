"""Seeded properties of the channel parser and the table reader."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse import InputError
from pydsse.metering.channels import normalised, parse_channels
from pydsse.tables.reader import read_readings


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


@pytest.fixture(scope="module")
def known(feeder):
    """Each channel's name, to its place and index."""
    places = (
        ("node", feeder.nodes, ("v", "vang", "vre", "vim", "p", "q")),
        ("device", feeder.devices, ("p", "q")),
        ("terminal", feeder.terminals.names, ("p", "q", "i", "iang")),
    )
    return {name: ("control", k) for k, name in enumerate(feeder.controls)} | {
        f"{quantity}:{name}": (place, k)
        for place, names, quantities in places
        for quantity in quantities
        for k, name in enumerate(names)
    }


def respelt(name, draw):
    cased = "".join(draw.choice([letter, letter.upper()]) for letter in name)
    return draw.choice(["", " "]) + cased.replace(":", draw.choice([":", " : "])) + draw.choice(["", "  "])


def damaged(text, draw):
    at, stray = draw.randrange(len(text)), draw.choice(["", *'.:,;"\t\n\r -+e09Z/%é\0'])
    return text[:at] + stray + text[at + draw.randrange(3) :]


def random_table(known, draw):
    names = draw.sample(sorted(known), draw.randint(1, 6))
    start = pd.Timestamp("2023-05-13") + pd.Timedelta(hours=draw.randrange(200))
    time = pd.date_range(start, periods=draw.randint(1, 12), freq=draw.choice(["1min", "15min", "1h"]))
    values = [[draw.uniform(-1, 1) * 10 ** draw.randint(-6, 5) for _ in names] for _ in time]
    frame = pd.DataFrame(values, time, names)
    return frame.mask(np.array([[k > 0 and draw.random() < 0.2 for _ in names] for k in range(len(time))]))


def written(frame, draw):
    delimiter, mark = draw.choice([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", ".")])
    style = draw.choice(
        ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M"]
    )
    blank, clock = draw.choice(["", "NA", "NULL", "nan", " "]), draw.choice(["time", "Timestamp", "DATETIME"])

    def cell(value):
        return blank if np.isnan(value) else repr(float(value)).replace(".", mark)

    if draw.random() < 0.5:
        header = [clock, *(respelt(name, draw) for name in frame)]
        rows = [[f"{time:{style}}", *map(cell, row)] for time, row in frame.iterrows()]
    else:
        header = [clock, "channel", "value"]
        rows = [
            [f"{time:{style}}", respelt(name, draw), cell(value)]
            for name in frame
            for time, value in frame[name].items()
        ]
    draw.shuffle(rows)
    order = draw.sample(range(len(header)), len(header))
    lines = [delimiter.join(row[k] for k in order) for row in (header, *rows)]
    lines.insert(draw.randint(1, len(lines)), draw.choice(["", delimiter * (len(header) - 1)]))
    return draw.choice(["", "\ufeff", "Weekly export\n\n"]) + draw.choice(["\n", "\r\n"]).join(lines)


def test_every_channel_parses_in_any_spelling(feeder, known):
    draw = random.Random(0)
    channels = parse_channels(feeder, [respelt(name, draw) for name in known])
    assert channels.names == tuple(known)
    assert list(zip(channels.place, channels.index, strict=True)) == list(known.values())


def test_a_damaged_name_is_refused_or_is_another_channel(feeder, known):
    draw, refused = random.Random(1), 0
    for name in draw.choices(sorted(known), k=200):
        try:
            channels = parse_channels(feeder, [name := damaged(name, draw)])
        except InputError:
            refused += 1
            assert normalised(name) not in known
        else:
            assert (
                channels.place[0] == "pair"
                or (channels.place[0], channels.index[0]) == known[normalised(name)]
            )
    assert refused > 100


@pytest.mark.parametrize("seed", range(4))
def test_any_table_survives_any_way_of_saving_it(feeder, known, seed):
    draw = random.Random(seed)
    for _ in range(20):
        frame = random_table(known, draw)
        Path("readings.csv").write_bytes((text := written(frame, draw)).encode())
        readings = read_readings("readings.csv", feeder)
        found = readings.to_frame()
        assert found.index.tolist() == frame.index.tolist(), text
        np.testing.assert_array_equal(found[frame.columns], frame, text)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_table_is_refused_or_well_formed(feeder, known, seed):
    draw, refused = random.Random(seed), 0
    for _ in range(40):
        Path("readings.csv").write_bytes(damaged(written(random_table(known, draw), draw), draw).encode())
        try:
            readings = read_readings("readings.csv", feeder)
        except InputError:
            refused += 1
        else:
            assert readings.time.is_unique and readings.time.is_monotonic_increasing
            assert readings.values.shape == (len(readings.time), len(readings.sensors.channels))
            assert not np.isinf(readings.values).any()
    assert 0 < refused < 40


def random_export(draw):
    """Steady loads of 100 kW on any clocks, with jitter, gaps and blanks, as energies or as running totals."""
    zone = draw.choice([None, "America/Chicago"])
    is_total, frames = draw.random() < 0.3, []
    for load in draw.sample(["611", "645", "646", "652", "692"], draw.randint(1, 4)):
        minutes = draw.choice([1, 5, 10, 15, 30, 60])
        start = pd.Timestamp("2024-11-03", tz=zone) + pd.Timedelta(
            minutes=draw.choice([0, 0, 0, 5, 7, 600, 90_000])
        )
        time = pd.date_range(start, periods=draw.choice([4, 10, 60]), freq=f"{minutes}min")
        time += pd.to_timedelta([draw.randint(0, 3) for _ in time], "s") * draw.choice([0, 1])
        energy = 50_000 + 100 * ((time - start) / pd.Timedelta(hours=1)) if is_total else 100 * minutes / 60
        frame = pd.DataFrame({"meter": load, "time": time, "kwh": energy, "v": 2400.0})
        for name in ("kwh", "v"):
            frame[name] = frame[name].mask([k > 3 and draw.random() < 0.1 for k in range(len(time))])
        frames.append(frame[[k < 4 or draw.random() < 0.9 for k in range(len(time))]])
    if draw.random() < 0.5:
        time = pd.date_range(
            "2024-11-03", periods=draw.choice([1, 2, 50]), freq=draw.choice(["2s", "5min"]), tz=zone
        )
        frames.append(pd.DataFrame({"p:load.675b": 100.0}, time))
    options = {
        "every": draw.choice([None, None, "7min", "15min", "2h"]),
        "stamps": draw.choice([None, None, "start"]),
    }
    return frames, pydsse.Layout(**options)


@pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
@pytest.mark.parametrize("seed", range(4))
def test_steady_loads_read_steady_on_any_clocks(feeder, seed):
    draw = random.Random(seed)
    for _ in range(30):
        frames, layout = random_export(draw)
        readings = read_readings(frames, feeder, layout=layout)
        assert readings.time.is_unique and readings.time.is_monotonic_increasing
        assert len(readings) < 50_000 and readings.counts.all()
        steady = np.where(readings.sensors.channels.of("v"), 2400, 100)
        np.testing.assert_allclose(np.nan_to_num(readings.values / steady, nan=1), 1, rtol=1e-6)
