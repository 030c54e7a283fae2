"""How large is a planet's radial-velocity signal, when its star is active?

Starspots move the velocities several times as much as the planet does. An activity index follows
the same process, and the velocities follow it and its derivative (Rajpaul et al. 2015).
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ssgp_bayes as sb


def compute_orbit(day, semi_amplitude):
    """Return the velocity of a circular orbit, whose period and phase are known from transits."""
    return -semi_amplitude * jnp.sin(2 * np.pi * day / 5.3)


# Simulate both quantities on 70 nights.
true_amplitude = 3.0
day = np.repeat(np.sort(np.random.default_rng(0).uniform(0, 90, 70)), 2)
output = np.resize(["velocity (m/s)", "activity"], len(day))
velocity, is_velocity = output[0], output == output[0]
spots = sb.matern52_kernel(1.0, 25.0) * sb.cosine_kernel(1.0, 12.0)
star = sb.multi_output_kernel(spots, {velocity: 4.0, "activity": 0.1}, {velocity: -20.0})
errors = np.where(is_velocity, 1.5, 0.01)
y = sb.GaussianProcess(star, day, y_error=errors, output=output).sample(jax.random.key(1))
y += is_velocity * compute_orbit(day, true_amplitude)

rotation = sb.matern52_kernel() * sb.cosine_kernel(period=dist.Uniform(8, 20))
posterior = sb.fit(
    sb.multi_output_kernel(rotation, derivative_loading={velocity: None}),
    day,
    y,
    y_error=errors,
    output=output,
    mean={velocity: lambda t: compute_orbit(t, numpyro.sample("K", dist.Uniform(0, 20)))},
)
low, amplitude, high = np.quantile(posterior.idata["posterior"]["K"], [0.025, 0.5, 0.975])
print(f"K is {amplitude:.1f} m/s, with a 95% interval of {low:.1f} to {high:.1f}.")
print(f"The true value is {true_amplitude}.")
posterior.plot().savefig("velocities.png")
