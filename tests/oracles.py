"""Independent reference implementations in NumPy, SciPy and mpmath, and random test problems.

A kernel is described by a plain tree: ``(family, parameters)`` or ``("+" | "*", [trees])``.
"""

import math
from functools import reduce
from typing import NamedTuple

import mpmath
import numpy as np
from scipy import linalg, special, stats

import ssgp_bayes as sb


def compute_matern(x, y, variance, length_scale, nu):
    """Return the Matérn covariance from the Bessel function, which the package does not use."""
    z = np.sqrt(2 * nu) * np.abs(x - y) / length_scale
    nonzero_z = np.where(z == 0, 1.0, z)
    value = 2 ** (1 - nu) / special.gamma(nu) * nonzero_z**nu * special.kv(nu, nonzero_z)
    return variance * np.where(z == 0, 1.0, value)


def compute_sho(x, y, variance, period, quality):
    """Return the oscillator covariance as the sum of its two complex exponentials."""
    u, zeta = 2 * np.pi * np.abs(x - y) / period, 0.5 / quality
    sqrt_discriminant = np.sqrt(zeta**2 - 1 + 0j)
    terms = [
        (1 + s * zeta / sqrt_discriminant) * np.exp((s * sqrt_discriminant - zeta) * u)
        for s in (1, -1)
    ]
    return variance * sum(terms).real / 2


def compute_brownian(x, y, variance, origin):
    return variance * (np.abs(x - origin) + np.abs(y - origin) - np.abs(x - y)) / 2


def compute_integrated_brownian(x, y, variance, origin):
    s, t = x - origin, y - origin
    low, high = np.minimum(np.abs(s), np.abs(t)), np.maximum(np.abs(s), np.abs(t))
    return variance * (s * t > 0) * low**2 * (3 * high - low) / 6


FORMULAS = {
    "matern": compute_matern,
    "rbf": lambda x, y, variance, length_scale: (
        variance * np.exp(-0.5 * ((x - y) / length_scale) ** 2)
    ),
    "rational_quadratic": lambda x, y, variance, length_scale, alpha: (
        variance * (1 + ((x - y) / length_scale) ** 2 / (2 * alpha)) ** -alpha
    ),
    "periodic": lambda x, y, variance, length_scale, period: (
        variance * np.exp(-2 * np.sin(np.pi * (x - y) / period) ** 2 / length_scale**2)
    ),
    "linear": lambda x, y, variance, origin: variance * (x - origin) * (y - origin),
    "constant": lambda x, y, variance: variance + 0 * (x - y),
    "cosine": lambda x, y, variance, period: variance * np.cos(2 * np.pi * (x - y) / period),
    "sho": compute_sho,
    "brownian": compute_brownian,
    "integrated_brownian": compute_integrated_brownian,
}
TRUNCATED_FAMILIES = ("periodic", "rbf", "rational_quadratic")
EXACT_FAMILIES = tuple(family for family in FORMULAS if family not in TRUNCATED_FAMILIES)


def sample_leaf(rng, family):
    ranges = {
        "variance": (0.3, 2.0),
        "length_scale": (0.7, 4.0),
        "alpha": (1.0, 5.0),
        "period": (1.5, 7.0),
        "quality": (0.2, 4.0),
        "origin": (-2.0, 8.0),
    }
    code = FORMULAS[family].__code__
    names = code.co_varnames[2 : code.co_argcount]
    parameters = {name: rng.uniform(*ranges[name]) for name in names if name != "nu"}
    if "nu" in names:
        parameters["nu"] = float(rng.choice([0.5, 0.5, 1.5, 1.5, 2.5, 3.5]))
    if "origin" in names:
        parameters["variance"] /= {"brownian": 5, "linear": 30}.get(family, 300)
    return family, parameters


def sample_tree(rng, families, leaf_count):
    if leaf_count == 1:
        return sample_leaf(rng, str(rng.choice(families)))
    left_count = int(rng.integers(1, leaf_count))
    terms = [sample_tree(rng, families, count) for count in (left_count, leaf_count - left_count)]
    return str(rng.choice(["+", "*"])), terms


def to_kernel(tree):
    kind, content = tree
    if kind in "+*":
        combine = sb.sum_kernel if kind == "+" else sb.product_kernel
        return combine(*map(to_kernel, content))
    return getattr(sb, f"{kind}_kernel")(**content)


def compute_covariance(tree, x, y=None):
    kind, content = tree
    if kind in "+*":
        terms = [compute_covariance(term, x, y) for term in content]
        return reduce(np.add if kind == "+" else np.multiply, terms)
    content = {name: value for name, value in content.items() if name != "order"}
    return FORMULAS[kind](x[:, None], (x if y is None else y)[None, :], **content)


def perturb_parameter(tree, path, step):
    """Return ``tree`` with ``step`` added to the parameter at the positional ``path``."""
    kind, content = tree
    head, _, rest = path.partition(".")
    if not rest:
        return kind, content | {head: content[head] + step}
    index = int(head.removeprefix("kernel")) - 1
    return kind, [
        perturb_parameter(x, rest, step) if i == index else x for i, x in enumerate(content)
    ]


