"""Training a network: what it reads, what it keeps, how it resumes, and how good the defaults are."""

from pathlib import Path

import numpy as np
import pytest
import torch

import pydsse
from pydsse.errors import InputError, TrainingError
from pydsse.metering.measure import Snapshots
from pydsse.metering.readings import Readings
from pydsse.models.evaluate import degraded
from pydsse.neural.settings import DEFAULTS, PAPER, choose_settings
from pydsse.neural.training import PATIENCE, Record, Run, learning_rate

TINY = {"width": 16, "feedforward": 16, "blocks": 1, "epochs": 2}


def start(dataset, kind="dt", preset=None, device="cpu", **given):
    settings = choose_settings(kind, preset, dataset.is_series, TINY | given)
    return Run(dataset, kind, settings, torch.device(device), seed=0)


def same_weights(one, other):
    ours, theirs = one.network.state_dict(), other.network.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def stop_after(epoch):
    def progress(task, done, total):
        if done == epoch:
            raise KeyboardInterrupt

    return progress


@pytest.fixture(scope="module")
def uniform13(tmp_path_factory):
    out = tmp_path_factory.mktemp("data")
    return pydsse.generate("ieee13", scenario="uniform", sensors="injections", steps=2000, out=out)


@pytest.mark.parametrize("settings", [{}, {"physics": "layer", "horizon": 1}, {"preset": "paper"}])
def test_the_test_split_chooses_nothing(series13, settings):
    def spoiled(array):
        array = np.array(array)
        array[series13.test] = np.nan
        return array

    other = pydsse.load_dataset(series13.path)
    given = other.readings
    other.readings = Readings.of_snapshots(given.time, spoiled(given.values), given.sensors)
    other.truth = Snapshots(*map(spoiled, vars(other.truth).values()))
    one, two = (pydsse.train(data, device="cpu", **TINY, **settings) for data in (series13, other))
    assert same_weights(one, two)
    assert one.manifest["history"] == two.manifest["history"]


def test_the_seed_decides_a_run_and_torchs_own_generator_is_left_alone(series13):
    before = torch.get_rng_state()
    one, again, other = (pydsse.train(series13, device="cpu", seed=seed, **TINY) for seed in (1, 1, 2))
    assert same_weights(one, again) and not same_weights(one, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_stored_model_estimates_as_it_did_in_memory(series13, kind, device):
    run = start(series13, kind, device=device)
    run.train(lambda *_: None)
    path = pydsse.train(series13, kind, device=str(device), **TINY).path
    readings = degraded(series13, 0.2, "meter", None, 0)
    here, stored = (
        next(model.chunks(readings, 200)) for model in (run.model, pydsse.load_model(path, "cpu"))
    )
    np.testing.assert_allclose(stored.voltages, here.voltages, rtol=0 if device.type == "cpu" else 1e-4)


@pytest.mark.parametrize(
    "settings", [{"model": "dt"}, {"model": "pinn", "preset": "paper"}, {"model": "lstm", "physics": "layer"}]
)
def test_a_resumed_run_equals_an_unbroken_one(series13, settings, device):
    options = {"dataset": series13, "device": str(device), **TINY, "epochs": 4, **settings}
    unbroken = pydsse.train(**options)
    with pytest.raises(KeyboardInterrupt):
        pydsse.train(**options, progress=stop_after(2))
    with pytest.raises(InputError, match="no checkpoint"):
        pydsse.train(**options, seed=1, resume=True)
    epochs = []
    resumed = pydsse.train(**options, resume=True, progress=lambda task, done, total: epochs.append(done))
    assert epochs[0] > 0
    assert sorted(Path("models").iterdir()) == [unbroken.path, resumed.path]
    tolerance = {"rtol": 0, "atol": 0} if device.type == "cpu" else {"rtol": 1e-2, "atol": 1e-2}
    torch.testing.assert_close(resumed.manifest["history"], unbroken.manifest["history"], **tolerance)
    torch.testing.assert_close(resumed.network.state_dict(), unbroken.network.state_dict(), **tolerance)


def test_a_damaged_checkpoint_is_refused(series13):
    with pytest.raises(KeyboardInterrupt):
        pydsse.train(series13, "mlp", **TINY, progress=stop_after(1))
    (checkpoint,) = Path("models").iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:200])
    with pytest.raises(InputError, match="damaged"):
        pydsse.train(series13, "mlp", **TINY, resume=True)


@pytest.mark.parametrize("physics", ["loss", "layer"])
def test_a_run_that_diverges_keeps_its_best_checkpoint(series13, physics):
    with pytest.raises(TrainingError, match=r"diverged.*best checkpoint"):
        pydsse.train(series13, out="kept", learning_rate=1e6, physics=physics, **TINY)
    ours, blind = pydsse.evaluate("kept", series13, missing=[0])
    assert ours["v_mae"] < blind["v_mae"] / 3


def test_the_best_epoch_is_kept_and_not_the_last(series13):
    run, biases = start(series13, "mlp", "paper", epochs=4), []
    bias = run.model.network.core.last.bias.detach()

    def spoil_after_two_epochs():
        biases.append(bias.clone())
        if len(biases) == 2:
            bias.add_(10)

    run.train(lambda *_: None, spoil_after_two_epochs)
    assert (run.record.best_epoch, len(biases)) == (2, 4)
    assert torch.equal(bias, biases[1])


