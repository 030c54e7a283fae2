"""What will the CO2 concentration at Mauna Loa be ten years after the record ends?

The model is the sum of a smooth trend, annual seasonality and short-term variation.
"""

import ssgp_bayes as sb

co2 = sb.datasets.co2()
kernel = (
    sb.matern52_kernel(name="trend")
    + sb.periodic_kernel(period="365.25 days", name="season")
    + sb.matern12_kernel(name="weather")
)
posterior = sb.fit(kernel, co2.index, co2)
print(posterior.plan, end="\n\n")
print(posterior.summary(), end="\n\n")

forecast = posterior.predict(["2011-12-27"]).squeeze()
print(
    f"At the end of 2011: {forecast['mean']:.0f} ppm "
    f"(95% interval {forecast['lower']:.0f} to {forecast['upper']:.0f})."
)
posterior.plot(horizon="3650 days").savefig("co2.png")
