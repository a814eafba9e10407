from .evaluate import show_scores
from .output import progress_bar, say, show


def demo() -> None:
    """Generate, train and evaluate on IEEE 37, in about a minute."""
    import pydsse

    with progress_bar() as progress:
        say("Simulating five weeks of IEEE 37.")
        dataset = pydsse.generate("ieee37", progress=progress)
        say("Training a digital twin, with up to 40% of the readings hidden.")
        model = pydsse.train(dataset, "dt", missing=0.4, epochs=30, progress=progress)
        rows = pydsse.evaluate([model], dataset, progress=progress)
    show_scores(rows)
    show(f"\nThe dataset is {dataset.path}, and the model is {model.path}.")
