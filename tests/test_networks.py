"""What a network computes: the architectures, the linear path, the presets and the estimator around them."""

import numpy as np
import pytest
import torch

import pydsse
from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator.interface import Estimate
from pydsse.models.evaluate import degraded
from pydsse.neural.linear_path import LinearPath
from pydsse.neural.network import ARCHITECTURES
from pydsse.neural.scaling import Inputs
from pydsse.neural.settings import DEFAULTS, PAPER, SEQUENCE_MODELS, Settings, choose_settings
from pydsse.neural.twin import FusionBlock, GroupedQueryAttention
from pydsse.physics.native import Product

TINY = {"width": 16, "feedforward": 16, "blocks": 1, "epochs": 1}


@pytest.fixture(scope="module")
def trained(series13, tmp_path_factory):
    """Trains a tiny model, once for each choice of settings."""
    models = {}

    def train(kind="dt", dataset=series13, **settings):
        key = (kind, dataset.id, *settings.items())
        if key not in models:
            out = tmp_path_factory.mktemp("model")
            models[key] = pydsse.train(dataset, kind, out=out, device="cpu", **TINY | settings)
        return models[key]

    return train


@pytest.fixture(scope="module")
def live34(opendss, tmp_path_factory):
    return pydsse.generate("ieee34", steps=600, out=tmp_path_factory.mktemp("data"))


def estimate(model, readings, size=1000):
    return Estimate.joined(model.chunks(readings, size), readings.time)


def changed(readings, where, value):
    values = readings.values.copy()
    values[where] = value
    return readings.of_snapshots(readings.time, values, readings.sensors)


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize("kind", DEFAULTS)
def test_an_estimate_ignores_later_readings_and_the_chunk_size(trained, series13, kind, preset):
    model, readings = trained(kind, preset=preset), degraded(series13, 0.3, "reading", None, 0)
    whole = estimate(model, readings).voltages
    altered = estimate(model, changed(readings, np.s_[50:], 1.01 * readings.values[50:])).voltages
    np.testing.assert_array_equal(altered[:50], whole[:50])
    assert np.abs(altered[50] - whole[50]).max() > 1e-2
    for size in (1, 7):
        np.testing.assert_allclose(estimate(model, readings[:30], size).voltages, whole[:30], rtol=1e-6)


@pytest.mark.parametrize("kind", SEQUENCE_MODELS)
def test_sequence_models_see_exactly_their_window(trained, series13, kind):
    model, readings = trained(kind, preset="paper"), series13.readings[series13.test]
    other = changed(readings, 20, 1.05 * readings.values[20])
    moved = (estimate(model, readings).voltages != estimate(model, other).voltages).any(axis=1)
    assert np.flatnonzero(moved).tolist() == list(range(20, 20 + model.network.settings.window))


@pytest.mark.parametrize("kind", ["dt", "lstm"])
def test_no_position_in_a_training_window_sees_a_later_one(kind):
    core = ARCHITECTURES[kind](torch.arange(6) < 4, 3, Settings(width=8, window=5))
    features = torch.randn(1, 5, 6, requires_grad=True)
    core(features)[0, 2].sum().backward()
    assert features.grad[0].any(dim=1).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("settings", "same"), [({}, False), ({"rank": 0}, False), ({"preset": "paper"}, True)]
)
def test_a_gap_is_a_zero_only_in_the_papers_models(trained, series13, settings, same):
    model, readings = trained(**settings), series13.readings[series13.test]
    where = np.s_[:, readings.sensors.channels.of("p")]
    gap, zero = (estimate(model, changed(readings, where, value)).voltages for value in (np.nan, 0.0))
    assert np.array_equal(gap, zero) == same


