"""Dense NumPy and SciPy reference implementations for non-Gaussian likelihoods."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import ssgp_bayes as sb

LIKELIHOOD_NAMES = ("poisson", "negative_binomial", "bernoulli", "binomial", "student_t")


def select_distribution(name, f, size, shape):
    """Return SciPy's distribution and its arguments, since freezing one takes a millisecond.

    ``size`` is the exposure, the trials or the scale. ``shape`` is the parameter.
    """
    if name == "poisson":
        return stats.poisson, (size * np.exp(f),)
    if name == "negative_binomial":
        return stats.nbinom, (shape, shape / (shape + size * np.exp(f)))
    if name == "student_t":
        return stats.t, (shape, f, size)
    return stats.binom, (size, special.expit(f))


class NonGaussianData(NamedTuple):
    name: str
    t: np.ndarray
    y: np.ndarray
    size: np.ndarray

    def log_density(self, f, shape):
        family, arguments = select_distribution(self.name, f, self.size, shape)
        return (family.logpdf if self.name == "student_t" else family.logpmf)(self.y, *arguments)

    def likelihood(self, shape):
        return {
            "poisson": lambda: sb.poisson_likelihood(self.size),
            "negative_binomial": lambda: sb.negative_binomial_likelihood(shape, self.size),
            "bernoulli": sb.bernoulli_likelihood,
            "binomial": lambda: sb.binomial_likelihood(self.size),
            "student_t": lambda: sb.student_t_likelihood(shape),
        }[self.name]()


def simulate_data(name, n, rng, amplitude=1.0):
    t = np.sort(rng.uniform(0, n / 4, n))
    t[2] = t[1]
    size = {
        "bernoulli": np.ones(n, int),
        "binomial": rng.integers(1, 6, n),
        "student_t": np.full(n, 0.3),
    }.get(name, rng.uniform(0.5, 2.0, n))
    f = amplitude * (np.sin(t) + 0.5 * np.cos(0.4 * t))
    family, arguments = select_distribution(name, f, size, 3.0)
    return NonGaussianData(name, t, family.rvs(*arguments, random_state=rng) * 1.0, size)


def find_mode(data, covariance, shape):
    """Return the covariance's square root, and the whitened mode, Hessian and log joint density."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    covariance_sqrt = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))

    def compute_derivatives(z, h=2e-3):
        log_densities = [data.log_density(covariance_sqrt @ z + k * h, shape) for k in range(-2, 3)]
        return np.dot([1, -8, 0, 8, -1], log_densities) / 12 / h, np.dot(
            [1, -16, 30, -16, 1], log_densities
        ) / 12 / h**2

    def compute_hessian(z):
        return np.eye(len(z)) + covariance_sqrt.T * compute_derivatives(z)[1] @ covariance_sqrt

    result = optimize.minimize(
        lambda z: z @ z / 2 - data.log_density(covariance_sqrt @ z, shape).sum(),
        np.zeros(len(covariance_sqrt)),
        jac=lambda z: z - covariance_sqrt.T @ compute_derivatives(z)[0],
        hess=compute_hessian,
        method="trust-ncg",
        options={"gtol": 1e-8},
    )
    return covariance_sqrt, result.x, compute_hessian(result.x), -result.fun


def compute_laplace_evidence(data, covariance, shape):
    _, _, hessian, log_joint = find_mode(data, covariance, shape)
    return log_joint - np.linalg.slogdet(hessian)[1] / 2


def sample_by_importance(data, covariance, shape, count=200_000):
    """Return the log evidence, draws of f and their weights, from a wide Student-t proposal."""
    covariance_sqrt, mode, hessian, _ = find_mode(data, covariance, shape)
    proposal = stats.multivariate_t(mode, 1.3 * np.linalg.inv(hessian), df=8, seed=0)
    z = proposal.rvs(count)
    log_ratios = data.log_density(z @ covariance_sqrt.T, shape).sum(1) + stats.norm.logpdf(z).sum(1)
    log_ratios -= proposal.logpdf(z)
    return (
        special.logsumexp(log_ratios) - np.log(count),
        z @ covariance_sqrt.T,
        special.softmax(log_ratios),
    )


def fit_pseudo_observations(log_density, covariance, sweeps=40):
    """Return the values and variances of EP's pseudo-observations, with positive precisions."""
    nodes = np.linspace(-8, 8, 321)[:, None]
    precision, information = np.ones(len(covariance)), np.zeros(len(covariance))
    for _ in range(sweeps):
        joint = np.linalg.solve(np.eye(len(information)) + covariance * precision, covariance)
        cavity_variance = 1 / (1 / np.diag(joint) - precision)
        cavity_mean = cavity_variance * (joint @ information / np.diag(joint) - information)
        f = cavity_mean + np.sqrt(cavity_variance) * nodes
        weights = special.softmax(log_density(f) - nodes**2 / 2, axis=0)
        tilted_mean = (weights * f).sum(axis=0)
        target_precision = np.maximum(
            1 / (weights * (f - tilted_mean) ** 2).sum(axis=0) - 1 / cavity_variance, 1e-7
        )
        updates = (
            target_precision - precision,
            tilted_mean * target_precision
            + (tilted_mean - cavity_mean) / cavity_variance
            - information,
        )
        precision, information = precision + 0.6 * updates[0], information + 0.6 * updates[1]
        if np.abs(updates * np.diag(joint)).max() < 1e-4:
            break
    return information / precision, 1 / precision


def sample_by_gibbs(log_density, covariance, start, sweep_count, chain_count=2000):
    """Return draws of f under the prior N(0, covariance), from the second half of many chains.

    It is Metropolis within Gibbs, along the principal axes of the draws so far. ``log_density``
    takes f with the shape (chains, rows), and the axes are fixed for the second half.
    """
    rng, precision = np.random.default_rng(0), np.linalg.inv(covariance)
    f = np.tile(start, (chain_count, 1)).astype(float)
    axes, draws = 0.3 * np.linalg.cholesky(np.linalg.inv(precision + np.eye(len(start)))).T, []
    current = log_density(f).sum(axis=1)
    for sweep in range(sweep_count):
        for axis in axes:
            step, gradient = 2.4 * rng.standard_normal(chain_count), precision @ axis
            proposed = log_density(candidate := f + step[:, None] * axis).sum(axis=1)
            log_ratio = proposed - current - step * (f @ gradient + step * (axis @ gradient) / 2)
            accepted = np.log(rng.random(chain_count)) < log_ratio
            f[accepted], current[accepted] = candidate[accepted], proposed[accepted]
        if sweep >= sweep_count // 2:
            draws.append(f.copy())
        else:
            variances, directions = np.linalg.eigh(np.cov(f.T))
            axes = (directions * np.sqrt(variances)).T
    return np.concatenate(draws)
