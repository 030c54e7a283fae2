"""How many cases should a clinic expect in the next 13 weeks?

The weekly counts are Poisson. Their log rate is a slowly varying level plus an annual sinusoid. The
weeks are correlated, so the prediction interval of their total requires joint draws.
"""

import numpy as np
import pandas as pd

import ssgp_bayes as sb

# Simulate four years, and hold out the last 13 weeks.
weeks = pd.date_range("2021-01-04", periods=208, freq="7D", name="week")
years = np.arange(208) * 7 / 365.25
rate = 8 * np.exp(0.8 * np.cos(2 * np.pi * years) + 0.4 * np.sin(1.5 * years))
cases = pd.Series(np.random.default_rng(0).poisson(rate), weeks, name="cases")
past, future = cases[:-13], cases[-13:]

kernel = sb.matern32_kernel(name="level") + sb.cosine_kernel(period="365.25 days", name="season")
posterior = sb.fit(kernel, past.index, past, likelihood=sb.poisson_likelihood(), draws=500)
print(posterior.summary(), end="\n\n")

totals = posterior.sample(future.index, draws=1000, include_noise=True).sum("time")
low, total, high = totals.quantile([0.025, 0.5, 0.975]).values
print(f"Expect {total:.0f} cases (95% prediction interval {low:.0f} to {high:.0f}).")
print(f"The held-out weeks have {future.sum()} cases.")

figure = posterior.plot(weeks, include_noise=True)
figure.axes[0].plot(future, "x", color="C3", markersize=4)
figure.savefig("counts.png")
