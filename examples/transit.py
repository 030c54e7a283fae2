"""What is the radius of a planet that transits a variable star?

The GP is one part of a larger NumPyro model. The transit depth determines the ratio of the radii,
the GP models the stellar variability, and a second likelihood constrains the stellar radius.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import ssgp_bayes as sb

SOLAR_RADIUS = 109.1  # In Earth radii.


def compute_transit(hour, planet_radius, star_radius):
    """Return the flux change in parts per thousand: a three-hour box with smoothed edges."""
    depth = 1000 * (planet_radius / (SOLAR_RADIUS * star_radius)) ** 2
    return -depth * jax.nn.sigmoid(15 * (1.5 - jnp.abs(hour)))


def model(hour, flux, star_estimates):
    star_radius = numpyro.sample("star_radius", dist.LogNormal(0.0, 0.5))
    numpyro.sample("star_estimates", dist.Normal(star_radius, 0.04), obs=star_estimates)
    planet_radius = numpyro.sample("planet_radius", dist.LogNormal(1.5, 1.0))
    kernel = sb.matern32_kernel(dist.LogNormal(0.0, 1.5), dist.LogNormal(0.5, 1.0), name="flicker")
    sb.gp_factor(
        "flux",
        kernel,
        hour,
        flux,
        noise=dist.LogNormal(-1.0, 1.0),
        mean=lambda t: compute_transit(t, planet_radius, star_radius),
    )


# Simulate a day of photometry, and three estimates of the star's radius.
true_planet_radius, true_star_radius = 6.0, 0.9
hour = np.linspace(-12, 12, 300)
variability = sb.GaussianProcess(sb.matern32_kernel(1.0, 2.0), hour, noise=0.3)
true_transit = compute_transit(hour, true_planet_radius, true_star_radius)
flux = variability.sample(jax.random.key(0)) + true_transit
data = hour, flux, np.random.default_rng(0).normal(true_star_radius, 0.04, 3)

mcmc = MCMC(
    NUTS(model, dense_mass=True),
    num_warmup=500,
    num_samples=1000,
    num_chains=2,
    chain_method="sequential",
)
mcmc.run(jax.random.key(1), *data)
posterior = sb.from_numpyro(mcmc, model_args=data)
print(posterior.summary(), end="\n\n")

draws = posterior.idata["posterior"]
low, radius, high = draws["planet_radius"].quantile([0.025, 0.5, 0.975]).values
print(f"The planet's radius is {radius:.2f} times Earth's (95% interval {low:.2f} to {high:.2f}).")
print(f"The simulation used {true_planet_radius}.")

figure = posterior.plot()
figure.axes[0].set(xlabel="hours from mid-transit", ylabel="flux (parts per thousand)")
figure.savefig("transit.png")
