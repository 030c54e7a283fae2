"""Dense NumPy covariances of rows with inputs, outputs, lags and integration times."""

from typing import NamedTuple

import numpy as np
import oracles
import pandas as pd
from scipy import stats

import ssgp_bayes as sb

OUTPUTS = ["a", "b", "c"]
PARAMETER_COUNT = 8


class Term(NamedTuple):
    """A kernel, and its covariance ``compute(s, t, left, right)`` at instants ``s`` and ``t``."""

    kernel: object
    compute: object


def sample_rows(rng, row_count, site_count=4):
    sites = rng.uniform(0, 3, (site_count, 2))[rng.integers(site_count, size=row_count)]
    columns = {
        "t": rng.uniform(0, 10, row_count).round(1),
        "east": sites[:, 0],
        "north": sites[:, 1],
        "price": rng.normal(size=row_count),
        "region": rng.choice(["north", "south", f"new {site_count}"], row_count),
        "output": np.resize(OUTPUTS, row_count),
        "width": rng.uniform(0.05, 1.5, row_count) * (rng.random(row_count) < 0.7),
    }
    return pd.DataFrame(columns)


def build_separable(p):
    def compute(s, t, left, right):
        distance = np.hypot(
            (left["east"] - right["east"]) / p[1], (left["north"] - right["north"]) / p[2]
        )
        spatial = oracles.compute_matern(distance, 0, p[0], 1.0, 2.5)
        return spatial * np.exp(-np.abs(s - t) / p[3])

    spatial = sb.matern52_kernel(p[0], p[1:3], columns=["east", "north"])
    return Term(spatial * sb.matern12_kernel(1.0, p[3]), compute)


def build_coefficient(p):
    def compute(s, t, left, right):
        return p[0] * left["price"] * right["price"] * oracles.compute_brownian(s, t, p[1], 4.03)

    walk = sb.brownian_kernel(p[1], origin=4.03)
    return Term(sb.linear_kernel(p[0], columns="price") * walk, compute)


def build_regional(p):
    def compute(s, t, left, right):
        regional = p[0] * oracles.compute_sho(s, t, 1.0, 3 * p[1], p[2]) + p[3]
        return (left["region"] == right["region"]) * regional

    regional = sb.categorical_kernel(p[0], columns="region") * sb.sho_kernel(1.0, 3 * p[1], p[2])
    return Term(regional + sb.categorical_kernel(p[3], columns="region"), compute)


def build_temporal(p):
    def compute(s, t, left, right):
        cosine = np.cos(2 * np.pi * (s - t) / (3 * p[2]))
        damping = np.exp(-np.abs(s - t) / p[1])
        return p[0] * damping * cosine + p[3] * cosine + p[4] * s * t / 50

    cosine = sb.cosine_kernel(p[3], 3 * p[2])
    damped = sb.matern12_kernel(p[0], p[1]) * sb.cosine_kernel(1.0, 3 * p[2])
    return Term(damped + cosine + sb.linear_kernel(p[4] / 50, origin=0.0), compute)


def build_loadings(p):
    loading = {"a": p[0], "b": -p[1], "c": p[2]}

    def compute(s, t, left, right):
        first, second = (_look_up(loading, rows) for rows in (left, right))
        return first * second * oracles.compute_sho(s, t, 1.0, 4 * p[3], p[4])

    return Term(sb.multi_output_kernel(sb.sho_kernel(1.0, 4 * p[3], p[4]), loading), compute)


def build_derivatives(p):
    loading, slope = {"a": p[0], "b": -p[1], "c": 0.0}, {"a": -p[2], "b": 0.0, "c": p[5]}

    def compute(s, t, left, right):
        zeta, frequency = 0.5 / p[4], 2 * np.pi / (4 * p[3])
        root, total = np.sqrt(zeta**2 - 1 + 0j), 0.0
        for sign in (1, -1):
            rate = frequency * (sign * root - zeta) * np.where(s >= t, 1, -1)
            first = _look_up(loading, left) + rate * _look_up(slope, left)
            second = _look_up(loading, right) - rate * _look_up(slope, right)
            total += (1 + sign * zeta / root) * np.exp(rate * (s - t)) * first * second
        return total.real / 2

    return Term(sb.multi_output_kernel(sb.sho_kernel(1.0, 4 * p[3], p[4]), loading, slope), compute)


