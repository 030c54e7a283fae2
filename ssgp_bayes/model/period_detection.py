"""Detect seasonal periods as the significant peaks of a periodogram."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # Its submodules load on first use, which keeps this package quick to import.
from jaxtyping import Float

type Values = Float[np.ndarray, " n"]

SIGNIFICANCE_LEVEL = 0.01
"""The probability of any false detection in one series."""
_MAX_PERIOD_COUNT, _MIN_CYCLE_COUNT = 3, 3
_MIN_GRID_LENGTH, _MAX_GRID_LENGTH = 16, 2**20
_OVERSAMPLING, _MAX_PEAK_COUNT = 8, 1000
# The continuum is the median power of this many neighboring Fourier frequencies.
_CONTINUUM_WINDOW = 41
# A peak at up to this multiple of a detected frequency is its harmonic. The strongest peak is a
# season of its own beyond the second multiple, as a day is in a week.
_MAX_HARMONIC, _MAX_STRONGEST_HARMONIC = 30, 6


class DetectedPeriod(NamedTuple):
    period: float
    contrast: float
    """The ratio of the peak's power to the continuum's."""


def detect_periods(t: Values, y: Values, spacing: float) -> list[DetectedPeriod]:
    """Return the periods in ascending order, for sorted times ``t`` about ``spacing`` apart."""
    step = max(spacing, (t[-1] - t[0]) / _MAX_GRID_LENGTH)
    bins = np.round((t - t[0]) / step).astype(int)
    if (length := int(bins[-1])) < _MIN_GRID_LENGTH:
        return []
    counts = np.bincount(bins)
    grid_t, grid_y = (np.bincount(bins, x)[counts > 0] / counts[counts > 0] for x in (t - t[0], y))
    # Differencing keeps the power of a trend from leaking to other frequencies.
    differences = np.diff(np.interp(step * np.arange(length + 1), grid_t, grid_y))
    cycles, contrasts, power = _find_significant_peaks(differences - differences.mean(), np.ptp(y))
    if not len(cycles):
        return []
    amplitudes = np.sqrt(power) / np.sin(np.pi * cycles / length)
    errors = np.clip(1.2 / np.sqrt(contrasts), 0.1, 0.5)
    # A period is rounded to whole time steps if that is within the error of its frequency.
    rounded = length / np.round(length / cycles)
    cycles = np.where(np.abs(rounded - cycles) <= errors, rounded, cycles)
    fundamentals: list[int] = []
    for index in range(len(cycles)):
        multiples = np.round(cycles[index] / cycles[fundamentals])
        tolerances = 0.5 + multiples * errors[fundamentals]
        is_multiple = np.abs(cycles[index] - multiples * cycles[fundamentals]) <= tolerances
        limit = _MAX_STRONGEST_HARMONIC if index == amplitudes.argmax() else _MAX_HARMONIC
        if not (is_multiple & (multiples <= limit)).any():
            fundamentals.append(index)
    strongest = sorted(fundamentals, key=lambda index: -amplitudes[index])[:_MAX_PERIOD_COUNT]
    return sorted(DetectedPeriod(float(step * length / cycles[i]), contrasts[i]) for i in strongest)


def _find_significant_peaks(values: Values, scale: float) -> tuple[Values, Values, Values]:
    """Return each peak's cycle count over ``values``, ascending, with its contrast and power."""
    power = np.abs(np.fft.rfft(values, _OVERSAMPLING * len(values))) ** 2
    fourier_power = power[_OVERSAMPLING::_OVERSAMPLING]
    window = min(_CONTINUUM_WINDOW, len(fourier_power) - 1) | 1
    continuum = scipy.ndimage.median_filter(fourier_power, window, mode="mirror")
    continuum = np.maximum(continuum, len(values) * (1e-9 * scale) ** 2 + np.finfo(float).tiny)
    indices = scipy.signal.find_peaks(np.append(power, power[-2]), distance=3 * _OVERSAMPLING)[0]
    indices = indices[indices >= _MIN_CYCLE_COUNT * _OVERSAMPLING]
    contrasts = power[indices] / continuum[indices // _OVERSAMPLING - 1]
    # Under noise the powers are exponential, which gives this probability that one exceeds such a
    # multiple of the median. The number of trials allows for the oversampling, and for the slope of
    # the continuum.
    ranks = window - np.arange(window // 2 + 1)
    log_probabilities = -np.log1p(contrasts[:, None] / ranks).sum(axis=1)
    is_significant = log_probabilities < math.log(SIGNIFICANCE_LEVEL / (5 * len(values)))
    selected = np.flatnonzero(is_significant)
    selected = np.sort(selected[np.argsort(-power[indices[selected]])[:_MAX_PEAK_COUNT]])
    cycles, contrasts, power = (
        x[selected] for x in (indices / _OVERSAMPLING, contrasts, power[indices])
    )
    # The side lobes of a peak fall as the inverse square of the distance from it.
    distances = np.abs(cycles[:, None] - cycles) + np.diag(np.full(len(cycles), np.inf))
    is_peak = (power[:, None] > 4 * power / (np.pi * distances) ** 2).all(axis=1)
    return cycles[is_peak], contrasts[is_peak], power[is_peak]
