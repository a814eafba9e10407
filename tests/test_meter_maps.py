"""A map from meter to load, with units, classes and ratios stated once."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import pydsse
from pydsse import InputError, Layout, PydsseWarning
from pydsse.tables.reader import read_readings

TIME = pd.date_range("2024-03-14 00:15", periods=8, freq="15min")
SHAPE = np.array([3.0, 5, 4, 6, 2, 7, 3, 4])


@pytest.fixture(scope="module")
def feeder():
    return pydsse.load_feeder("ieee13")


def rows(meter, time=TIME, **columns):
    return pd.DataFrame({"Premise": meter, "Read At Time": time, **columns})


def mapping(**loads):
    return pd.DataFrame({"Serial": list(loads), "Load": list(loads.values())})


def test_two_columns_and_options_describe_every_meter(feeder):
    table = pd.concat(
        [rows("a", energy=1000 * SHAPE, voltage=120.0), rows("b", energy=500 * SHAPE, voltage=126.0)]
    )
    layout = Layout(units={"kwh": "Wh"}, sigmas={"kwh": "0.5%", "v": 3}, voltage_base=120)
    readings = read_readings(table, feeder, mapping(a="611", b="Load.646"), layout)
    assert readings.sensors.channels.names == ("kwh:load.611", "v:load.611", "kwh:load.646", "v:load.646")
    np.testing.assert_allclose(
        readings.values[0], [12, 4160 / 3**0.5, 6, 1.05 * 4160]
    )  # 646 is between two phases
    assert readings.sensors.sigma(np.full(4, 100)).tolist() == [0.5, 3, 0.5, 3]


@pytest.mark.parametrize("heading", ["{} (kWh)", "{}:kwh", "{} kWh delivered"])
def test_a_map_serves_a_wide_table(feeder, heading):
    table = pd.DataFrame({heading.format("a"): SHAPE}, TIME)
    np.testing.assert_allclose(read_readings(table, feeder, mapping(a="611")).values[:, 0], 4 * SHAPE)


def test_the_two_columns_of_a_map_can_have_any_names(feeder):
    sensors = pd.DataFrame({"In the model": ["611"], "Service point": "a"})
    assert read_readings(rows("a", kw=5.0), feeder, sensors).sensors.channels.names == ("p:load.611",)


def test_ratios_come_from_options_or_from_the_map(feeder):
    table = pd.DataFrame({"v:650.1": 120.0, "i:line.650632.1": 5.0, "p:line.650632.1": 0.5}, TIME)
    layout = Layout(pt_ratio="2400:120", ct_ratio={"readings": "400/5"})
    assert read_readings(table, feeder, layout=layout).values[0].tolist() == [2400, 400, 800]
    sensors = mapping(a="671").assign(**{"CT ratio": 40, "PT": "20"})
    assert read_readings(rows("a", kw=1.0, volts=120.0), feeder, sensors).values[0].tolist() == [800, 2400]


@pytest.mark.parametrize(("scale", "expected"), [(None, 1100), (1000, 1100), (-1, -1100), (1, 1.1)])
def test_a_scale_stands_for_the_unit_in_the_header(feeder, scale, expected):
    sensors = pd.DataFrame({"channel": ["p:load.671"], "meter": "Mill (MW)", "scale": scale})
    assert read_readings(pd.DataFrame({"Mill (MW)": 1.1}, TIME), feeder, sensors).values[
        0, 0
    ] == pytest.approx(expected)


def test_meters_on_one_load_add_up_and_a_gap_in_one_is_a_gap(feeder):
    half_hours = rows("c", TIME[1::2], kwh=[1.0, 2, 2, 1])
    table = pd.concat([rows("a", kwh=SHAPE, v=2400.0), rows("b", kwh=2.0, v=2410.0).drop(2)])
    found = read_readings(table, feeder, mapping(a="611", b="611")).to_frame()
    np.testing.assert_allclose(found["kwh:load.611"], np.where(np.arange(8) == 2, np.nan, 4 * SHAPE + 8))
    assert found["v:load.611"].tolist() == [2405, 2405, 2400, *[2405] * 5]
    found = read_readings(pd.concat([rows("a", kwh=SHAPE), half_hours]), feeder, mapping(a="611", c="611"))
    np.testing.assert_allclose(found.values[:, 0], 2 * (SHAPE.reshape(4, 2).sum(axis=1) + half_hours["kwh"]))


def test_a_meter_that_replaces_another_is_not_added_to_it(feeder):
    table = pd.concat(
        [rows("old", TIME[:4], kwh=SHAPE[:4]), rows("new", TIME[4:], kwh=SHAPE[4:]), rows("b", kwh=1.0)]
    )
    found = read_readings(table, feeder, mapping(old="611", new="611", b="611"))
    np.testing.assert_allclose(found.values[:, 0], 4 * SHAPE + 4)


def test_a_load_with_a_silent_meter_is_not_read_too_low(feeder):
    table, sensors = (
        pd.concat([rows("a", kwh=SHAPE), rows("c", kwh=SHAPE)]),
        mapping(a="611", b="611", c="645"),
    )
    with pytest.warns(PydsseWarning, match="kwh:load.611 lacks b"):
        assert read_readings(table, feeder, sensors).counts.tolist() == [0, 8]
    assert read_readings(table, feeder, sensors, Layout({"b": "ignore"})).counts.tolist() == [8, 8]


NETS = {
    "two columns": rows("611", **{"kWh Delivered": SHAPE, "kWh Received": 4.0}),
    "a minus sign": rows("611", **{"IMPORT (kWh)": SHAPE, "EXPORT (kWh)": -4.0}),
    "a net beside them": rows("611", Consumption=SHAPE, Generation=4.0, Net=SHAPE - 4),
    "two rows": pd.concat(
        [rows("611", direction="Delivered", kwh=SHAPE), rows("611", direction="Received", kwh=4.0)]
    ),
    "a column of quantities": pd.concat(
        [rows("611", uom="Wh del", value=1e3 * SHAPE), rows("611", uom="kWh rec", value=4.0)]
    ),
    "letters": pd.concat(
        [rows("611", **{"Flow Direction": way, "kWh": kwh}) for way, kwh in (("D", SHAPE), ("R", 4.0))]
    ),
    "words under any heading": pd.concat(
        [rows("611", kind="Consumption", kwh=SHAPE), rows("611", kind="Surplus Generation", kwh=4.0)]
    ),
    "no export": rows("611", kwh_del=SHAPE - 4, kwh_rec=np.nan),
    "two registers": rows(
        "611",
        TIME.insert(0, TIME[0] - TIME.freq),
        **{"kWh+": 9000 + np.append(0, SHAPE).cumsum(), "kWh-": 70_000 + 4.0 * np.arange(9)},
    ),
}


@pytest.mark.filterwarnings("ignore:.*running totals")
@pytest.mark.parametrize("form", NETS)
def test_delivered_and_received_energy_make_a_net(feeder, form):
    found = read_readings(NETS[form], feeder).to_frame()
    assert list(found) == ["kwh:load.611"] and found.index.tolist() == TIME.tolist()
    np.testing.assert_allclose(found["kwh:load.611"], 4 * (SHAPE - 4))


def test_two_directions_that_are_mapped_to_one_channel_make_its_net(feeder):
    sensors = pd.DataFrame({"channel": "kwh:load.611", "meter": ["7:kwh_del", "7:kwh_rec"]})
    found = read_readings(
        rows("7.0", kwh_del=SHAPE, kwh_rec=4.0).rename(columns={"Premise": "id"}), feeder, sensors
    )
    np.testing.assert_allclose(found.values[:, 0], 4 * (SHAPE - 4))


def test_an_option_says_which_channel_is_received(feeder):
    table = pd.concat([rows("611", channel=1, Wh=1000 * SHAPE), rows("611", channel=2, Wh=4000.0)])
    table = table.rename(columns={"Wh": "value"}).assign(uom="Wh")
    with pytest.raises(InputError, match="--as '1 wh=kwh' or --as '1 wh=kwh received'"):
        read_readings(table, feeder)
    found = read_readings(table, feeder, layout=Layout({"1 wh": "kwh", "2 wh": "kwh received"}))
    np.testing.assert_allclose(found.values[:, 0], 4 * (SHAPE - 4))


def test_a_meter_whose_zeros_a_spreadsheet_dropped_is_found(feeder):
    table = pd.concat([rows("417", kw=5.0), rows("0418", kw=6.0), rows("418", kw=7.0)])
    found = read_readings(table, feeder, mapping(**{"00417": "611", "0418": "645", "418": "646"}))
    assert found.to_frame().iloc[0].to_dict() == {"p:load.611": 5, "p:load.645": 6, "p:load.646": 7}


def test_a_register_beside_its_intervals_is_left_out(feeder):
    table = rows("611", **{"Register kWh": 5000 + SHAPE.cumsum(), "kWh": SHAPE})
    with pytest.warns(PydsseWarning, match="left out .1.: 'register kwh'"):
        np.testing.assert_allclose(read_readings(table, feeder).values[:, 0], 4 * SHAPE)


def test_a_unit_of_another_quantity_is_refused():
    with pytest.raises(InputError, match="w is not a unit of kwh"):
        Layout(units={"kwh": "W"})


def test_a_comma_in_a_ratio_is_not_guessed():
    with pytest.raises(InputError, match="decimals or thousands"):
        Layout(pt_ratio="7,200:120")


def test_a_few_unknown_meters_are_counted_and_many_are_refused(feeder):
    table = pd.concat([rows(meter, kwh=SHAPE) for meter in ("m1", "m2", "m3", "m4", "m5")])
    with pytest.warns(PydsseWarning, match=r"left out \(2\): m4, m5"):
        assert len(read_readings(table, feeder, mapping(m1="611", m2="645", m3="646", m4="gone")).counts) == 3
    with pytest.raises(InputError, match="3 of 5 meters"):
        read_readings(table, feeder, mapping(m1="611", m2="645"))
    with pytest.raises(InputError, match="for another feeder"):
        read_readings(table, feeder, mapping(m1="s701a"))


def test_a_misspelt_name_in_an_option_is_refused(feeder):
    with pytest.raises(InputError, match="is named raedings"):
        read_readings(rows("611", kwh=SHAPE), feeder, layout=Layout(ct_ratio={"raedings": 40}))


@pytest.mark.parametrize(
    "columns",
    [
        {"kwh:load.671": 275_000, "kwh:load.611": 42_000},
        {"p:load.671": 1.1, "v:675.1": 2.38, "v:634.1": 0.275},
        {
            "v:load.611": 119,
            "v:load.646": 122,
            "v:650.1": 2400,
            "v:634.1": 275,
            **{f"v:sourcebus.{k}": 66_400 for k in (1,)},
        },
        {"v:675.1": 0.99, "v:634.1": 0.99, "vang:675.2": -2.13},
    ],
)
def test_the_advice_of_the_unit_check_works_when_pasted(cli, columns):
    columns = columns | (
        {f"v:load.{name}": 120 for name in ("645", "652", "692", "671")} if "v:load.611" in columns else {}
    )
    pd.DataFrame(columns, TIME.rename("time")).to_csv("meters.csv")
    status, _, refusal = cli("estimate", "ieee13", "meters.csv")
    options = " ".join(
        re.findall(r"--(?:unit|voltage-base) '[^']+'|--(?:unit|voltage-base) [^ ]+=\w+", refusal)
    )
    assert status == 2 and options
    assert cli("estimate", "ieee13", "meters.csv", *shlex.split(options))[0] == 0
