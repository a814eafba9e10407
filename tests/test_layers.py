"""Imports run one way, and the heavy libraries are each loaded in one place."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package or module imports only those before it. docs/architecture.md describes them.
LAYERS = """errors progress limits storage grid migrations physics opendss metering tables simulation estimator neural models
    calibration outputs live fleets bench""".split()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    for path in sorted((ROOT / "pydsse").rglob("*.py")):
        if (layer := path.relative_to(ROOT / "pydsse").parts[0].removesuffix(".py")) != "__init__":
            yield path, layer, list(imports(path))


def test_a_layer_imports_only_those_before_it():
    for path, layer, names in modules():
        for parts in (name.split(".") for name in names if name.split(".")[0] == "pydsse"):
            assert len(parts) > 1 and parts[1] in LAYERS[: LAYERS.index(layer) + 1], (
                f"{path} imports {'.'.join(parts)}"
            )


@pytest.mark.parametrize(
    ("library", "layers"),
    [
        ("opendssdirect", {"opendss"}),
        ("pydsse.physics._native", {"physics"}),
        ("torch", {"physics", "neural", "bench"}),
        ("plotly", {"outputs"}),
        ("distributed", {"fleets"}),
        ("typer", set()),
        ("rich", set()),
    ],
)
def test_a_library_stays_in_its_layers(library, layers):
    assert {
        layer for _, layer, names in modules() if any(f"{name}.".startswith(f"{library}.") for name in names)
    } == layers


def test_the_library_never_prints_or_exits():
    for path, _, _ in modules():
        calls = {
            ast.unparse(node.func)
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.Call)
        }
        assert not calls & {"print", "exit", "sys.exit"}, path


def loaded_by(*commands):
    script = f"import json, sys; from pydsse.cli.main import run; assert not any(run(c.split()) for c in {commands}); "
    script += "json.dump(list(sys.modules), open('modules.json', 'w'))"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    return set(json.loads(Path("modules.json").read_text()))


def test_commands_without_a_network_never_load_torch():
    assert "torch" not in loaded_by(
        "--version",
        "inspect ieee13",
        "generate ieee13 --steps 100 --controls frozen",
        "train --model bayes",
        "evaluate --report scores.html",
        "estimate ieee13 datasets/ieee13/readings.parquet --out v.csv --lines lines.csv --report v.html",
    )
