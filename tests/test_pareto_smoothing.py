"""The vectorized Pareto smoothing matches ArviZ's, which smooths one observation at a time."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose
from scipy import special

from ssgp_bayes.posterior.pareto_smoothing import smooth_log_weights


@pytest.mark.parametrize(("draw_count", "relative_ess"), [(100, 1.0), (400, 0.3), (1500, 0.8)])
def test_weights_and_pareto_k_match_arviz(draw_count, relative_ess):
    rng = np.random.default_rng(0)
    scales = np.array([[1e-6], [0.05], [1.0], [3.0], [30.0]])
    normals = rng.normal(size=(5, draw_count))
    tied = np.arange(draw_count) < 2  # No Pareto distribution fits this tail.
    log_ratios = np.vstack([scales * normals, -scales * normals**2, tied]) - 100
    expected, expected_k = array_stats.psislw(-log_ratios, r_eff=relative_ess, axis=-1)
    log_weights, pareto_k = smooth_log_weights(log_ratios, relative_ess)
    assert_allclose(special.log_softmax(log_weights, axis=1), expected, rtol=1e-10)
    assert_allclose(pareto_k, expected_k, rtol=1e-8)
    assert np.isnan(pareto_k[-1])
    assert (pareto_k > 0.7).any()
