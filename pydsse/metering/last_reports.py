"""Carries a control's last report forward to the steps that have none."""

import numpy as np

from pydsse.metering.readings import Readings


def latest_report(reported: np.ndarray, axis: int = 0) -> np.ndarray:
    """For each entry of a mask whose `axis` is time, the latest step up to it with a report, or −1."""
    reported = np.moveaxis(reported, axis, -1)
    steps = np.where(reported, np.arange(reported.shape[-1]), -1)
    return np.moveaxis(np.maximum.accumulate(steps, axis=-1), -1, axis)


def last_known_state(readings: Readings, fallback: np.ndarray) -> np.ndarray:
    """(steps, controls): each control's latest reading, or `fallback` before its first."""
    channels = readings.sensors.channels
    columns = np.flatnonzero(channels.place == "control")
    controls = channels.index[columns]
    values = readings.values[:, columns]
    latest = latest_report(~np.isnan(values))
    state = np.full((len(readings), len(fallback)), fallback)
    state[:, controls] = np.where(latest < 0, fallback[controls], np.take_along_axis(values, latest, axis=0))
    return state
