"""The Python examples of the pages on operators, feeders, the power flow and datasets."""

import re
from pathlib import Path

import pytest

RESULTS = {
    "operators": lambda names: names["residual"].shape == (32, 117) and names["scale"].grad > 0,
    "power-flow": lambda names: names["failed"] == [7] and abs(names["factor"].item() - 1.3) < 1e-4,
    "feeders": lambda names: len(names["feeder"].nodes) == 41,
    "place": lambda names: Path("new-sensors.csv").read_text().count("v:") == len(names["rows"]) == 3,
    "datasets": lambda names: len(names["readings"]) == len(names["voltages"]) == 100,
}


@pytest.mark.parametrize("page", RESULTS)
def test_examples_run(page):
    text, names = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert RESULTS[page](names)
