"""What a regulator's relay sees, and the band that it keeps that in."""

from dataclasses import dataclass

import numpy as np

from pydsse.grid.controls import Regulator


@dataclass(frozen=True)
class Relay:
    """A regulator, and where its voltages and currents are among the solver's probes. Each slice has one for each phase."""

    regulator: Regulator
    voltages: slice
    currents: slice
    remote_voltages: slice

    def offset(self, probes: np.ndarray, tap: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
        """How far the tap is above the middle of the band, and half the band's width, both in about tap steps.

        `probes` is (..., probes) phasors.
        """
        setting = self.regulator
        volts, amps = probes[..., self.voltages], probes[..., self.currents]
        exported_kw = -(volts * amps.conj()).real.sum(axis=-1) / 1000
        backwards = (exported_kw < -setting.revthreshold) & (setting.reversible or setting.cogen)

        sensed = (
            probes[..., self.remote_voltages] / setting.remoteptratio
            if setting.bus
            else volts / setting.ptratio
        )
        phase = self._phase(sensed)
        voltage = np.take_along_axis(sensed, phase, axis=-1)[..., 0]
        local = np.abs(volts[..., 0] / setting.ptratio if setting.bus else voltage)
        if setting.bus:
            relay = np.abs(voltage)
        else:
            current = np.take_along_axis(amps, phase, axis=-1)[..., 0] / setting.ctprim
            if setting.ldc_z:
                relay = local - np.where(backwards, setting.rev_z, setting.ldc_z) * np.abs(current)
            else:
                compensator = np.where(
                    backwards, complex(setting.revr, setting.revx), complex(setting.r, setting.x)
                )
                relay = np.abs(voltage + compensator * current)

        turned_round = backwards & (not setting.cogen)
        relay = np.where(turned_round, relay / tap, relay)
        vreg = np.where(backwards, setting.revvreg, setting.vreg)
        half_band = np.where(backwards, setting.revband, setting.band) / 2
        volts_a_step = vreg * step
        above_top, above_bottom = relay - vreg - half_band, relay - vreg + half_band
        if setting.vlimit:
            above_top = np.maximum(above_top, local - setting.vlimit)
            above_bottom = np.maximum(above_bottom, above_top + volts_a_step)
        raises = np.where((setting.winding == setting.tapwinding) ^ turned_round, 1, -1)
        offset = raises * (above_top + above_bottom) / 2 / volts_a_step
        half_width = (above_bottom - above_top) / 2 / volts_a_step
        parked = turned_round & setting.revneutral
        return np.where(parked, (tap - 1) / step, offset), np.where(parked, 0.5, half_width)

    def _phase(self, sensed: np.ndarray) -> np.ndarray:
        chosen = self.regulator.ptphase
        if chosen == "min":
            return np.abs(sensed).argmin(axis=-1, keepdims=True)
        if chosen == "max":
            return np.abs(sensed).argmax(axis=-1, keepdims=True)
        return np.full((*sensed.shape[:-1], 1), min(chosen, sensed.shape[-1]) - 1)
