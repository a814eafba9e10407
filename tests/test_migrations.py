"""A feeder of format 1 opens with its own numbers, and with elements that act like those of its script."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from opendss_reference import worst_pu
from stored.remake import HERE, MODELS, SAMPLES

import pydsse
from pydsse.grid import changes


@pytest.fixture
def old():
    return pydsse.load_dataset(HERE / "plant").feeder


@pytest.fixture
def fresh(opendss):
    return pydsse.load_feeder(HERE / "plant.dss")


def test_the_samples_are_of_the_formats_that_they_stand_for():
    for version, folder in (*SAMPLES.items(), (1, HERE / "plant")):
        manifests = [*folder.glob("dataset.json")] or [
            path for kind in ("dataset", *MODELS) for path in (folder / kind).glob("*.json")
        ]
        assert {json.loads(path.read_text())["format"] for path in manifests} == {version}


def test_every_stored_array_is_kept_to_the_bit(old):
    arrays = safetensors.numpy.load_file(HERE / "plant" / "feeder.safetensors")
    for key in arrays.keys() - {"/regulators"}:
        found = old
        for name in key.split("/")[1:]:
            found = getattr(found, name)
        parts = np.stack([found.real, found.imag], -1) if np.iscomplexobj(found) else found
        np.testing.assert_array_equal(parts, arrays[key], err_msg=key)


def test_the_recovered_elements_compile_to_the_stored_matrices(old):
    again, truth = old.recompiled(), pydsse.load_dataset(HERE / "plant").truth
    assert (again.terminals.names, again.state.tolist()) == (old.terminals.names, old.state.tolist())
    for matrix in (lambda feeder: feeder.network, lambda feeder: feeder.terminals.current):
        np.testing.assert_allclose(
            matrix(again).at_base().toarray(), matrix(old).at_base().toarray(), rtol=1e-9, atol=1e-9
        )
    solved = pydsse.power_flow(again, truth.power, source=truth.source, state=truth.state)
    assert worst_pu(old, solved, truth.voltages) < 1e-7


def test_a_further_control_leaves_the_stored_terms_as_they_are(old):
    wider = old.with_controls(["status:line.one"]).network
    np.testing.assert_array_equal(
        wider.term_value[wider.term_control < len(old.controls)], old.network.term_value
    )


def test_what_the_matrices_tell_equals_the_script(old, fresh):
    assert (old.fingerprint, old.controls) == (fresh.fingerprint, fresh.controls)
    assert (old.phase.tolist(), old.device_kind.tolist()) == (
        fresh.phase.tolist(),
        fresh.device_kind.tolist(),
    )
    for name, column in vars(old.control_table).items():
        assert name == "element" or column.tolist() == getattr(fresh.control_table, name).tolist()
    np.testing.assert_allclose(
        old.service_points.transformer_kva, fresh.service_points.transformer_kva, rtol=1e-3
    )
    for name in ("line.one", "line.two", "line.switch", "line.tie", "transformer.yard", "capacitor.bank"):
        found, right = old.elements[name], fresh.elements[name]
        assert (found.kind, found.phases, found.status, found.steps) == (
            right.kind,
            right.phases,
            right.status,
            right.steps,
        )
        assert found.rated_kva == pytest.approx(right.rated_kva, nan_ok=True)
    (found,), (right,) = old.regulators, fresh.regulators
    assert (found.ends[0], found.vreg, found.x / found.ctprim) == (right.ends[1], 124, 3 / 200)
    amps = [
        (feeder.sensed_currents(each).at_base() @ feeder.voltages)
        for feeder, each in ((old, found), (fresh, right))
    ]
    assert amps[0][0] == pytest.approx(amps[1][1])


@pytest.mark.parametrize(
    "change",
    [
        lambda feeder: changes.with_impedance(feeder, "line.two", 3),
        lambda feeder: changes.with_impedance(feeder, "transformer.yard", 2),
        lambda feeder: changes.with_tap(feeder, "transformer.yard", 1.05),
        lambda feeder: changes.with_tap(feeder, "transformer.reg", 0.95),
        lambda feeder: changes.with_tap(feeder, "transformer.pole", 0.95, 1),
        lambda feeder: changes.with_status(feeder, "line.one", 0),
        lambda feeder: changes.with_status(feeder, "line.tie", 1),
        lambda feeder: changes.with_status(feeder, "capacitor.bank", 3),
    ],
)
def test_a_change_to_a_recovered_element_acts_as_on_the_scripts(old, fresh, change):
    found, right = (pydsse.power_flow(change(feeder), feeder.nominal_power) for feeder in (old, fresh))
    assert worst_pu(fresh, found, right) < 1e-6 < worst_pu(fresh, right, fresh.voltages)


@pytest.mark.parametrize("kind", MODELS)
def test_an_old_model_is_evaluated_on_an_old_or_a_new_dataset(kind):
    for samples in SAMPLES.values():
        (row, blind) = pydsse.evaluate(HERE / kind, samples / "dataset", missing=[0])
        assert (row["model"], blind["model"]) == (kind, "no-readings")


def test_a_model_trained_on_an_old_dataset_is_stored_in_the_present_format():
    pydsse.train(HERE / "dataset", "wls", out="model")
    model, old = pydsse.load_model("model"), pydsse.load_dataset(HERE / "dataset").feeder
    assert (model.manifest["format"], model.feeder.fingerprint) == (2, old.fingerprint)
    assert [dataclasses.astuple(each) for each in model.feeder.regulators] == [
        dataclasses.astuple(each) for each in old.regulators
    ]
    np.testing.assert_array_equal(model.feeder.elements.primitive, old.elements.primitive)
