"""Believable load and sun for a feeder that has no shapes of its own."""

import numpy as np

from pydsse.grid.feeder import Feeder

START = np.datetime64("2025-01-01T00:00", "us")
HOUR = np.timedelta64(3600_000_000, "us")

# By customer class: the night level; (hour, width, height) of each daily peak; the weekend's delay in hours
# and share of the peaks; the gain for 10 °C of heating and of cooling; the spread of a 10 kW customer.
_CLASSES = {
    "home": (0.30, ((7.5, 1.3, 0.22), (13.0, 3.5, 0.12), (19.0, 2.2, 0.48)), 1.2, 1.05, 0.10, 0.28, 0.28),
    "shop": (0.32, ((10.0, 2.2, 0.40), (15.0, 2.8, 0.45)), 0.8, 0.45, 0.05, 0.22, 0.18),
    "works": (0.55, ((9.0, 2.5, 0.28), (15.0, 3.0, 0.28)), 0.0, 0.25, 0.01, 0.04, 0.16),
}


class Autoregression:
    """Unit-variance AR(1) series that carry on from one call to the next."""

    def __init__(self, count: int, memory_steps: float, random: np.random.Generator) -> None:
        self._correlation = np.exp(-1 / memory_steps) if memory_steps else 0.0
        self._random = random
        self._last = random.standard_normal(count)

    def __call__(self, steps: int) -> np.ndarray:
        series = self._random.standard_normal((steps, len(self._last)))
        series *= np.sqrt(1 - self._correlation**2)
        for row in series:
            row += self._correlation * self._last
            self._last = row
        self._last = self._last.copy()
        return series


def _clock(times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The hour of the day, whether it is a weekend, and the season: −1 at midwinter and 1 at midsummer."""
    days = times.astype("datetime64[D]")
    day_of_year = (times - times.astype("datetime64[Y]")) / (24 * HOUR)
    return (times - days) / HOUR, ~np.is_busday(days), -np.cos(2 * np.pi * (day_of_year + 5) / 365.25)


class Customers:
    """Each load's P and Q as a share of its nominal power. Who the customers are does not depend on the seed."""

    def __init__(self, feeder: Feeder, hours: float, random: np.random.Generator) -> None:
        count = len(feeder.devices)
        kilowatts = np.abs(feeder.nominal_power)
        who = np.random.default_rng(0)
        business = who.random(count) < np.where(
            np.bincount(feeder.branches.device, minlength=count) > 1, 0.8, 0.2
        )
        self._class = business * who.choice([1, 2], count, p=[0.7, 0.3])
        self._delay = who.integers(0, 9, count)  # habits differ by up to an hour either way
        self._weather_gain = who.uniform(0.4, 1.6, count)
        spread = np.array([figures[-1] for figures in _CLASSES.values()])[self._class]
        self._spread = spread * np.clip(kilowatts / 10, 0.5, 50) ** -0.3  # large loads pool many customers
        self._weather = Autoregression(1, 60 / hours, random)
        self._habit = Autoregression(count, 30 / hours, random)
        self._activity = Autoregression(count, 0.8 / hours, random)
        self._power_factor = Autoregression(count, 3 / hours, random)

    def __call__(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hour, weekend, season = (each[:, None] for each in _clock(times))
        celsius = 12 + 11 * season + 4 * np.cos(2 * np.pi * (hour - 15) / 24) + 4 * self._weather(len(times))
        daily = []
        weather = []
        for night, peaks, delay, share, heating, cooling, _ in _CLASSES.values():
            own_hour = hour - delay * weekend - np.linspace(-1, 1, 9)
            bumps = sum(
                height * np.exp(-0.5 * (((own_hour - at + 12) % 24 - 12) / width) ** 2)
                for at, width, height in peaks
            )
            daily.append(night + np.where(weekend, share, 1) * bumps)
            weather.append(
                (heating * np.maximum(15 - celsius, 0) + cooling * np.maximum(celsius - 20, 0)) / 10
            )
        p = np.hstack(daily).take(9 * self._class + self._delay, axis=1)
        p *= 1 + np.hstack(weather).take(self._class, axis=1) * self._weather_gain
        p *= np.exp(self._spread * (0.85 * self._activity(len(times)) + 0.5 * self._habit(len(times))))
        return p, p * (1 + 0.06 * self._power_factor(len(times)))


class Sun:
    """Each device's irradiance, 1 at a clear midsummer noon, under clouds that cross the feeder."""

    _STRIPS = 6

    def __init__(self, feeder: Feeder, hours: float, random: np.random.Generator) -> None:
        first_branch = np.searchsorted(feeder.branches.device, np.arange(len(feeder.devices)))
        bus = feeder.buses.of_node[feeder.branches.ends[first_branch].min(axis=1) % len(feeder.nodes)]
        east = np.lexsort((bus, feeder.buses.coordinates[bus, 0])).argsort()
        self._strip = east * self._STRIPS // max(len(east), 1)
        self._overcast = Autoregression(1, 20 / hours, random)
        self._clouds = Autoregression(self._STRIPS, 0.4 / hours, random)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        hour, _, season = _clock(times)
        latitude = np.radians(38)
        declination = np.radians(23.4) * season
        height = np.sin(latitude) * np.sin(declination) - np.cos(latitude) * np.cos(declination) * np.cos(
            hour * np.pi / 12
        )
        clouds = np.cumsum(self._clouds(len(times)), axis=1) / np.sqrt(np.arange(1, self._STRIPS + 1))
        cover = 1 / (1 + np.exp(1.5 - 1.5 * self._overcast(len(times)) - 2 * clouds))
        return (np.maximum(height, 0)[:, None] ** 0.7 * (1 - 0.8 * cover)).take(self._strip, axis=1)
