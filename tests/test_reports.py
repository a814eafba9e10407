"""The HTML pages, as a browser draws them."""

import dataclasses
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scripted import Scripted

import pydsse
from pydsse.outputs.reports.geometry import Tree

MARKUP = "<i>x</i></script><img/src=x>"


@pytest.fixture
def drawn():
    """Opens a page in Chromium, and returns its body once every chart is drawn."""
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split()
    flags += ["--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [
        "--enable-logging=stderr",
        "--virtual-time-budget=30000",
        f"--user-data-dir={Path('profile').resolve()}",
    ]

    def draw(page):
        done = subprocess.run(
            [browser, *flags, "--dump-dom", Path(page).resolve().as_uri()],
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        assert "CONSOLE" not in done.stderr  # a script's error, or a request that the page's policy stopped
        body = done.stdout[done.stdout.index("<body") : done.stdout.index("</main>")]
        assert f'data-drawn="{body.count("js-plotly-plot")}"' in body
        return body

    return draw


def test_the_estimate_report_draws_and_names_stay_text(drawn):
    feeder = pydsse.load_feeder("ieee13")
    renamed = {
        "name": MARKUP,
        "nodes": tuple(node.replace("rg60", MARKUP) for node in feeder.nodes),
        "buses": dataclasses.replace(
            feeder.buses, names=tuple(bus.replace("rg60", MARKUP) for bus in feeder.buses.names)
        ),
    }
    model = Scripted(dataclasses.replace(feeder, **renamed), 96, [f"v:{MARKUP}.1", "p:load.671"])
    model.voltages[40], model.suspect_steps, model.readings.iloc[10:20] = np.nan, [3], np.nan
    pydsse.estimate_to_files(model, model.readings, report="report.html")
    body = drawn("report.html")
    labels = re.findall(r">([^<>]+)</text>", body)
    assert {"meter", "phase 3", "95% band", "reading", "suspect", "failed"} <= set(labels)
    assert "v:&lt;i&gt;x&lt;/i&gt;&lt;/script&gt;&lt;img/src=x&gt;.1" in labels
    assert "Nodes outside the limits" in body and "Suspect meters" in body
    assert not re.search("<i>|<img", re.sub('="[^"]*"', "", body))


def test_the_evaluate_report_draws(cli, drawn, series13):
    pydsse.train(series13, "mlp", epochs=2)
    assert cli("evaluate", "--data", series13.path, "--noise", "0,0.05", "--report", "scores.html")[0] == 0
    labels = set(re.findall(r">([^<>]+)</text>", drawn("scores.html")))
    assert {
        "mlp",
        "no-readings",
        "readings missing",
        "noise on P and Q",
        "true |V| [pu]",
        "error of |V| [pu]",
        "epoch",
    } <= labels
    assert cli("evaluate", "--data", series13.path, "--report", "scores.html")[0] == 2


def test_a_year_makes_a_small_page_that_keeps_one_bad_step():
    model = Scripted(pydsse.load_feeder("ieee13"), 35_040)
    model.voltages[20_001] *= 0.8
    pydsse.estimate_to_files(model, model.readings, report="report.html")
    assert Path("report.html").stat().st_size < 7e6
    assert "at the worst step, 2024-12-26 08:15" in Path("report.html").read_text("utf-8")


def test_the_page_of_a_large_feeder_is_small(public_data):
    model = Scripted(pydsse.load_feeder(public_data / "feeders/ieee/8500-Node/Master-unbal.dss"), 96)
    pydsse.estimate_to_files(model, model.readings, report="report.html")
    assert Path("report.html").stat().st_size < 10e6


@pytest.mark.parametrize("kept", [0, 0.6])
def test_buses_without_coordinates_are_laid_out(kept):
    feeder = pydsse.load_feeder("ieee123")
    coordinates = feeder.buses.coordinates.copy()
    coordinates[int(kept * len(coordinates)) :] = np.nan
    tree = Tree(dataclasses.replace(feeder, buses=dataclasses.replace(feeder.buses, coordinates=coordinates)))
    positions, placed = tree.positions(), np.isfinite(coordinates)
    assert np.isfinite(positions).all()
    np.testing.assert_array_equal(positions[placed], coordinates[placed])
    assert kept or len(np.unique(positions, axis=0)) == len(positions)
