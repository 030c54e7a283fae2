"""How many airline passengers will there be in each of the next 24 months?

The default model chooses the seasons from the dates, and the log scale from the evidence.
"""

import ssgp_bayes as sb

passengers = sb.datasets.airline()
posterior = sb.fit(sb.structural_kernel(), passengers.index, passengers, transform="auto")
print(posterior.plan, end="\n\n")

forecast = posterior.predict(horizon="24 months", include_noise=True)
print(forecast[["median", "lower", "upper"]].to_pandas().round())
posterior.plot(horizon="24 months", include_noise=True).savefig("forecast.png")
