"""What the two papers' studies share: a folder of datasets and models that a rerun picks up."""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pydsse
from pydsse.estimator.interface import Estimate, Estimator
from pydsse.metering.measure import Snapshots
from pydsse.models.evaluate import Row
from pydsse.neural.checkpoints import checkpoint_path
from pydsse.neural.settings import choose_settings
from pydsse.simulation.dataset import Dataset

Scores = dict[str, Row]  # by a model's label
NO_READINGS = "no-readings"


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--out", type=Path, default=Path("results") / name, help="the study's folder")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--device", help="cpu or cuda; by default cuda where it works")
    return arguments


class Study:
    """Whatever is in the folder is kept, and an interrupted network continues from its checkpoint."""

    def __init__(self, out: Path, seed: int, device: str | None) -> None:
        self.folder, self.seed, self._device = out / f"seed-{seed}", seed, device
        self._tables: list[str] = []

    def dataset(self, name: str, feeder: str | Path, **options: Any) -> Dataset:
        path = self.folder / name / "dataset"
        if path.exists():
            return pydsse.load_dataset(path)
        return pydsse.generate(feeder, seed=self.seed, out=path, **options)

    def model(self, dataset: Dataset, kind: str, preset: str | None = None, **settings: Any) -> Estimator:
        """Its folder is named after its settings, so a run at another size never takes it for its own."""
        name = "-".join([kind, preset or "default", *(f"{key}{value}" for key, value in settings.items())])
        path, chosen = dataset.path.parent / name, choose_settings(kind, preset, dataset.is_series, settings)
        resume = checkpoint_path(dataset, kind, chosen, self.seed, path.parent).exists()
        options = {"preset": preset, "seed": self.seed, "device": self._device, "resume": resume}
        return self._trained(path, dataset=dataset, model=kind, **options, **settings)

    def fitted(self, dataset: Dataset, kind: str, case: str = "", /, **history: Any) -> Estimator:
        """A classical estimator, from whatever history `pydsse.train` takes."""
        return self._trained(dataset.path.parent / f"{kind}{case}", model=kind, **history)

    def _trained(self, path: Path, **options: Any) -> Estimator:
        if not path.exists():
            print(f"Training {path}", file=sys.stderr, flush=True)
            start = time.process_time()
            pydsse.train(out=path, **options)
            if not options.get("resume"):
                Path(f"{path}.seconds").write_text(f"{time.process_time() - start:.0f}")
        return pydsse.load_model(path, self._device)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Prints it as Markdown, and adds it to tables.md."""
        lines = [header, ["---"] * len(header), *rows]
        text = f"### {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        print(text)
        self._tables.append(text)
        (self.folder / "tables.md").write_text("\n".join(self._tables), encoding="utf-8")

    def figure(self, figure: Figure, name: str) -> None:
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if labels:
            figure.legend(
                handles, labels, loc="outside upper center", ncols=len(labels), frameon=False, fontsize=8
            )
        figure.savefig(self.folder / f"{name}.png", dpi=90)


def scores(models: dict[str, Estimator], dataset: Dataset, seed: int, **case: Any) -> Scores:
    """One case of `pydsse.evaluate`."""
    rows = pydsse.evaluate(list(models.values()), dataset, seed=seed, **case)
    return dict(zip([*models, NO_READINGS], rows, strict=True))


def estimates(
    models: dict[str, Estimator], dataset: Dataset, seed: int, missing: float
) -> dict[str, np.ndarray]:
    """Each model's voltages (test steps, nodes)."""
    parts: dict[str | None, list[np.ndarray]] = {}

    def keep(row: Row, estimate: Estimate, _: Snapshots) -> None:
        parts.setdefault(row["path"], []).append(estimate.voltages)

    labels = scores(models, dataset, seed, missing=[missing], observer=keep)
    return dict(zip(labels, map(np.concatenate, parts.values()), strict=True))


def cpu_seconds(model: Estimator) -> str:
    """What training took. It is not known for a run that was interrupted."""
    path = Path(f"{model.path}.seconds")
    return path.read_text() if path.exists() else "-"
