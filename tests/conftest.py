import os
import shutil
from pathlib import Path

import pytest

import pydsse
from pydsse.physics.native import extension


@pytest.fixture(scope="session")
def public_data():
    """A folder that holds feeders/ and readings/; docs/development.md says where they come from."""
    if not os.environ.get("PYDSSE_PUBLIC_DATA"):
        pytest.skip("PYDSSE_PUBLIC_DATA is not set")
    return Path(os.environ["PYDSSE_PUBLIC_DATA"])


@pytest.fixture(scope="session")
def opendss():
    return pytest.importorskip("opendssdirect")


@pytest.fixture(scope="module")
def chromium():
    """Playwright drives the one on the PATH, and needs none of its own."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-software-rasterizer"]
        browser = playwright.chromium.launch(executable_path=program, args=flags, timeout=0)
        yield browser
        browser.close()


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


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    from pydsse.physics.tensors import why_not

    if reason := why_not(torch.device(request.param)):
        pytest.skip(reason)
    return torch.device(request.param)


@pytest.fixture(params=[*extension.instruction_sets(), "cuda"])
def variant(request):
    """Each build of the kernels that this machine runs. The value is the device to put tensors on."""
    import torch

    from pydsse.physics.tensors import why_not

    if request.param == "cuda":
        if reason := why_not(torch.device("cuda")):
            pytest.skip(reason)
        yield torch.device("cuda")
        return
    before = extension.instruction_set()
    extension.use_instruction_set(request.param)
    yield torch.device("cpu")
    extension.use_instruction_set(before)


@pytest.fixture
def reference(opendss, tmp_path_factory):
    """Opens a script in an OpenDSS context that the test drives itself."""
    from opendss_reference import Reference

    opened = []

    def open_script(path):
        opened.append(Reference(path, tmp_path_factory.mktemp("opendss")))
        return opened[-1]

    yield open_script
    for each in opened:
        each.dss.Basic.ClearAll()