def estimate_derivative(function, step=1e-3):
    """Return the derivative of ``function`` at 0, by sixth-order central differences."""
    weights = {1: 45, 2: -9, 3: 1}
    return sum(w * (function(k * step) - function(-k * step)) for k, w in weights.items()) / (
        60 * step
    )


class GaussianData(NamedTuple):
    t: np.ndarray
    y: np.ndarray
    noise: float
    y_error: np.ndarray
    mean: np.ndarray

    @property
    def options(self):
        return {"noise": self.noise, "y_error": self.y_error, "mean": self.mean}

    def sorted(self):
        order = np.argsort(self.t)
        return GaussianData(*(x[order] if np.ndim(x) else x for x in self))


def sample_irregular_data(rng, n=48):
    """Return unsorted data with repeated times, a long gap, missing values and error bars.

    The earliest row is one of the missing rows.
    """
    t = rng.uniform(0, 12, n)
    t[: n // 8] = t[-(n // 8) :]
    t[t > 9] += 15
    y = np.sin(t) + 0.4 * rng.standard_normal(n)
    y_error = rng.uniform(0.0, 0.3, n)
    missing = np.append(rng.choice(n, n // 6), np.argmin(t))
    y[missing] = y_error[missing] = np.nan
    return GaussianData(t, y, rng.uniform(0.15, 0.4), y_error, 0.3 + 0.01 * t)


def compute_data_covariance(signal, data):
    is_observed = ~np.isnan(data.y)
    errors = np.broadcast_to(data.y_error, is_observed.shape)[is_observed]
    return is_observed, signal[np.ix_(is_observed, is_observed)] + np.diag(
        data.noise**2 + errors**2
    )


def compute_log_density(signal, data):
    is_observed, total_covariance = compute_data_covariance(signal, data)
    factor = stats.Covariance.from_cholesky(np.linalg.cholesky(total_covariance))
    return stats.multivariate_normal(cov=factor).logpdf((data.y - data.mean)[is_observed])


def compute_log_likelihood(tree, data):
    return compute_log_density(compute_covariance(tree, data.t), data)


def compute_gradient(tree, data):
    """Return the gradient for each path, ``noise``, ``y`` and ``y_error``.

    It follows from the derivative with respect to the covariance, ``(α αᵀ − C⁻¹) / 2``.
    """
    is_observed, total_covariance = compute_data_covariance(compute_covariance(tree, data.t), data)
    # The sums below cancel, so one Newton step in extended precision refines the inverse.
    inverse = np.linalg.inv(total_covariance).astype(np.longdouble)
    inverse = 2 * inverse - inverse @ total_covariance @ inverse
    alpha = inverse @ (data.y - data.mean)[is_observed]
    score = (np.outer(alpha, alpha) - inverse) / 2
    gradients = {}
    for path, value in sb.kernel_parameters(to_kernel(tree), flatten=True).items():
        # The covariance is linear in a variance, so a large step only reduces rounding error.
        step = value * (0.1 if path.endswith("variance") else 1e-4)
        covariance_derivative = estimate_derivative(
            lambda h, p=path: compute_covariance(
                perturb_parameter(tree, p, h), data.t[is_observed]
            ),
            step,
        )
        gradients[path] = np.sum(score * covariance_derivative)
    y_gradient, y_error_gradient = np.zeros((2, len(is_observed)))
    y_gradient[is_observed], y_error_gradient[is_observed] = (
        -alpha,
        2 * np.diag(score) * data.y_error[is_observed],
    )
    return gradients | {
        "noise": 2 * data.noise * np.trace(score),
        "y": y_gradient,
        "y_error": y_error_gradient,
    }


def compute_smoothed_moments(tree, data):
    """Return the posterior mean and variance of ``f`` at every row."""
    signal = compute_covariance(tree, data.t)
    is_observed, total_covariance = compute_data_covariance(signal, data)
    weights = np.linalg.solve(total_covariance, signal[is_observed])
    return weights.T @ (data.y - data.mean)[is_observed], np.diag(
        signal - signal[:, is_observed] @ weights
    )


def compute_conditional(tree, data, t_new, derivative=False):
    """Return the posterior mean and covariance of ``f``, or of its derivative, at ``t_new``."""
    is_observed, total_covariance = compute_data_covariance(compute_covariance(tree, data.t), data)
    prior, cross = (
        compute_covariance(tree, t_new),
        compute_covariance(tree, t_new, data.t[is_observed]),
    )
    if derivative:
        prior, cross = (
            compute_precise_derivatives(tree, t_new, t_new, 1),
            compute_precise_derivatives(tree, t_new, data.t[is_observed], 0),
        )
    weights = np.linalg.solve(total_covariance, cross.T)
    return weights.T @ (data.y - data.mean)[is_observed], prior - cross @ weights


def compute_precise_derivatives(tree, rows, columns, differentiate_columns):
    """Return covariance derivatives by differences with a step of 1e-18, in 60-digit arithmetic.

    At that step, a discontinuity in a higher derivative has no visible effect.
    """
    with mpmath.workdps(60):
        step = mpmath.mpf(10) ** -18

        def differentiate(x, y):
            if differentiate_columns:
                return (differentiate_in_x(x, y + step) - differentiate_in_x(x, y - step)) / (
                    2 * step
                )
            return differentiate_in_x(x, y)

        def differentiate_in_x(x, y):
            return (
                compute_precise_covariance(tree, x + step, y)
                - compute_precise_covariance(tree, x - step, y)
            ) / (2 * step)

        return np.array(
            [[float(differentiate(mpmath.mpf(x), mpmath.mpf(y))) for y in columns] for x in rows]
        )


def compute_precise_covariance(tree, x, y):
    kind, content = tree
    if kind in "+*":
        return (mpmath.fsum if kind == "+" else mpmath.fprod)(
            compute_precise_covariance(z, x, y) for z in content
        )
    variance, *rest = content.values()
    if kind in ("matern", "sho"):
        return {"matern": make_precise_matern, "sho": make_precise_sho}[kind](variance, *rest)(x, y)
    if kind == "cosine":
        return variance * mpmath.cospi(2 * (x - y) / rest[0])
    if kind == "periodic":
        return variance * mpmath.exp(-2 * (mpmath.sinpi((x - y) / rest[1]) / rest[0]) ** 2)
    if kind == "rbf":
        return variance * mpmath.exp(-(((x - y) / rest[0]) ** 2) / 2)
    return FORMULAS[kind](x, y, **content)


def compute_components(terms, data, t_new, center):
    """Return the terms' means and variances. Centering adds their averages to the last term."""
    is_observed = ~np.isnan(data.y)
    x, term_count, m = np.append(t_new, data.t[is_observed]), len(terms), len(t_new)
    _, total_covariance = compute_data_covariance(compute_covariance(("+", terms), data.t), data)
    priors = [compute_covariance(term, x) for term in terms]
    cross = np.vstack([each[:, m:] for each in priors])
    mean = cross @ np.linalg.solve(total_covariance, (data.y - data.mean)[is_observed])
    joint = linalg.block_diag(*priors) - cross @ np.linalg.solve(total_covariance, cross.T)
    projection = np.kron(np.eye(term_count), np.eye(m, len(x)))
    if center:
        transfer = np.diag([-1.0] * (term_count - 1) + [0.0])
        transfer[-1, :-1] = 1
        projection += np.kron(transfer, np.tile(np.arange(len(x)) >= m, (m, 1)) / is_observed.sum())
    moments = projection @ mean, np.einsum("ij,ij->i", projection @ joint, projection)
    return [each.reshape(term_count, m).T for each in moments]


def compute_leave_one_out(signal, data):
    """Return the leave-one-out log densities, by recomputing the density without each row."""
    full_log_density, result = compute_log_density(signal, data), np.full(len(data.y), np.nan)
    for row in np.flatnonzero(~np.isnan(data.y)):
        y = np.where(np.arange(len(data.y)) == row, np.nan, data.y)
        result[row] = full_log_density - compute_log_density(signal, data._replace(y=y))
    return result


def make_precise_sho(variance, period, quality):
    def function(x, y):
        u, zeta = 2 * mpmath.pi * abs(x - y) / period, 1 / (2 * mpmath.mpf(quality))
        nu = mpmath.sqrt(mpmath.mpc(1 - zeta**2))
        oscillation = mpmath.cos(nu * u) + zeta * u * mpmath.sinc(nu * u)
        return variance * mpmath.exp(-zeta * u) * mpmath.re(oscillation)

    return function


def make_precise_matern(variance, length_scale, nu):
    def function(x, y):
        z = mpmath.sqrt(2 * mpmath.mpf(nu)) * abs(x - y) / length_scale
        polynomials = [1, 1 + z, 1 + z + z**2 / 3, 1 + z + 2 * z**2 / 5 + z**3 / 15]
        return variance * polynomials[int(nu)] * mpmath.exp(-z)

    return function


def sample_precise_data(function, t, noise, rng):
    """Return data drawn from the model, and their log-likelihood, in 80-digit arithmetic."""
    with mpmath.workdps(80):
        times = [mpmath.mpf(float(each)) for each in t]
        matrix = mpmath.matrix([[function(x, y) for y in times] for x in times])
        factor = mpmath.cholesky(matrix + mpmath.mpf(noise) ** 2 * mpmath.eye(len(t)))
        y = np.array([float(x) for x in factor * mpmath.matrix(rng.standard_normal(len(t)))])
        whitened = []
        for i, value in enumerate(y):
            conditional_mean = mpmath.fsum(factor[i, j] * whitened[j] for j in range(i))
            whitened.append((mpmath.mpf(float(value)) - conditional_mean) / factor[i, i])
        total = mpmath.fsum(x**2 / 2 + mpmath.log(factor[i, i]) for i, x in enumerate(whitened))
        return y, float(-total) - len(t) * math.log(2 * math.pi) / 2
