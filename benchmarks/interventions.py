"""The coverage of ``estimate_effect`` on simulated series that have no intervention.

Run ``python -m benchmarks.interventions``. Each series has six years of months before and one
after: a random walk, a season and an AR(1) process, with random scales. Every fifth is a Poisson
count.
"""

import numpy as np
import pandas as pd
from scipy import signal

import ssgp_bayes as sb

CASE_COUNT, MONTH_COUNT, BEFORE_COUNT = 200, 84, 72


def is_zero_covered(seed: int, is_count: bool) -> bool:
    rng = np.random.default_rng(seed)
    months = pd.date_range("2015-01-01", periods=MONTH_COUNT, freq="MS")
    walk, short_term, noise = rng.uniform(0, [[0.3], [1], [1]]) * rng.normal(size=(3, MONTH_COUNT))
    season = rng.uniform(0, 2) * np.sin(2 * np.pi * (np.arange(MONTH_COUNT) / 12 + rng.random()))
    f = walk.cumsum() + season + signal.lfilter([1], [1, -rng.uniform(0, 0.8)], short_term)
    y = rng.poisson(40 * np.exp(0.1 * f)) if is_count else 50 + f + noise
    posterior = sb.fit(
        sb.structural_kernel(),
        months[:BEFORE_COUNT],
        y[:BEFORE_COUNT],
        likelihood=sb.poisson_likelihood() if is_count else None,
        seed=seed,
        progress=False,
    )
    effect = posterior.estimate_effect(months[BEFORE_COUNT:], y[BEFORE_COUNT:], seed=seed)
    cumulative = effect.summary().loc["cumulative"]
    return bool(cumulative["lower"] <= 0 <= cumulative["upper"])


if __name__ == "__main__":
    for is_count in (False, True):
        seeds = [seed for seed in range(CASE_COUNT) if (seed % 5 == 0) == is_count]
        covered_count = sum(is_zero_covered(seed, is_count) for seed in seeds)
        print(
            f"{'Counts' if is_count else 'Gaussian'}: {covered_count} of {len(seeds)}", flush=True
        )
