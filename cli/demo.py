import itertools
from pathlib import Path

from .estimate import show_summary
from .evaluate import show_scores
from .output import progress_bar, say, show


def demo() -> None:
    """Generate, train, evaluate and estimate on IEEE 37, in about a minute."""
    import pydsse
    from pydsse.outputs.reports.scores import evaluate_with_report

    with progress_bar() as progress:
        say("Simulating five weeks of IEEE 37.")
        dataset = pydsse.generate("ieee37", progress=progress)
        say("Training a digital twin, with up to 40% of the readings hidden.")
        model = pydsse.train(dataset, "dt", missing=0.4, epochs=30, progress=progress)
        scores, voltages = _free_names(dataset.path.name)
        rows = evaluate_with_report([model], dataset, scores, progress=progress)
        say("Estimating from the feeder and the readings alone.")
        readings = dataset.path / "readings.parquet"
        sensors = dataset.path / "sensors.csv"
        summary = pydsse.estimate_to_files("ieee37", readings, sensors, report=voltages, progress=progress)
    show_scores(rows)
    show()
    show_summary(summary)
    show(f"\nThe dataset is {dataset.path}, and the model is {model.path}.")
    show(f"Open the reports in a browser: {scores} and {voltages}")


def _free_names(stem: str) -> list[Path]:
    stems = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    pairs = ([Path("reports", f"{each}-{page}.html") for page in ("scores", "voltages")] for each in stems)
    return next(pair for pair in pairs if not any(path.exists() for path in pair))
