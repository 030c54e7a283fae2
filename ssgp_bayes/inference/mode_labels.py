"""Assign draws to modes, by the height of the barriers between a mixture's components."""

import numpy as np
from jaxtyping import Int

from ssgp_bayes.inference.smc import BatchedLogDensity
from ssgp_bayes.inference.student_mixture import Points, StudentMixture

_POINTS_PER_SEGMENT = 7
# Two peaks are separate modes if the log density between them falls this far below the lower one.
_MIN_BARRIER_NATS = 2.0


def label_modes(
    z: Points, log_posterior: np.ndarray, mixture: StudentMixture, log_density: BatchedLogDensity
) -> Int[np.ndarray, " points"] | None:
    """Return the mode of each draw, in order of decreasing weight, or ``None`` if there is one.

    Each component is represented by its draw of highest density. Components are merged in order of
    decreasing saddle height, so a broad and low component joins only one of two peaks.
    """
    _, components = np.unique(mixture.assign_components(z), return_inverse=True)
    count = components.max() + 1
    peaks = np.array(
        [np.argmax(np.where(components == i, log_posterior, -np.inf)) for i in range(count)]
    )
    first, second = np.triu_indices(count, 1)
    if not first.size:
        return None
    fractions = np.linspace(0, 1, _POINTS_PER_SEGMENT + 2)[1:-1, None, None]
    segments = (1 - fractions) * z[peaks[first]] + fractions * z[peaks[second]]
    peak_values = log_posterior[peaks]
    saddles = log_density(segments.reshape(-1, z.shape[1])).reshape(segments.shape[:2]).min(axis=0)
    saddles = np.minimum(saddles, np.minimum(peak_values[first], peak_values[second]))
    roots = np.arange(count)
    for edge in np.argsort(-saddles):
        lower, higher = sorted(
            (roots[first[edge]], roots[second[edge]]), key=peak_values.__getitem__
        )
        if peak_values[lower] - saddles[edge] < _MIN_BARRIER_NATS:
            roots[roots == lower] = higher
    _, labels, sizes = np.unique(roots[components], return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[labels] if len(sizes) > 1 else None
