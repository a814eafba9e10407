"""The kinds of reading: the one table of what each means, where it is taken and how noisy it is by default."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Part = Literal["modulus", "angle", "real", "imaginary"]


@dataclass(frozen=True)
class Quantity:
    """A reading is one part of a complex voltage, current or power, or else a control's state.

    Its default standard deviation is  sigma + sigma_share · |reading|, except that the real and
    imaginary parts of a voltage take their share of its nominal modulus.
    """

    of: Literal["voltage", "current", "power", "state"]
    part: Part
    unit: str
    places: tuple[str, ...]
    sigma: float = 0.0
    sigma_share: float = 0.0
    smaller_unit: str = ""  # a thousandth of `unit`
    larger_unit: str = ""  # a thousand of it

    def read(self, phasor: np.ndarray) -> np.ndarray:
        """This quantity's part of complex values, with angles in degrees."""
        if self.part == "angle":
            return np.angle(phasor, deg=True)
        if self.part == "modulus":
            return np.abs(phasor)
        return phasor.real if self.part == "real" else phasor.imag


_ACROSS = ("node", "pair")
_THROUGH = ("device", "terminal", "node", "element")

QUANTITY = {
    "v": Quantity("voltage", "modulus", "V", (*_ACROSS, "device"), 0, 0.002, "mV", "kV"),
    "vang": Quantity("voltage", "angle", "deg", _ACROSS, sigma=0.01),
    "vre": Quantity("voltage", "real", "V", _ACROSS, 0, 0.002, "mV", "kV"),
    "vim": Quantity("voltage", "imaginary", "V", _ACROSS, 0, 0.002, "mV", "kV"),
    "p": Quantity("power", "real", "kW", _THROUGH, 0, 0.01, "W", "MW"),
    "q": Quantity("power", "imaginary", "kvar", _THROUGH, 0, 0.01, "var", "Mvar"),
    "i": Quantity("current", "modulus", "A", ("terminal",), 0, 0.01, "mA", "kA"),
    "iang": Quantity("current", "angle", "deg", ("terminal",), sigma=0.5),
    "tap": Quantity("state", "real", "", ("control",)),
    "status": Quantity("state", "real", "", ("control",)),
}
ENERGY = {"kwh": "p", "kvarh": "q"}  # in memory these hold the interval's mean power
QUANTITIES = (*QUANTITY, *ENERGY)  # all that a channel's name can start with
ANGLES = tuple(name for name, quantity in QUANTITY.items() if quantity.part == "angle")
