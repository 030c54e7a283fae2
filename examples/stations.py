"""What was the temperature between the weather stations, on a given day?

The kernel is a product of one on the coordinates and one on time. A few reports are missing.
"""

import jax
import numpy as np
import pandas as pd

import ssgp_bayes as sb

# Simulate 25 stations for 60 days, and withhold the last station.
rng = np.random.default_rng(0)
stations = pd.DataFrame(rng.uniform(0, 300, (25, 2)), columns=["east (km)", "north (km)"])
dates = pd.DataFrame({"date": pd.date_range("2024-06-01", periods=60)})
rows, columns = stations.merge(dates, how="cross"), list(stations)
weather = sb.matern32_kernel(9.0, 150.0, columns=columns) * sb.matern12_kernel(1.0, "4 days")
process = sb.GaussianProcess(weather, rows["date"], noise=0.5, mean=22.0, inputs=rows)
rows["temperature (°C)"] = process.sample(jax.random.key(0))
reports, withheld = rows[:-60].sample(frac=0.995, random_state=0), rows[-60:]

kernel = sb.matern32_kernel(columns=columns, name="space") * sb.matern12_kernel(name="time")
posterior = sb.fit(kernel, reports["date"], reports["temperature (°C)"], inputs=reports)
prediction = posterior.predict(withheld["date"], inputs=withheld, include_noise=True, draws=40)
errors = prediction["mean"].values - withheld["temperature (°C)"]
print(f"At the withheld station, the RMSE is {np.sqrt(np.mean(errors**2)):.2f} °C.")
posterior.plot_map("2024-07-01").savefig("stations.png")
