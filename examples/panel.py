"""What is the correlation time of the water level in each well, including sparsely observed ones?

Each well has an independent latent function and a separate length scale. In this hierarchical model
the length scales share a population distribution, so short records borrow strength from long ones.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import ssgp_bayes as sb

# Simulate six wells, in long format.
rng = np.random.default_rng(0)
reading_counts = {"A": 120, "B": 120, "C": 100, "D": 100, "E": 10, "F": 6}
well = np.repeat(list(reading_counts), list(reading_counts.values()))
day = rng.uniform(0, 365, len(well))
true_scales = rng.lognormal(np.log(15), 0.5, len(reading_counts))
process = sb.GaussianProcess(sb.matern32_kernel(1.0, true_scales), day, noise=0.2, series=well)
level = process.sample(jax.random.key(0))

kernel = sb.matern32_kernel(variance=1.0)
posterior = sb.fit(kernel, day, level, noise=0.2, series=well, pooling="partial", draws=500)

draws, probabilities = posterior.idata["posterior"], [0.025, 0.5, 0.975]
low, scale, high = draws["length_scale"].quantile(probabilities, ["chain", "draw"]).values
population = draws["length_scale.population"].quantile(probabilities).values
print("Population median: {1:.1f} days (95% interval {0:.1f} to {2:.1f}).".format(*population))
labels = [f"{name}, {count} readings" for name, count in reading_counts.items()]
for row in zip(labels, scale, low, high, true_scales, strict=True):
    print("Well {}: {:.1f} days ({:.1f} to {:.1f}). The simulation used {:.1f}.".format(*row))

figure, ax = plt.subplots(figsize=(8, 3.5), layout="constrained")
ax.axvspan(population[0], population[2], color="0.9", label="typical well, 95% interval")
ax.errorbar(scale, labels, xerr=[scale - low, high - scale], fmt="o", label="median, 95% interval")
ax.plot(true_scales, labels, "x", color="C3", zorder=3, label="truth")
ax.set(xlabel="length scale (days)", xlim=0)
ax.invert_yaxis()
figure.legend(frameon=False, ncols=3, loc="outside upper left")
figure.savefig("panel.png")
