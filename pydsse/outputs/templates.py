"""A sensors file and a readings table for a user to start from."""

import csv
from contextlib import ExitStack

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels
from pydsse.metering.measure import base_case, measure
from pydsse.metering.sensors import default_sensors
from pydsse.opendss.loading import files_of
from pydsse.outputs.files import check_outputs
from pydsse.outputs.voltage_limits import Points
from pydsse.storage import staging
from pydsse.tables.sensor_file import sigma_texts


def write_templates(
    feeder: Feeder, sensors: staging.PathLike | None, readings: staging.PathLike | None, force: bool = False
) -> None:
    """The readings have one row, the base case, which shows each channel's unit and sign."""
    channels = _usual_channels(feeder)
    sigmas = sigma_texts(default_sensors(channels))
    values = measure(channels, base_case(feeder))[0]
    listed = [(name, sigma, "", "") for name, sigma in zip(channels.names, sigmas, strict=True)]
    wanted = (
        (sensors, [("channel", "sigma", "meter", "scale"), *listed]),
        (readings, [("time", *channels.names), ("2000-01-01 00:00", *(f"{value:.6g}" for value in values))]),
    )
    tables = [(out, rows) for out, rows in wanted if out]
    check_outputs([out for out, _ in tables], files_of(feeder), force)
    with ExitStack() as publishing:
        for out, rows in tables:
            if not str(out).lower().endswith(".csv"):
                raise InputError(f"the name {out} must end in .csv")
            partial = publishing.enter_context(staging.staged_file(out, force))
            with partial.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


def _usual_channels(feeder: Feeder) -> Channels:
    """P and Q at the source and every device, the voltages there, and the controls."""
    points = Points(feeder)
    ports = set(feeder.ports.tolist())
    devices = [name for name, live in zip(feeder.devices, feeder.live_devices, strict=True) if live]
    places = [*(feeder.nodes[k] for k in feeder.source_nodes), *devices]
    names = [
        *(f"{part}:{place}" for place in places for part in "pq"),
        *(
            f"v:{name}"
            for name, node in zip(points.names, points.node.tolist(), strict=True)
            if node in ports
        ),
        *feeder.controls,
    ]
    return parse_channels(feeder, names)
