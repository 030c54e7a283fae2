"""How much did a four-week campaign raise a store's daily sales?

The model is fitted to the days before the campaign. A second store, which had no campaign, is a
covariate. The effect is the observed sales minus the forecast.
"""

import numpy as np
import pandas as pd

import ssgp_bayes as sb

# Both stores follow one demand, and the campaign adds 12 sales a day.
rng, true_effect = np.random.default_rng(0), 12.0
days = pd.date_range("2024-01-01", periods=168, name="day")
control = pd.Series(200 + rng.normal(0, 4, 168).cumsum(), days, name="control")
is_after = days >= "2024-05-20"
noise = rng.normal(0, 5, 168)
sales = (0.8 * control + 20 * (days.day_of_week > 4) + true_effect * is_after + noise).rename(
    "sales"
)

before, after = days[~is_after], days[is_after]
posterior = sb.fit(sb.structural_kernel(), before, sales[before], covariates=control[before])
effect = posterior.estimate_effect(after, sales[after], covariates=control[after])
print(effect, f"\nThe true average effect is {true_effect}.")
effect.plot().savefig("intervention.png")
