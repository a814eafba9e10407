"""Green Button, NEM12 and OpenDSS monitor files are read as they come."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse import InputError, Layout, PydsseWarning
from pydsse.metering.measure import base_case, measure
from pydsse.tables.reader import read_readings

START = pd.Timestamp("2024-03-14", tz="UTC")


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


def entry(address, content, *related, title=""):
    links = [("self", address), ("up", address.rpartition("/")[0]), *(("related", each) for each in related)]
    tags = "".join(f'<link rel="{relation}" href="https://example.org/{href}"/>' for relation, href in links)
    return f"<entry>{tags}<title>{title}</title><content>{content}</content></entry>"


def series(point, number, values, estimated=(), **kind):
    fields = "".join(f"<espi:{name}>{code}</espi:{name}>" for name, code in kind.items())
    readings = "".join(
        "<espi:IntervalReading>"
        + "<espi:ReadingQuality><espi:quality>8</espi:quality></espi:ReadingQuality>" * (k in estimated)
        + f"<espi:timePeriod><espi:duration>1800</espi:duration><espi:start>{START.timestamp() + 1800 * k:.0f}</espi:start>"
        + f"</espi:timePeriod><espi:value>{value}</espi:value></espi:IntervalReading>"
        for k, value in enumerate(values)
    )
    address = f"UsagePoint/{point}/MeterReading/{number}"
    return (
        entry(f"ReadingType/{point}{number}", f"<espi:ReadingType>{fields}</espi:ReadingType>")
        + entry(address, "<espi:MeterReading/>", f"{address}/IntervalBlock", f"ReadingType/{point}{number}")
        + entry(f"{address}/IntervalBlock/1", f"<espi:IntervalBlock>{readings}</espi:IntervalBlock>")
    )


def feed(*entries, prolog=""):
    Path("usage.xml").write_text(
        f'<?xml version="1.0"?>{prolog}<feed xmlns="http://www.w3.org/2005/Atom" xmlns:espi="http://naesb.org/espi">'
        + "".join(entries)
        + "</feed>"
    )
    return "usage.xml"


def point(name, title):
    return entry(f"UsagePoint/{name}", "<espi:UsagePoint/>", f"UsagePoint/{name}/MeterReading", title=title)


@pytest.mark.parametrize("meters", [{"u1": "611", "u2": "645"}, {"Dairy": "611", "Forge": "645"}])
def test_green_button_xml(feeder, meters):
    path = feed(
        point("u1", "Dairy"),
        series("u1", 1, [900, 800, 700], uom=72, flowDirection=1, powerOfTenMultiplier=2),
        series("u1", 2, [0, 5000, 0], uom=72, flowDirection=19),
        series("u1", 3, [23805, 23810, 23815], uom=29, powerOfTenMultiplier=-1),
        point("u2", "Forge"),
        series("u2", 1, [60_000, 1, 70_000], estimated=[1], uom=72),
        series("u2", 2, [4, 4, 4], uom=169, commodity=7),
    )
    with pytest.warns(PydsseWarning, match="flagged|not electrical"):
        found = read_readings(path, feeder, layout=Layout(meters=meters)).to_frame()
    assert found.index.tolist() == [START + pd.Timedelta(minutes=30 * k) for k in (1, 2, 3)]
    assert list(found) == ["kwh:load.611", "v:load.611", "kwh:load.645"]
    np.testing.assert_allclose(found.T, [[180, 150, 140], [2380.5, 2381, 2381.5], [120, np.nan, 140]])


@pytest.mark.parametrize("value", ['"611"', 'SYSTEM "name.txt"'])
def test_xml_entities_are_never_expanded(feeder, value):
    Path("name.txt").write_text("611")
    path = feed(
        point("u1", "&name;"),
        series("u1", 1, [9], uom=72),
        prolog=f"<!DOCTYPE feed [<!ENTITY name {value}>]>",
    )
    with pytest.raises(InputError, match="never expands"):
        read_readings(path, feeder)


def test_a_cut_or_foreign_xml_file_is_refused(feeder):
    with pytest.raises(InputError, match="no Green Button readings"):
        read_readings(feed(), feeder)
    Path("usage.xml").write_text(Path("usage.xml").read_text()[:-3])
    with pytest.raises(InputError, match="cannot be read"):
        read_readings("usage.xml", feeder)


@pytest.mark.filterwarnings("ignore::pydsse.PydsseWarning")
@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "TYPE,DATE,START TIME,END TIME,USAGE,UNITS,COST,NOTES",
            "Electric usage,2024-03-14,0{0}:00,0{0}:59,{2}000,Wh,$0.15,",
        ),
        (
            "TYPE,DATE,START TIME,END TIME,IMPORT (kWh),EXPORT (kWh),NOTES",
            "Electric usage,2024-03-14,0{0}:00,0{0}:59,{2},0,",
        ),
        (
            "Meter Number,Date,Start Time,Duration,Consumption,Generation,Net",
            '"0042","3/14/2024","{0}:00 AM","60","{2}","","{2}"',
        ),
        (
            "Energy consumption time period,Usage(Real energy in kilowatt-hours),Reading quality",
            '"2024-03-14 0{0}:00:00 to 2024-03-14 0{1}:00:00","{2}",""',
        ),
    ],
)
def test_green_button_csv(feeder, header, row):
    title = 'Name,A CUSTOMER\nAddress,"1 High St, Town"\nAccount Number,0042\nService,Service 1\n\n'
    Path("download.csv").write_text(
        title + "\n".join([header, *(row.format(k, k + 1, 100 + k % 2) for k in (1, 2, 3))])
    )
    found = read_readings("download.csv", feeder, pd.DataFrame({"meter": ["0042"], "load": "611"})).to_frame()
    assert found.index.hour.tolist() == [2, 3, 4]
    assert found["kwh:load.611"].tolist() == [101, 100, 101]


def nem12(*streams):
    lines = ["100,NEM12,202403160100,MDP,RETAILER"]
    for suffix, unit, values, quality in streams:
        lines.append(f"200,NMI0000001,E1E2B1Q1,1,{suffix},N1,SERIAL,{unit},30,")
        lines.append(f"300,20240314,{','.join(map(str, values))},{quality},,,20240315010000,")
        lines += ["400,1,46,A,,", "400,47,48,S14,32,"] * (quality == "V")
    return "\n".join([*lines, "900"])


def test_nem12(feeder):
    taken = 50 + np.arange(48) % 5
    text = nem12(
        ("E1", "kWh", taken, "A"),
        ("E2", "Wh", [2000] * 48, "A"),
        ("B1", "KWH", [7] * 48, "A"),
        ("Q1", "kVArh", [9] * 48, "V"),
    )
    with zipfile.ZipFile("nem12.zip", "w") as archive:
        archive.writestr("data.csv", text)
    with pytest.warns(PydsseWarning, match=r"substituted \(2\)"):
        found = read_readings("nem12.zip", feeder, layout=Layout(meters={"NMI0000001": "611"})).to_frame()
    assert found.index.tolist() == pd.date_range("2024-03-14 00:30+10:00", periods=48, freq="30min").tolist()
    np.testing.assert_allclose(found["kwh:load.611"], 2 * (taken + 2 - 7))
    np.testing.assert_array_equal(found["kvarh:load.611"], [18] * 46 + [np.nan] * 2)


def test_a_nem12_day_that_is_cut_short_is_refused(feeder):
    Path("nem12.csv").write_text(nem12(("E1", "kWh", [5] * 48, "A"), ("E2", "kWh", [5] * 20, "A")))
    with pytest.raises(InputError, match="E2 20240314"):
        read_readings("nem12.csv", feeder, layout=Layout(meters={"NMI0000001": "611"}))


def test_a_nem12_day_with_too_many_readings_or_a_damaged_one(feeder):
    layout = Layout(meters={"NMI0000001": "611"})
    Path("nem12.csv").write_text(nem12(("E1", "kWh", [5] * 96, "A")))
    with pytest.raises(InputError, match=r"more readings .* E1 20240314"):
        read_readings("nem12.csv", feeder, layout=layout)
    Path("nem12.csv").write_text(nem12(("E1", "kWh", [5] * 47 + ["5x"], "A")))
    with pytest.warns(PydsseWarning, match=r"no numbers are gaps \(1\)"):
        assert read_readings("nem12.csv", feeder, layout=layout).counts == 47


CIRCUIT = """new circuit.c basekv=12.47 bus1=a
new line.trunk bus1=a bus2=b length=2 units=km
new line.spur bus1=b.3.2 bus2=c.3.2 phases=2 length=1 units=km
new load.mill bus1=b kv=12.47 kw=900 kvar=300
new load.farm bus1=c.3 phases=1 kv=7.2 kw=200 kvar=50
new load.pump bus1=c.2.3 phases=1 conn=delta kv=12.47 kw=100 kvar=60
new capacitor.bank bus1=b kv=12.47 kvar=150
set voltagebases=[12.47]
calcvoltagebases
"""
MONITORS = {
    "line.spur mode=0": ["v:b.3", "vang:b.2", "i:line.spur.3", "iang:line.spur.2"],
    "line.spur mode=0 vipolar=no": ["vre:b.3", "vim:b.2", "i:line.spur.2"],
    "line.spur mode=32 terminal=2": ["v:c.3", "v:c.2"],
    "line.spur mode=1": ["p:line.spur.3", "q:line.spur.2"],
    "line.trunk mode=65 ppolar=no": ["p:line.trunk", "q:line.trunk"],
    "load.mill mode=1 ppolar=no": ["p:load.mill", "q:load.mill"],
    "load.farm mode=0": ["v:c.3"],
    "capacitor.bank mode=6": ["status:capacitor.bank"],
    "line.trunk mode=16": [],
}


@pytest.mark.parametrize("monitor", MONITORS)
def test_opendss_monitors(reference, monitor):
    script = Path("Master.dss").absolute()
    script.write_text(f"{CIRCUIT}new monitor.m_1 element={monitor}\n")
    oracle = reference(script)
    oracle.dss.Basic.DataPath(str(script.parent))
    for command in ("set mode=daily stepsize=15m number=5 tolerance=1e-9", "solve", "export monitors m_1"):
        oracle.run(command)
    feeder, (exported,) = pydsse.load_feeder(script), script.parent.glob("*.csv")
    if not MONITORS[monitor]:
        with pytest.raises(InputError, match="use a monitor in mode"):
            read_readings(exported, feeder)
        return
    readings = read_readings(exported, feeder)
    assert set(MONITORS[monitor]) <= set(readings.sensors.channels.names)
    assert readings.time.tolist() == pd.date_range("2025-01-01 00:15", periods=5, freq="15min").tolist()
    np.testing.assert_allclose(
        readings.values[-1], measure(readings.sensors.channels, base_case(feeder))[0], rtol=1e-4
    )
    if "terminal=2" not in monitor:  # without the script, the element has to be named
        with pytest.raises(InputError, match="--meter m_1="):
            read_readings(exported, feeder.portable())
        named = read_readings(exported, feeder.portable(), layout=Layout(meters={"m_1": monitor.split()[0]}))
        pd.testing.assert_frame_equal(named.to_frame(), readings.to_frame())
