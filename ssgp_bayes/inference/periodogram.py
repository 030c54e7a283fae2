"""Candidate periods: the peaks of the data's periodogram, and their harmonics and aliases."""

from functools import reduce
from typing import Any

import numpy as np
import scipy  # Its submodules load on first use.
from jaxtyping import Float

Values = Float[np.ndarray, " n"]

# Times are rounded to a grid with this many steps in the shortest period, so that SciPy's FFT
# periodogram applies. Its Lomb-Scargle periodogram would cost rows × frequencies.
_STEPS_PER_PERIOD, _OVERSAMPLING = 4, 5
_MAX_TRANSFORM_LENGTH = 2**23
_PEAK_COUNT = 30
# Limits of the search in the prior's lower tail.
_MAX_TAIL_TRANSFORM_LENGTH, _TAIL_PEAK_COUNT = 2**20, 10
_HARMONIC_RATIOS = np.array([2, 1 / 2, 3, 1 / 3, 3 / 2, 2 / 3])


class Periodogram:
    """The peaks of a periodogram between the periods ``shortest`` and ``longest``.

    ``series`` has the sorted times and the values of each series. Their phases are independent, so
    their powers add. Periods from ``min_period`` to ``shortest`` are in the prior's lower tail:
    they supply aliases and the last few of ``peaks``. The cost is about linear in the number of
    rows plus the number of cycles.
    """

    def __init__(
        self,
        series: list[tuple[Values, Values]],
        shortest: float,
        longest: float,
        min_period: float,
    ) -> None:
        self.period_range = min_period, longest
        time_span = max(t[-1] - t[0] for t, _ in series)
        padded_span = time_span * _OVERSAMPLING
        # Half the shortest period is searched too, since a second harmonic is often the stronger.
        step = max(shortest / 2 / _STEPS_PER_PERIOD, padded_span / _MAX_TRANSFORM_LENGTH)
        tail_step = max(min_period / _STEPS_PER_PERIOD, padded_span / _MAX_TAIL_TRANSFORM_LENGTH)
        step = min(step, tail_step)
        length = 2 ** int(np.log2(_OVERSAMPLING * (round(time_span / step) + 1)) + 0.5)
        spectra = (_compute_spectra(t - t[0], y, step, length) for t, y in series)
        power, window = reduce(np.add, spectra)
        cycles_per_step = np.fft.rfftfreq(length)
        frequencies = cycles_per_step / step
        is_in_range = (cycles_per_step <= 1 / _STEPS_PER_PERIOD) & (frequencies >= 1 / longest)

        peak_indices = scipy.signal.find_peaks(power)[0]
        peak_indices = peak_indices[is_in_range[peak_indices]]
        # Red noise dominates the highest peaks, so the ranking alternates between the power and
        # its ratio to the median of the frequency band.
        edges = np.unique(np.geomspace(2 * _OVERSAMPLING, len(power), 30).astype(int))[:-1]
        medians = np.array([np.median(band) for band in np.split(power, edges[edges < len(power)])])
        peak_power = power[peak_indices]
        contrast = peak_power / (medians[np.searchsorted(edges, peak_indices, "right")] + 1e-300)
        periods = step * length / _interpolate_peaks(power, peak_indices)

        def select_peaks(mask: np.ndarray, count: int) -> Values:
            ranks = [np.argsort(-score[mask])[:count] for score in (peak_power, contrast)]
            return periods[mask][list(dict.fromkeys(np.stack(ranks, axis=1).ravel()))[:count]]

        is_short = periods < shortest
        doubled = self._filter_to_range(2 * select_peaks(is_short & (periods >= shortest / 2), 4))
        tail_peaks = select_peaks(is_short & (periods >= min_period), _TAIL_PEAK_COUNT)
        self.peaks = np.concatenate([select_peaks(~is_short, _PEAK_COUNT), doubled, tail_peaks])

        window_peaks = scipy.signal.find_peaks(window, height=0.2 * window[0])[0]
        # On a grid all multiples of the sampling frequency tie, and the sort puts the lowest first.
        order = np.argsort(-np.round(window[window_peaks] / window[0], 1), kind="stable")
        highest_peaks = _interpolate_peaks(window, window_peaks[order][:3])
        self._sampling_frequencies = highest_peaks / (step * length)

    def compute_harmonics_and_aliases(self, period: float) -> Values:
        """Return the periods that may fit as well as ``period``, its double and half first."""
        aliases = np.abs(1 / period + np.outer(self._sampling_frequencies, [-1, 1])).ravel()
        return self._filter_to_range(np.append(period * _HARMONIC_RATIOS, 1 / aliases[aliases > 0]))

    def _filter_to_range(self, periods: Values) -> Values:
        min_period, max_period = self.period_range
        return periods[(min_period <= periods) & (periods <= max_period)]


def _interpolate_peaks(power: Values, indices: np.ndarray) -> Values:
    """Return the fractional index of each peak, from the parabola through three points."""
    before, peak, after = power[indices - 1], power[indices], power[indices + 1]
    return indices + (after - before) / (2 * (2 * peak - before - after) + 1e-300)


def _compute_spectra(elapsed: Values, y: Values, step: float, length: int) -> Any:
    """Return the power spectrum of the detrended ``y``, and the spectral window of its times."""
    bins = np.round(elapsed / step).astype(int)
    y = y - np.polynomial.Polynomial.fit(elapsed, y, 1)(elapsed)
    y = np.clip(y, *np.quantile(y, [0.005, 0.995]))
    sums = [np.bincount(bins, (y - y.mean()) / (y.std() or 1.0)), np.bincount(bins)]
    return scipy.signal.periodogram(sums, nfft=length, detrend=False)[1] * (bins[-1] + 1) / len(y)
