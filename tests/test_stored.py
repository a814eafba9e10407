"""Datasets and models on disk. tests/stored holds a sample of each, which later versions must still read."""

import json
import pickle
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from stored.remake import HERE, MODELS, SAMPLES, STEPS, estimates

import pydsse

FILES = sorted(
    f"{path.parent.name}/{path.name}" for kind in ("dataset", "wls") for path in (HERE / kind).iterdir()
)


every_format = pytest.mark.parametrize("samples", SAMPLES.values(), ids=[f"format {k}" for k in SAMPLES])


def copy_of(kind, samples=HERE):
    return Path(shutil.copytree(samples / kind, kind))


def edit_manifest(folder, change):
    (path,) = folder.glob("*.json")
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))


def forge(path, data):
    """With a checksum to match, as a faulty writer would leave it."""
    path.write_bytes(data)
    edit_manifest(path.parent, lambda manifest: manifest["files"].update({path.name: zlib.crc32(data)}))


def arrays_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), file.metadata()


def use(folder):
    if folder.name != "dataset":
        return estimates(folder)
    dataset = pydsse.load_dataset(folder)
    return dataset.readings, dataset.truth


@every_format
def test_the_sample_dataset_opens_and_obeys_the_power_flow(samples):
    dataset = pydsse.load_dataset(samples / "dataset")
    truth, readings = dataset.truth, dataset.readings
    assert dataset.feeder.nodes == pydsse.load_feeder("ieee13").nodes
    solved = pydsse.power_flow(dataset.feeder, truth.power, source=truth.source, state=truth.state)
    np.testing.assert_allclose(solved, truth.voltages, rtol=1e-6)
    metered = readings.values[:, readings.sensors.channels.names.index("v:sourcebus.1")]
    assert (
        np.nanmax(np.abs(metered / np.abs(truth.voltages[:, dataset.feeder.nodes.index("sourcebus.1")]) - 1))
        < 0.01
    )


@pytest.mark.parametrize("kind", MODELS)
@every_format
def test_a_sample_model_gives_the_same_estimates(kind, samples):
    found, expected = estimates(samples / kind, samples), np.load(samples / f"{kind}.npy")
    if samples == HERE and kind != "dt":  # its prior is the same, but the steps now inform each other
        assert (np.abs(np.abs(found[0]) - np.abs(expected[0])) < 0.5 * expected[1].real).all()
        np.testing.assert_allclose(found[1], expected[1], rtol=0.2)
    else:
        np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)
        np.testing.assert_allclose(found[1:], expected[1:], rtol=1e-3)
    np.testing.assert_allclose(
        found[0], pydsse.load_dataset(samples / "dataset").truth.voltages[-STEPS:], rtol=0.05
    )


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["deleted", "emptied", "halved"])
def test_a_lost_or_cut_file_is_refused_by_name(name, damage):
    folder, path = copy_of(Path(name).parent.name), Path(name)
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(data[: len(data) // 2 * (damage == "halved")])
    if (path.name, damage) == ("sensors.csv", "halved"):  # users may edit it, so only a broken row shows
        path.write_bytes(data[: data.index(b"\n", len(data) // 2) + 2])
    with pytest.raises(pydsse.InputError, match=path.name):
        use(folder)


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith((".npy", ".safetensors"))])
def test_any_changed_bit_is_refused(name):
    folder, data, draw = copy_of(Path(name).parent.name), (HERE / name).read_bytes(), random.Random(0)
    for _ in range(5):
        changed = bytearray(data)
        changed[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        Path(name).write_bytes(changed)
        with pytest.raises(pydsse.InputError, match="is damaged"):
            use(folder)


@pytest.mark.parametrize("kind", ["dataset", "wls"])
def test_a_manifest_with_any_fact_lost_or_wrong_is_refused_or_harmless(kind):
    folder = copy_of(kind)
    (path,) = folder.glob("*.json")
    whole = json.loads(path.read_text())
    for key in whole:
        for manifest in ({k: v for k, v in whole.items() if k != key}, whole | {key: [None]}):
            path.write_text(json.dumps(manifest))
            try:
                use(folder)
            except pydsse.InputError as error:
                assert "\n" not in str(error)
            else:
                assert key not in ("format", "files", "fingerprint", "model")


def test_a_newer_format_or_another_feeder_gets_one_line(cli):
    readings = HERE / "dataset" / "readings.parquet"
    for kind in ("dataset", "wls"):
        edit_manifest(copy_of(kind), lambda manifest: manifest.update(format=3))
    other = pydsse.generate("ieee37", steps=12, controls="frozen", out="other").path
    forge(copy_of("bayes") / "feeder.safetensors", (other / "feeder.safetensors").read_bytes())
    edit_manifest(Path("bayes"), lambda manifest: manifest.update(format=2))
    for command, cause in (
        (("train", "dataset", "--model", "wls"), "upgrade pydsse"),
        (("estimate", "wls", readings), "upgrade pydsse"),
        (("evaluate", HERE / "wls", "--data", other), "feeder"),
        (("estimate", HERE / "wls", other / "readings.parquet"), "ieee13"),
        (("estimate", "bayes", readings), "is not the feeder"),
    ):
        status, output, error = cli(*command)
        assert (status, output, error.count("\n")) == (2, "", 1)
        assert cause in error


class Planted:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("name", ["dataset/voltages.npy", "wls/model.safetensors", "wls/feeder.safetensors"])
def test_loading_runs_no_pickle(name):
    folder = copy_of(Path(name).parent.name)
    np.save("objects.npy", np.array([Planted()]), allow_pickle=True)
    for data in (pickle.dumps(Planted()), Path("objects.npy").read_bytes()):
        forge(Path(name), data)
        with pytest.raises(pydsse.InputError, match="is damaged"):
            use(folder)
    assert not Path("ran").exists()


@every_format
def test_every_index_of_a_stored_feeder_is_checked_on_loading(samples):
    path = copy_of("wls", samples) / "feeder.safetensors"
    arrays, layout = arrays_of(path)
    indices = [name for name, array in arrays.items() if array.dtype.kind == "i" and array.size]
    assert len(indices) > 15
    for name in [*(each for each in indices if not each.endswith("order")), *{"/regulators"} & arrays.keys()]:
        for wrong in (-2, 1 << 20):
            changed = arrays[name].copy()
            changed.flat[0] = wrong
            forge(path, safetensors.numpy.save(arrays | {name: changed}, layout))
            with pytest.raises(pydsse.InputError, match="out of range"):
                pydsse.load_model("wls")


@pytest.mark.parametrize(
    "name", ["wls/feeder.safetensors", "bayes/model.safetensors", "dt/model.safetensors"]
)
@every_format
def test_every_array_of_the_wrong_length_is_refused(name, samples):
    folder = copy_of(Path(name).parent.name, samples)
    arrays, layout = arrays_of(name)
    for key, array in arrays.items():
        if array.ndim and len(array) and key not in ("/ports", "/regulators"):  # these may have any length
            forge(Path(name), safetensors.numpy.save(arrays | {key: array[:-1]}, layout))
            with pytest.raises(pydsse.InputError):
                use(folder)
