"""How many excess deaths were there in a 12-week epidemic?

The weekly counts are Poisson, with a seasonal baseline that is fitted to the earlier weeks. One
week's report is missing, so the total is over the other eleven.
"""

import numpy as np
import pandas as pd

import ssgp_bayes as sb

rng = np.random.default_rng(1)
weeks = pd.date_range("2020-01-05", periods=168, freq="W", name="week")
baseline = rng.poisson(60 * np.exp(0.2 * np.cos(2 * np.pi * np.arange(168) * 7 / 365.25)))
excess = np.pad(rng.poisson(30 * np.hanning(12)), (156, 0))
deaths = pd.Series(baseline + excess, weeks, dtype=float, name="deaths")
deaths.iloc[158], true_excess = np.nan, np.delete(excess, 158).sum()
before, after = deaths[:156], deaths[156:]

kernel = sb.matern12_kernel(length_scale="2 years") + sb.cosine_kernel(period="1 year")
posterior = sb.fit(kernel, before.index, before, likelihood=sb.poisson_likelihood())
effect = posterior.estimate_effect(after.index, after)
print(effect, f"\nThe true cumulative excess is {true_excess}.")
effect.plot().savefig("excess.png")
