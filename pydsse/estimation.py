"""From a feeder or a model, and readings, to estimates."""

from collections.abc import Sequence
from pathlib import Path

from pydsse import storage
from pydsse.estimators.base import Estimate, Estimator, chunk_steps
from pydsse.estimators.store import load_model
from pydsse.grid.feeder import Feeder
from pydsse.loading import as_feeder
from pydsse.metering.cells import Source
from pydsse.metering.readings import Layout, Readings, read_readings
from pydsse.metering.sensors import SensorFile
from pydsse.progress import Progress, silent

Subject = Estimator | Feeder | storage.PathLike


def prepare(
    subject: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    layout: Layout | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> tuple[Estimator, Readings]:
    """Reads the readings, and loads the model or, for a feeder, fits one to them."""
    if not isinstance(subject, Estimator | Feeder) and (Path(subject) / "model.json").exists():
        subject = load_model(subject, device)
    if isinstance(subject, Estimator):
        return subject, read_readings(
            readings, subject.feeder, sensors, layout, SensorFile.of(subject.sensors)
        )
    table = read_readings(readings, as_feeder(subject), sensors, layout)

    from pydsse.training.priors import fit_prior

    return fit_prior("nominal", table, progress), table


def estimate(
    feeder_or_model: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    uncertainty: bool = True,
    *,
    layout: Layout | None = None,
    progress: Progress = silent,
) -> Estimate:
    """`readings` and `sensors` are paths or DataFrames. `uncertainty=False` skips the sigmas and changes no voltage."""
    model, table = prepare(feeder_or_model, readings, sensors, layout, progress=progress)
    return Estimate.joined(list(model.chunks(table, chunk_steps(model.feeder), uncertainty)))