def test_a_horizon_predicts_from_earlier_readings_alone(trained, series13):
    model, readings = trained(horizon=1), series13.readings[series13.test]
    result = estimate(model, readings)
    altered = estimate(model, changed(readings, 30, 1.05 * readings.values[30])).voltages
    assert np.flatnonzero((altered != result.voltages).any(axis=1))[0] == 31
    assert result.status[:2].tolist() == ["no-readings", "ok"]
    np.testing.assert_allclose(estimate(model, readings, 7).voltages, result.voltages, rtol=1e-6)
    now, ahead, blind = (row["v_mae"] for row in pydsse.evaluate([trained(), model], series13, missing=[0]))
    assert now < ahead < 0.7 * blind


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_physics_layer_is_exact_where_nothing_is_injected(trained, live34, kind, device):
    model = pydsse.load_model(trained(kind, live34, physics="layer").path, str(device))
    feeder, result = live34.feeder, estimate(model, degraded(live34, 0.3, "reading", None, 0))
    currents = np.abs(Product(feeder.network, feeder.state)(result.voltages, result.state))
    assert len(np.unique(result.state, axis=0)) > 1
    assert np.delete(currents, feeder.ports, axis=1).max() < 1e-5 < 1 < currents.max()


def test_an_unreported_tap_is_inferred_and_a_reported_one_is_kept(trained, live34):
    model, readings, truth = trained("dt", live34), live34.readings[live34.test], live34.truth[live34.test]
    np.testing.assert_array_equal(estimate(model, readings).state, truth.state)
    inferred = estimate(model, changed(readings, np.s_[:, readings.sensors.channels.of("tap")], np.nan)).state
    usual = model.network.usual_state.numpy()
    assert np.abs(inferred - truth.state).mean() < 0.5 * np.abs(usual - truth.state).mean()
    positions = (inferred - truth.state) / 0.00625
    np.testing.assert_allclose(positions, positions.round(), atol=1e-6)


def test_absent_channels_are_gaps_and_unknown_ones_are_left_out(trained, series13, live34):
    model, readings = trained(), series13.readings[series13.test]
    kept = np.arange(readings.values.shape[1]) % 3 > 0
    np.testing.assert_array_equal(
        estimate(model, readings.columns(np.flatnonzero(kept)[::-1])).voltages,
        estimate(model, changed(readings, np.s_[:, ~kept], np.nan)).voltages,
    )
    other = pydsse.generate("ieee13", steps=5, sensors="injections", controls="frozen").readings
    with pytest.warns(PydsseWarning, match="leaves them out"):
        estimate(model, other)
    with pytest.raises(InputError, match="none of this dt model's channels"):
        estimate(model, other.columns(np.array(other.sensors.channels.names) == "p:633.1"))


def test_the_linear_path_is_gaussian_conditioning_on_the_readings_that_arrived(device):
    torch.manual_seed(0)
    path = LinearPath(torch.zeros(6, dtype=torch.bool), 2, 1)
    path.loadings.normal_()
    path.own.uniform_(0.1, 1)
    readings, sigma, seen = torch.randn(6), torch.rand(6), torch.tensor([0, 1, 1, 0, 1, 1]).bool()
    covariance = (path.loadings @ path.loadings.T + path.own.diag()).float()
    expected = covariance[:, seen] @ torch.linalg.solve(
        (covariance + sigma.square().diag())[seen][:, seen], readings[seen]
    )
    given = (each[None, None].to(device) for each in (readings.masked_fill(~seen, torch.nan), sigma))
    torch.testing.assert_close(path.to(device).completed(*given)[0, 0].cpu(), expected)


def test_the_linear_path_recovers_the_covariance_of_its_readings():
    torch.manual_seed(0)
    loadings, own = torch.randn(12, 2), 0.1 + torch.rand(12)
    clean = torch.randn(4000, 2) @ loadings.T + torch.randn(4000, 12) * own.sqrt()
    path = LinearPath(torch.zeros(12, dtype=torch.bool), 2, 1)
    path.fit_readings(clean, torch.full_like(clean, 0.2))
    torch.testing.assert_close(path.own.float(), own, rtol=0.15, atol=0.02)
    fitted = (path.loadings @ path.loadings.T + path.own.diag()).float()
    torch.testing.assert_close(fitted, clean.T.cov(), rtol=0, atol=0.1)


