"""What meters would read if an estimate were the truth."""

from dataclasses import replace

import numpy as np

from pydsse.estimator.interface import Estimate
from pydsse.metering.channels import Channels
from pydsse.metering.measure import Snapshots, measure
from pydsse.physics.native import Product


def expected_readings(channels: Channels, estimate: Estimate) -> np.ndarray:
    """(steps, channels), each step in the network that was then in force. A neural network gives no device's power."""
    steps = len(estimate.time)
    power = estimate.power
    if power is None:
        power = np.broadcast_to(complex(np.nan, np.nan), (steps, len(estimate.devices)))
    expected = np.empty((len(channels), steps)).T
    for rows, network in estimate.networks():
        own = slice(None) if len(rows) == steps else rows
        voltages, state = estimate.voltages[own], estimate.state[own]
        injected = voltages[:, :0]
        if (channels.of("p", "q") & (channels.place == "node")).any():
            injected = Product(network.network, network.state)(voltages, state).take(network.ports, axis=1)
        snapshots = Snapshots(voltages, injected, power[own], power[own], state, np.ones(len(rows)))
        expected[own] = measure(replace(channels, feeder=network), snapshots)
    return expected
