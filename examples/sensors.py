"""What is the noise level of each of two sensors, when the position of their target is unknown?

The model is a dynamax state-space model of a position and a velocity, driven by random
acceleration. The smoothed trajectory is averaged over the posterior of its parameters.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

import ssgp_bayes as sb


def make_tracking_params(process_noise_sd, noise):
    return make_lgssm_params(
        initial_mean=jnp.zeros(2),
        initial_cov=jnp.diag(jnp.array([1.0, 0.01])),
        dynamics_weights=jnp.array([[1.0, 1.0], [0.0, 0.8]]),
        dynamics_cov=process_noise_sd**2 * jnp.array([[1 / 3, 1 / 2], [1 / 2, 1.0]]),
        emissions_weights=jnp.array([[1.0, 0.0], [1.0, 0.0]]),
        emissions_cov=jnp.diag(noise**2),
    )


def model(readings):
    process_noise_sd = numpyro.sample("process_noise_sd", dist.LogNormal(-2.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0).expand([2]))
    sb.lgssm_factor("readings", make_tracking_params(process_noise_sd, noise), readings)


true_noise = jnp.array([0.5, 1.5])
ssm = LinearGaussianSSM(state_dim=2, emission_dim=2)
states, readings = ssm.sample(make_tracking_params(0.15, true_noise), jax.random.key(0), 200)

posterior = sb.fit_numpyro(model, (readings,))
print(posterior.summary(), end="\n\n")

draws = posterior.idata["posterior"]
low, noise, high = draws["noise"].quantile([0.025, 0.5, 0.975], ["chain", "draw"]).values
for row in zip("AB", noise, low, high, true_noise, strict=True):
    print("Sensor {}: {:.2f} m (95% interval {:.2f} to {:.2f}), simulated with {}.".format(*row))

position = posterior.predict_states().sel(state=0)
figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
ax.plot(readings[:, 0], ".", color="0.15", markersize=3, label="sensor A")
ax.plot(readings[:, 1], "+", color="0.6", markersize=4, label="sensor B")
ax.fill_between(range(200), position["lower"], position["upper"], alpha=0.4, label="95% band")
ax.plot(states[:, 0], color="C3", linewidth=1, label="truth")
ax.set(xlabel="step", ylabel="position (m)")
figure.legend(frameon=False, ncols=4, loc="outside upper left")
figure.savefig("sensors.png")