def test_a_missing_tap_is_carried_forward_and_fades_with_age():
    path = LinearPath(torch.tensor([True]), 1, 1)
    path.drift.fill_(0.01)
    completed = path.completed(torch.tensor([[[2.0], [torch.nan], [torch.nan]]]), torch.zeros(1, 3, 1))
    torch.testing.assert_close(completed.flatten(), torch.tensor([2, 2 / 1.01, 2 / 1.02]))


def test_scaling_wraps_angles_and_clamps_the_spread():
    inputs = Inputs(torch.tensor([True, False]))
    inputs.fit(torch.tensor([[179.0, 2400.0], [-179.0, 2400.0]], dtype=torch.float64))
    torch.testing.assert_close(inputs.spread, torch.tensor([1.0, 0.24], dtype=torch.float64))
    scaled = inputs.standardised(torch.tensor([-178.0, 2400.48], dtype=torch.float64))
    torch.testing.assert_close(scaled, torch.tensor([2.0, 2.0]))


def test_attention_is_equation_4_with_shared_keys_and_values():
    attention, x = GroupedQueryAttention(Settings(width=8, heads=4, groups=2)), torch.randn(1, 3, 8)
    query, key, value = attention.project(x[0]).unflatten(-1, (8, 2)).transpose(0, 1).split([4, 2, 2])
    later = torch.ones(3, 3).triu(1).bool()
    heads = [
        (query[k] @ key[k // 2].T / 2**0.5).masked_fill(later, -torch.inf).softmax(-1) @ value[k // 2]
        for k in range(4)
    ]
    torch.testing.assert_close(attention(x)[0], attention.merge(torch.cat(heads, dim=-1)))


def test_fusion_is_equations_5_and_6():
    block, power, voltage = FusionBlock(Settings(width=8)), torch.randn(1, 3, 8), torch.randn(1, 3, 8)
    a1, a2 = power + block.power.attend(power), voltage + block.voltage.attend(voltage)
    expected = block.voltage.gate(a2) * a2 + a1, block.power.gate(a1) * a1 + a2
    torch.testing.assert_close(block(power, voltage), expected)


@pytest.mark.parametrize(("kind", "physics"), [("mlp", "none"), ("pinn", "loss")])
def test_the_physics_informed_preset_is_the_papers_table_1(kind, physics):
    s = choose_settings(kind, "paper", False, {})
    assert (s.learning_rate, s.schedule, s.clip, s.epochs) == (0.01, "plateau", 1, 2000)
    assert (s.physics, s.physics_weight, s.missing, s.rank, s.refined) == (physics, 1e-3, 0, 0, False)
    core = ARCHITECTURES[kind](torch.ones(82, dtype=torch.bool), 82, s)
    layers = [getattr(layer, "out_features", type(layer)) for layer in (*core.hidden, core.last)]
    assert layers == [256, torch.nn.Tanh, 256, torch.nn.Tanh, 82]


@pytest.mark.parametrize("kind", SEQUENCE_MODELS)
def test_the_digital_twin_preset_has_the_papers_sizes(kind):
    s = PAPER[kind]
    assert (s.epochs, s.learning_rate, s.schedule, s.missing) == (100, 1e-4, "constant", 0.05)
    assert (s.physics, s.rank, s.refined) == ("none", 0, False)
    is_power = torch.arange(392) < 350
    with torch.device("meta"):
        core = ARCHITECTURES[kind](is_power, 390, s)
    if kind == "dt":
        assert [layer.weight.shape for layer in core.projections] == [(1024, 350), (1024, 42)]
        assert [block.power.gate[1].out_features for block in core.blocks] == [2048] * 6
    elif kind == "lstm":
        assert (core.lstm.num_layers, core.lstm.hidden_size) == (6, 1024)
    else:
        assert [layer.linear1.weight.shape for layer in core.encoder] == [(2048, 1024)] * 6
        assert core.lstm.bidirectional
