"""The HTML pages, in a browser."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import opened
from field import Field, script
from opendss_reference import Reference, write
from scripted import Scripted

import pydsse
from pydsse.estimator.events import incidents_table
from pydsse.outputs.reports import page as pages
from pydsse.outputs.reports.geometry import Tree

MARKUP = "<i>x</i></script><img/src=x>&amp;%{y}"
HOUSE = f"load.{MARKUP}"
OUTAGE = slice(60, 66)  # 15:00 to 16:15


class Staged(Scripted):
    """With the fuse of house 1 blown for a while."""

    def chunks(self, readings, size, uncertainty=True):
        row = {"hours": 0.25, "kind": "outage", "probability": 0.97, "customers": 1, "kw": 40.0}
        row |= {"likeliest": "transformer.h1", "element": "transformer.h1 or line.h1"}
        for estimate in super().chunks(readings, size, uncertainty):
            time = estimate.time.intersection(readings.time[OUTAGE])
            rows = [row] * len(time)
            yield dataclasses.replace(estimate, incidents=incidents_table(time, rows))


@pytest.fixture(scope="module")
def staged(opendss, tmp_path_factory):
    """A day in a town whose first house, its bus and the feeder itself have markup for names."""
    folder = tmp_path_factory.mktemp("staged")
    feeder = pydsse.load_feeder(write(folder / "town.dss", script()))

    def renamed(names):
        return tuple(re.sub(r"\bh0\b", MARKUP, name) for name in names)

    feeder = dataclasses.replace(
        feeder,
        name=MARKUP,
        nodes=renamed(feeder.nodes),
        devices=renamed(feeder.devices),
        buses=dataclasses.replace(feeder.buses, names=renamed(feeder.buses.names)),
    )
    model = Staged(feeder, 96, [f"v:{HOUSE}", "v:m3.2", "v:sub.1", "p:load.mill", "q:line.head.1"])
    node = feeder.node_index
    model.voltages[20:24, node[f"{MARKUP}.1"]] *= 0.9
    model.voltages[OUTAGE, [node["t1.1"], node["h1.1"]]] = 0
    model.voltages[40:44] = np.nan
    model.suspect_steps = [80]
    model.readings.iloc[80, 0] = 9.0
    model.readings.iloc[np.arange(96) % 4 > 0, 2] = np.nan  # an hourly meter
    model.readings.iloc[:24, 3] = np.nan
    sensors = pd.DataFrame({"channel": ["p:load.mill"], "meter": ["Mill 7731 kW"]})
    model.summary = pydsse.estimate_to_files(
        model, model.readings, sensors, report=folder / "report.html", standard="ansi"
    )
    model.report = folder / "report.html"
    return model


@pytest.fixture(scope="module")
def _open_report(chromium, staged):
    with opened(chromium, staged.report) as report:
        yield report


@pytest.fixture
def report(_open_report):
    _open_report.search(HOUSE)
    return _open_report


@pytest.fixture(scope="module")
def town(opendss, tmp_path_factory):
    """Two days of a town whose house 4 is on another phase than its script says."""
    folder = tmp_path_factory.mktemp("town")
    error = "edit transformer.h4 buses=[m0.3 t4.1]"
    field = Field(folder, lambda path: Reference(path, folder), steps=576, errors=error)
    field.files = [folder / "scada.parquet", folder / "meters.parquet"]
    field.scada.to_parquet(field.files[0])
    field.meters().to_parquet(field.files[1])
    return field


def per_unit(model, node, step=0):
    k = model.feeder.node_index[node]
    return abs(model.voltages[step, k]) / model.feeder.supply.nominal_volts[k]


def test_it_opens_on_the_worst_customer_and_names_stay_text(_open_report):
    report, page = _open_report, _open_report.page
    assert report.selected == HOUSE
    assert page.title() == f"State of {MARKUP}"
    assert report.rows("Voltage at each customer")[0][0] == HOUSE
    labels = page.locator(".leading dt").all_inner_texts()
    assert labels[:4] == ["Outside 0.95 to 1.05 pu", "ANSI C84.1", "Events", "Overloaded transformers"]
    page.locator(".map .point").last.hover(force=True)
    page.wait_for_selector(".map .tip")
    assert page.inner_text(".map .tip b") == HOUSE
    page.fill("#search", "<img")
    assert HOUSE in page.inner_text("#matches")
    assert page.locator("img, i:not(.swatch)").count() == 0


def test_hovering_gives_the_phase_the_band_and_the_reading(report, staged):
    report.search("m3")
    tip = report.tip_at("2024-06-01 02:00")
    assert tip.startswith("2024-06-01 02:00\n")
    for phase in (1, 2, 3):
        value = per_unit(staged, f"m3.{phase}")
        low, high = map(
            float, re.search(rf"phase {phase}: {value:.4f} pu.*\n95% band (\S+) to (\S+)", tip).groups()
        )
        assert (low, high) == pytest.approx((value - 0.00196, value + 0.00196), abs=1e-4)
    assert (
        f"reading, phase 2: {per_unit(staged, 'm3.2'):.4f} pu ({staged.readings['v:m3.2'].iloc[0]:,.0f} V)"
        in tip
    )


def test_no_line_crosses_failed_steps(report):
    assert re.search(r"phase 1: no value\n(.|\n)*failed", report.tip_at("2024-06-01 10:15"))
    traces, _ = report.plotted(report.chart())
    (line,) = (
        each["x"] for each in traces if each.get("line", {}).get("width") == 1.5 and "fill" not in each
    )
    gap = line.index(None)
    assert (line[gap - 1][11:16], line[gap + 1][11:16]) == ("09:45", "11:00")


def test_every_kind_of_thing_is_found(report):
    for text, name in {
        "H7": "load.h7",
        "bus h7": "h7",
        "m2.3": "m2",
        "transformer.h17": "transformer.h17",
        "7731": "load.mill",
        "q:line": "q:line.head.1",
    }.items():
        report.search(text)
        assert report.selected == name
        assert report.chart().locator(".js-line").count()
    report.search("no such thing")
    assert report.page.inner_text("#matches") == "Nothing has that name."
    report.page.go_back()
    report.page.wait_for_selector("#inspector h2:text-is('load.mill')")


def test_a_customer_leads_to_its_transformer_and_that_shows_its_loading(report, staged):
    report.search("load.h5")
    report.page.click("#inspector .related >> text=transformer.h5")
    shown = float(re.search(r"worst phase: ([\d.]+)", report.tip_at("2024-06-01 02:00"))[1])
    assert shown == pytest.approx(40 / 0.95, abs=1)  # 40 kW at 0.95 on 100 kVA, and a little loss
    assert "load.h5" in report.page.inner_text("#inspector .related")


def test_a_suspect_leads_to_its_readings_with_none_off_the_axis(report, staged):
    expected = staged.readings.iloc[0, 0]
    traces, layout = report.plotted(report.chart())
    assert layout["yaxis"]["range"][0] > 0.8  # the customer's chart keeps its scale, and points the way
    assert any("triangle-down" in each.get("marker", {}).get("symbol", []) for each in traces)
    report.table("Channels").locator("tbody").first.click()
    assert report.selected == f"v:{HOUSE}"
    low, high = report.plotted(report.chart())[1]["yaxis"]["range"]
    assert low < 9 and high > expected
    tip = report.tip_at("2024-06-01 20:00")
    assert f"expected: {expected:.1f} V" in tip and "suspect: 9.0 V" in tip


def test_a_slow_meter_is_not_missing(report, staged):
    missing = {row[0]: row[1] for row in report.rows("Channels")}
    assert (missing["v:sub.1"], missing["p:load.mill"]) == ("0.0%", "25.0%")
    assert staged.summary["missing"] == pytest.approx(0.05)


def test_tables_sort_all_their_rows_and_say_where_the_rest_is(report, staged):
    title = "Voltage at each customer"
    table = report.table(title)
    assert "Rows 1 to 10 of 19. --assets" in table.inner_text()
    table.get_by_role("button", name="customer").click()
    assert [row[0] for row in report.rows(title)][1:] == [f"load.h{k}" for k in range(1, 10)]
    table.get_by_role("button", name="highest [pu]").click()
    shown = report.rows(title)
    table.get_by_role("button", name="Next rows").click()
    highest = {row[0]: row[2] for row in shown + report.rows(title)}
    assert len(highest) == 19 and list(highest.values()) == sorted(highest.values(), reverse=True)
    assert highest["load.h9"] == f"{per_unit(staged, 'h9.1'):.4f}"


def test_an_outage_is_an_event_and_no_undervoltage(report, staged):
    assert report.rows("Outages and switching") == [
        ["Outage at transformer.h1", "2024-06-01 15:00", "97%", "1", "60", ""]
    ]
    report.table("Outages and switching").locator("tbody").click()
    assert {"line.h1", "load.h1"} <= set(report.page.locator("#inspector .related a").all_inner_texts())
    shaded = report.plotted(report.page.locator(".map"))[0][0]["x"]
    assert shaded.count(None) == 2  # the transformer and the service
    report.search("load.h1")
    assert "phase 1: no supply" in report.tip_at("2024-06-01 15:30")
    assert report.plotted(report.chart())[1]["yaxis"]["range"][0] > 0.9
    assert f"lowest [pu]\n{per_unit(staged, 'h1.1'):.4f}" in report.page.inner_text("#inspector")


def test_each_view_of_the_map_has_its_worst_on_top(report):
    card = report.page.locator(".map")
    assert card.locator(".limit").all_inner_texts() == ["0.95\nlimit", "1.05\nlimit"]
    for view, badness in {
        "Lowest": lambda value: -value,
        "Highest": lambda value: value,
        "Loading": lambda value: value,
        "Worst": lambda value: abs(value - 1),
    }.items():
        card.get_by_role("button", name=view).click()
        assert card.locator("[aria-pressed=true]").all_inner_texts() == [view]
        values = report.plotted(card)[0][-1]["marker"]["color"]
        assert np.diff([badness(value) for value in values]).min() > -2e-5
    report.search("sub")
    card.locator(".point").last.click(force=True)
    report.page.wait_for_function(
        "name => document.querySelector('#inspector h2').textContent == name", arg=HOUSE
    )


def test_it_works_by_keyboard_with_visible_focus(report):
    page, press = report.page, report.page.keyboard.press
    press("/")
    page.keyboard.type("load.h1")
    press("ArrowDown")
    press("Enter")
    assert report.selected == "load.h10"
    outlines = []
    while not page.evaluate("document.activeElement.matches('.plot')"):
        press("Tab")
        outlines.append(page.evaluate("getComputedStyle(document.activeElement).outlineStyle"))
    assert set(outlines) == {"solid"}
    press("End")
    press("ArrowLeft")
    assert report.chart().locator(".tip").inner_text().startswith("2024-06-01 23:30")
    press("+")
    assert report.plotted(report.chart(1))[1]["xaxis"]["range"][0].startswith("2024-06-01 11:52")
    page.get_by_role("button", name="Show on the map").press("Enter")
    press("ArrowLeft")
    assert report.selected == "t10" == page.inner_text(".map .tip b")


@pytest.mark.parametrize("card", [".map", "#inspector .time-chart", ".figure"])
def test_dragging_zooms_in_and_two_clicks_show_all(report, card):
    graph, mouse = report.page.locator(f"{card} .js-plotly-plot").first, report.page.mouse
    graph.evaluate("graph => graph.scrollIntoView({block: 'center'})")
    width = "graph => { const [a, b] = graph.layout.xaxis.range.map(end => end.at ? Date.parse(end) : end); return b - a }"
    whole, box = graph.evaluate(width), graph.locator(".nsewdrag").first.bounding_box()
    corners = [(box["x"] + share * box["width"], box["y"] + share * box["height"]) for share in (0.25, 0.75)]
    mouse.move(*corners[0])
    mouse.down()
    mouse.move(*corners[1], steps=2)
    mouse.up()
    wait = f"([graph, wanted]) => Math.abs(({width})(graph) / wanted - 1) < 0.05"
    report.page.wait_for_function(wait, arg=[graph.element_handle(), whole / 2])
    # What plotly makes of a double click. A real one would race with its clock.
    graph.evaluate("graph => ['doubleclick', 'relayout'].forEach(name => graph.emit(`plotly_${name}`, {}))")
    report.page.wait_for_function(wait, arg=[graph.element_handle(), whole])


def test_nothing_is_cut_off(report):
    assert report.cut_off() == []


def test_a_swipe_scrolls_and_a_tap_selects(chromium, staged):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    with opened(chromium, staged.report, "#bus:m3", **phone) as report:
        page = report.page
        assert report.selected == "m3"
        page.locator(".map .point").last.tap(force=True)
        page.wait_for_function(
            "name => document.querySelector('#inspector h2').textContent == name", arg=HOUSE
        )
        report.chart().locator(".plot").tap()
        assert page.wait_for_selector("#inspector .tip").inner_text().startswith("2024-06-01")
        touch = page.context.new_cdp_session(page)
        for plot in (".map .plot", "#inspector .plot", ".figure .plot"):
            page.locator(plot).first.evaluate("plot => plot.scrollIntoView({block: 'center'})")
            before = page.evaluate("scrollY")
            for y in range(420, 300, -20):
                kind = "touchStart" if y == 420 else "touchMove"
                touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
            page.wait_for_function("before => scrollY > before + 50", arg=before)
            touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})


@pytest.mark.filterwarnings("ignore:the readings make")
def test_a_day_without_rows_and_interval_meters_are_drawn_as_they_are(chromium, town):
    def kept(time):
        return (time <= "2025-05-05 12:00") | (time > "2025-05-06 12:00")

    meters = town.meters()
    readings = [town.scada[kept(town.scada.index)], meters[kept(meters["time"])]]
    summary = pydsse.estimate_to_files(town.path, readings, report="report.html")
    assert summary["missing"] == pytest.approx(0.5)
    with opened(chromium, "report.html", "#customer:load.h3") as report:
        assert {row[1] for row in report.rows("Channels")} == {"50.0%"}
        assert re.search("reading: no reading\nno readings", report.tip_at("2025-05-06 00:00"))
        tip = report.tip_at("2025-05-05 06:05")
        read = meters.set_index(["time", "meter"]).loc[(pd.Timestamp(tip[:16]).ceil("15min"), "h3"), "v"]
        assert f"({read:.1f} V)\nmean over 15 min" in tip
        assert "missing: 0.0 %" in report.tip_at(
            "2025-05-05 06:05", report.page.locator("#meters .time-chart")
        )


@pytest.mark.filterwarnings("ignore:the readings make")
def test_time_is_thinned_until_the_page_fits_and_keeps_its_extremes(chromium, monkeypatch):
    """A year in a zone with summer time, whose last steps come after a pause of ten years."""
    model = Scripted(pydsse.load_feeder("ieee13"), 35_040, ["v:675.1"])
    model.voltages *= np.random.default_rng(0).normal(1, 0.003, model.voltages.shape)
    model.voltages[20_001] *= 0.8
    time = model.readings.index.tz_localize("UTC").tz_convert("America/Chicago")
    model.readings.index = time[:-96].append(time[-96:] + pd.Timedelta(days=3650))
    monkeypatch.setattr(pages, "MOST_BYTES", len(pages.plotly.offline.get_plotlyjs()) + 200_000)
    pydsse.estimate_to_files(model, model.readings, report="report.html")
    assert Path("report.html").stat().st_size <= pages.MOST_BYTES
    with opened(chromium, "report.html", "#bus:652") as report:
        assert report.tip_at("2030-01-01").startswith("No rows between 2025-05-30 18:45 and 2035-05-28 19:00")
        report.tip_at("2024-12-26")
        for _ in range(6):
            report.chart().get_by_role("button", name="Zoom in").click()
        tip = report.tip_at("2024-12-26 02:15")
        first, last, steps = re.match(r"(.{16}) to (.*) CST \((\d+) steps\)", tip).groups()
        rows = time.tz_localize(None).to_series().between(first, (first[:11] + last)[-16:]).to_numpy()
        assert rows[20_001] and rows.sum() == int(steps) > 24
        volts = per_unit(model, "652.1", rows)
        assert f"phase 1: {volts.min():.4f} to {volts.max():.4f} pu" in tip


def test_a_single_failed_step_of_a_feeder_too_large_for_the_page(chromium, monkeypatch):
    model = Scripted(pydsse.load_feeder("ieee123"), 1)
    model.voltages[:] = np.nan
    monkeypatch.setattr(pages, "_CONTENTS_SHARE", 0.001)
    pydsse.estimate_to_files(model, model.readings, report="report.html")
    with opened(chromium, "report.html") as report:
        no_voltage, too_large = report.page.locator(".notice").all_inner_texts()
        assert no_voltage == "No step has a voltage." and "too large for one page" in too_large
        assert "room for these of all 91. --assets" in report.table("Voltage at each customer").inner_text()
        assert "failed" in report.tip_at(model.readings.index[0])


def test_the_scores_of_several_models(cli, chromium, series13):
    folders = ["a model with a rather long name that has to wrap on a phone", "<b>&amp;"]
    pydsse.train(series13, "mlp", epochs=2, out=folders[0])
    pydsse.train(series13, "mlp", epochs=1, out=folders[1])
    arguments = [
        "evaluate",
        *folders,
        "--data",
        series13.path,
        "--noise",
        "0,0.05",
        "--report",
        "scores.html",
    ]
    assert cli(*arguments)[0] == 0
    assert cli(*arguments)[0] == 2
    with opened(chromium, "scores.html") as report:
        sweep = report.page.locator(".figure").first
        assert sweep.locator(".legend button").all_inner_texts() == [*folders, "no-readings"]
        sweep.locator(".plot").press("ArrowRight")
        assert sweep.locator(".tip").inner_text().startswith(f"{folders[0]}\nmean error of |V| [pu]: ")
        sweep.get_by_role("button", name="no-readings").click()
        assert sweep.locator(".trace").count() == 2
        assert report.page.locator("#training h3").all_inner_texts() == folders
        assert report.cut_off() == []


def test_the_page_of_a_validation(cli, chromium, town):
    arguments = ["validate", town.path, *town.files, "--groups", 2, "--report"]
    assert "is an input" in cli(*arguments, town.files[1], "--force")[2]
    status, out, _ = cli(*arguments, "report.html", "--json")
    assert status == 0
    meters = pd.DataFrame(json.loads(out)["meters"]).query("test == 'meters'")
    worst = meters.nlargest(1, "mae_pu").iloc[0]
    with opened(chromium, "report.html") as report:
        assert report.selected == worst["channel"]
        row = report.rows("Hidden meters")[0]
        assert (row[1], row[-1]) == (f"{worst['mae_pu']:.3%}", f"{worst['power_flow_mae_pu']:.3%}")
        read = town.meters().set_index(["time", "meter"]).loc[("2025-05-06 18:00", worst["channel"][7:]), "v"]
        tip = report.tip_at("2025-05-06 18:00")
        assert re.search(rf"power flow: .*\nestimate: .*\n95% band .*\nreading: .*\({read:.1f} V\)", tip)
        assert report.cut_off() == []


def test_the_page_of_a_calibration(cli, chromium, town, monkeypatch):
    results, write_report = [], pydsse.write_report
    monkeypatch.setattr(
        pydsse, "write_report", lambda *given, force: results.append(given[0]) or write_report(*given)
    )
    arguments = ["calibrate", town.path, *town.files, "--out", "corrected", "--report"]
    assert "is an input" in cli(*arguments, town.path, "--force")[2] and not Path("corrected").exists()
    assert cli(*arguments, "corrected/report.html")[0] == 0
    (result,) = results
    found = result.findings.query("kind == 'phase'").iloc[0]
    with opened(chromium, "corrected/report.html") as report:
        row, evidence = report.rows("Connections, devices and meters")[:2]
        assert (row[:3], evidence) == ([f"Phase of {found['element']}", "2", "3"], [found["note"]])
        report.page.locator(".map .point").last.hover(force=True)
        assert report.page.wait_for_selector(".map .tip b").inner_text() == row[0] == report.selected
        tip = report.tip_at("2025-05-05 18:00")
        volts = [
            each.loc[tip[:16], "v:load.h4"]
            for each in (result.modelled_before, result.modelled_after, result.readings)
        ]
        shown = re.findall(r"(model before|model after|reading): .*\(([\d.]+) V\)", tip)
        assert [label for label, _ in shown] == ["model before", "model after", "reading"]
        assert [float(each) for _, each in shown] == pytest.approx(volts, abs=0.07)
        assert report.cut_off() == []


def test_only_a_validation_or_a_calibration_is_written():
    with pytest.raises(pydsse.InputError, match="estimate_to_files"):
        pydsse.write_report(pydsse.load_feeder("ieee13"), "report.html")
    assert not any(Path().iterdir())


def test_the_page_of_a_large_feeder_is_small(public_data):
    model = Scripted(pydsse.load_feeder(public_data / "feeders/ieee/8500-Node/Master-unbal.dss"), 96)
    model.voltages *= np.random.default_rng(0).normal(1, 0.01, model.voltages.shape)
    pydsse.estimate_to_files(model, model.readings, report="report.html")
    assert Path("report.html").stat().st_size <= 15e6


@pytest.mark.parametrize("kept", [0, 0.6, 1])
def test_no_bus_lies_under_another(kept):
    feeder = pydsse.load_feeder("ieee123")
    coordinates = feeder.buses.coordinates.copy()
    coordinates[int(kept * len(coordinates)) :] = np.nan
    coordinates[[30, 31, 50]] = coordinates[29]
    tree = Tree(dataclasses.replace(feeder, buses=dataclasses.replace(feeder.buses, coordinates=coordinates)))
    positions = tree.positions()
    assert np.isfinite(positions).all() and len(np.unique(positions, axis=0)) == len(positions)
    if kept:
        moved = np.linalg.norm(positions - coordinates, axis=1)
        assert np.nanmedian(moved) == 0 and np.nanmax(moved) < 0.05 * np.ptp(positions, axis=0).max()


def test_the_services_of_a_real_feeder_are_spread_out(public_data):
    tree = Tree(pydsse.load_feeder(public_data / "feeders/epri-ckt5/Master_ckt5.dss"))
    positions = tree.positions()
    assert not tree.is_schematic and len(np.unique(positions.round(1), axis=0)) == len(positions)
