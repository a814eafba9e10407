import os
from pathlib import Path

import pytest

import pydsse


@pytest.fixture(scope="session")
def public_data():
    """A folder that holds feeders/ and readings/; docs/development.md says where they come from."""
    if not os.environ.get("PYDSSE_PUBLIC_DATA"):
        pytest.skip("PYDSSE_PUBLIC_DATA is not set")
    return Path(os.environ["PYDSSE_PUBLIC_DATA"])


@pytest.fixture(scope="session")
def opendss():
    return pytest.importorskip("opendssdirect")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def series13(tmp_path_factory):
    """600 steps of IEEE 13 with hybrid metering and frozen controls. Tests must not change it."""
    return pydsse.generate(
        "ieee13", steps=600, controls="frozen", out=tmp_path_factory.mktemp("data") / "series13"
    )


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""
    from pydsse.cli.main import run

    def call(*arguments):
        return run([str(argument) for argument in arguments]), *capsys.readouterr()

    return call