BUILDERS = {
    "separable": build_separable,
    "coefficient": build_coefficient,
    "regional": build_regional,
    "temporal": build_temporal,
    "loadings": build_loadings,
    "derivatives": build_derivatives,
}


def _look_up(values, rows):
    return sum(value * (rows["output"] == label) for label, value in values.items())


class Model(NamedTuple):
    """A sum of ``BUILDERS``. The last two parameters are the lag of output b and the noise."""

    kinds: tuple[str, ...]
    has_lag: bool = False
    has_averages: bool = False

    def build_kernel(self, p):
        kernels = [BUILDERS[kind](p).kernel for kind in self.kinds]
        return sum(kernels[1:], kernels[0])

    def get_coordinates(self, rows):
        """Return the per-row keyword arguments that this model reads."""
        has_inputs = {"separable", "coefficient", "regional"} & set(self.kinds)
        has_outputs = self.has_lag or {"loadings", "derivatives"} & set(self.kinds)
        return {
            "inputs": rows if has_inputs else None,
            "output": rows["output"] if has_outputs else None,
            "integration_time": rows["width"] if self.has_averages else None,
        }

    def get_lag(self, p):
        return {"b": p[-2]} if self.has_lag else None

    def build_process(self, p, rows, solver):
        arguments = self.get_coordinates(rows) | {"lag": self.get_lag(p), "solver": solver}
        return sb.GaussianProcess(self.build_kernel(p), rows["t"], p[-1] / 3, **arguments)

    def compute_covariance(self, p, left, right):
        """Average each pair by Gauss–Legendre quadrature, split wherever there is a kink."""
        left = {name: x.to_numpy()[:, None, None, None] for name, x in left.items()}
        right = {name: x.to_numpy()[:, None, None] for name, x in right.items()}
        s, t = (x["t"] - self.has_lag * p[-2] * (x["output"] == "b") for x in (left, right))
        weights = 1.0
        if self.has_averages:
            ends = [t - right["width"] / 2, t + right["width"] / 2]
            s, outer = _place_nodes(s, left["width"], [*ends, 4.03], axis=2)
            t, inner = _place_nodes(t, right["width"], [s, 4.03], axis=3)
            weights = outer * inner
        values = sum(BUILDERS[kind](p).compute(s, t, left, right) for kind in self.kinds)
        return (values * weights).sum(axis=(2, 3))

    def compute_data_covariance(self, p, rows):
        return self.compute_covariance(p, rows, rows) + (p[-1] / 3) ** 2 * np.eye(len(rows))

    def compute_log_likelihood(self, p, rows, y):
        return stats.multivariate_normal.logpdf(y, cov=self.compute_data_covariance(p, rows))

    def compute_conditional(self, p, rows, y, new_rows):
        """Return the mean and the covariance at ``new_rows``."""
        cross = self.compute_covariance(p, new_rows, rows)
        weights = np.linalg.solve(self.compute_data_covariance(p, rows), cross.T).T
        return weights @ y, self.compute_covariance(p, new_rows, new_rows) - weights @ cross.T


def _place_nodes(center, width, kinks, axis):
    fractions = [(kink - center) / np.where(width > 0, width, 1.0) for kink in kinks]
    edges = np.sort(np.clip(np.broadcast_arrays(-0.5, *fractions, 0.5), -0.5, 0.5), axis=0)
    nodes, weights = np.polynomial.legendre.leggauss(9)
    lengths = np.diff(edges, axis=0)
    fractions = [a + h * (x + 1) / 2 for a, h in zip(edges, lengths, strict=False) for x in nodes]
    weights = [h * w / 2 for h in lengths for w in weights]
    return center + width * np.concatenate(fractions, axis), np.concatenate(weights, axis)
