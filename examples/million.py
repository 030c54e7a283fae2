"""What are the length scale and noise level of a signal with a million irregular observations?

With this many points the posterior is nearly Gaussian, so the Laplace approximation is accurate.
Omit ``method=`` to sample by SMC, which needs more passes over the data.
"""

import jax
import numpy as np

import ssgp_bayes as sb

truth = {"variance": 1.0, "length_scale": 20.0, "noise": 0.5}
t = np.sort(np.random.default_rng(0).uniform(0, 1e6, 1_000_000))
kernel = sb.matern32_kernel(truth["variance"], truth["length_scale"])
y = sb.GaussianProcess(kernel, t, noise=truth["noise"]).sample(jax.random.key(0))

posterior = sb.fit(sb.matern32_kernel(), t, y, method="laplace")
print(posterior.summary(), end="\n\n")
print(f"The simulation used {truth}.")

figure = posterior.plot(np.linspace(500_000, 500_500, 500))
figure.axes[0].set(xlabel="time: 500 of the 1,000,000 units")
figure.savefig("million.png")