@pytest.mark.parametrize(
    ("losses", "rate"),
    [([1] + [2] * 49, 0.01), ([1] + [2] * 50, 0.005), ([1] + [2] * 60 + [0.5] + [2] * 100, 0.00125)],
)
def test_a_plateau_of_fifty_epochs_halves_the_rate(losses, rate):
    assert PATIENCE == 50
    assert learning_rate(PAPER["pinn"], 0.5, Record(validation_loss=losses).halvings) == rate


def test_the_papers_loss_is_equations_3_to_7(uniform13):
    run, steps, feeder = start(uniform13, "pinn", "paper"), np.arange(20), uniform13.feeder
    batch, network = run.batches(steps, np.random.default_rng(0)), run.model.network
    voltages = network.voltages(network(batch.readings, batch.sigma)[0][:, 0], None).detach().numpy()
    truth, fitted = uniform13.truth[steps], uniform13.truth.voltages[uniform13.fit].view(float)
    spread = np.maximum(fitted.std(axis=0), 1e-4 * np.abs(fitted).mean(axis=0))
    expected = (
        np.square((voltages - truth.voltages).view(float) / spread).mean(),
        1e-3 * np.abs(voltages @ feeder.admittance.T - truth.injections(feeder)).mean(),
    )
    terms = [term.item() for term in run.objective(batch, run.objective.weight)]
    np.testing.assert_allclose(terms, expected, rtol=1e-5)


def test_batches_have_fresh_noise_and_every_missing_ratio_up_to_the_most(series13):
    batches, random, ends = start(series13).batches, np.random.default_rng(0), np.full(2000, 100)
    batch = batches(ends, random)
    readings, clean, sigma = batch.readings[:, -1], batches.readings[100], batches.sigma[100]
    assert ((readings - clean) / sigma).square().nanmean() == pytest.approx(1, abs=0.05)
    shares = readings.isnan().float().mean(dim=1)
    assert (shares == 0).float().mean() > 0.05 and 0.4 < shares.quantile(0.9) < 0.55


def test_the_papers_batches_hide_five_percent_of_the_stored_readings(series13):
    batches = start(series13, preset="paper").batches
    readings = batches(np.full(500, 100), np.random.default_rng(0)).readings[:, -1]
    assert readings.isnan().float().mean() == pytest.approx(0.05, abs=0.01)
    assert ((readings == batches.readings[100]) | readings.isnan()).all()


def test_a_dataset_with_gaps_of_its_own_trains():
    dataset = pydsse.generate("ieee13", steps=400, controls="frozen", missing=0.3, gaps="outage")
    ours, blind = pydsse.evaluate(pydsse.train(dataset, **TINY), dataset, missing=[0])
    assert ours["v_mae"] < blind["v_mae"] / 2


def test_the_shortest_dataset_trains():
    dataset = pydsse.generate("ieee13", steps=10, controls="frozen")
    ours, _ = pydsse.evaluate(pydsse.train(dataset, **TINY), dataset, missing=[0.4])
    assert np.isfinite(ours["v_mae"]) and not ours["failed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epochs 0", "at least 1"),
        ("--missing 40", "missing ratio"),
        ("--physics hard", "none, loss or layer"),
        ("--preset best", "default or paper"),
        ("--width 30", "multiple of the 4 heads"),
        ("--groups 3", "multiple of the 3 groups"),
        ("--learning-rate nan", "must be positive"),
        ("--horizon -1", "must not be negative"),
        ("--horizon 5000", "do not fit"),
        ("--model pinn --window 4", "takes no window"),
        ("--width 40000000", "GB"),
    ],
)
def test_a_bad_setting_gets_one_line(cli, series13, arguments, message):
    status, _, error = cli("train", series13.path, *arguments.split())
    assert status == 2 and message in error and len(error.splitlines()) == 1
    assert not list(Path("models").glob("*"))


def test_pinn_halves_the_papers_errors_and_serves_noise_and_gaps(uniform13, device):
    model = pydsse.train(uniform13, "pinn", epochs=40, device=str(device))
    clean, _ = pydsse.evaluate(model, uniform13, missing=[0])
    assert clean["v_mae"] < 0.18 / 2 and clean["i_mae"] < 0.62 / 2
    dropped, _ = pydsse.evaluate(model, uniform13, missing=[0.2], gaps="meter")
    noisy, _ = pydsse.evaluate(model, uniform13, missing=[0], noise=[0.05])
    assert dropped["v_mae"] < 1 and noisy["v_mae"] < 5.88


def test_dt_has_a_third_of_the_no_readings_error_under_every_kind_of_gap(opendss, device):
    dataset = pydsse.generate("ieee37")
    model = pydsse.train(dataset, "dt", missing=0.4, epochs=4, device=str(device))
    assert model.manifest["best_epoch"] > 0
    for gaps in ("reading", "meter", "outage"):
        ours, blind = pydsse.evaluate(model, dataset, missing=[0.4], gaps=gaps)
        assert ours["v_mae"] < blind["v_mae"] / 3 and ours["vmag_mae_pu"] < blind["vmag_mae_pu"] / 3
