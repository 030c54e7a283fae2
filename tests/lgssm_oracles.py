"""Random linear Gaussian models, and reference results from the emissions' dense covariance."""

from typing import NamedTuple

import numpy as np
from dynamax.linear_gaussian_ssm import (
    ParamsLGSSM,
    ParamsLGSSMDynamics,
    ParamsLGSSMEmissions,
    ParamsLGSSMInitial,
)
from scipy import linalg, stats

FIELDS = tuple("AbBQHcDR")


def sample_model(seed, states, entries, steps=23, *, diagonal=False, varying=(), missing=0.0):
    """Return params, emissions and inputs. ``varying`` lists the time-varying ``FIELDS``."""
    rng = np.random.default_rng(seed)

    def sample_normal(name, *shape):
        return rng.normal(size=(steps, *shape) if name in varying else shape)

    def covariance(name, size):
        factor = sample_normal(name, size, size)
        return factor @ factor.mT / size + np.eye(size) / 4

    R = covariance("R", entries)
    params = ParamsLGSSM(
        ParamsLGSSMInitial(sample_normal("mean", states), covariance("initial", states)),
        ParamsLGSSMDynamics(
            weights=0.9 * np.linalg.qr(sample_normal("A", states, states)).Q,
            bias=sample_normal("b", states),
            input_weights=sample_normal("B", states, 2),
            cov=covariance("Q", states),
        ),
        ParamsLGSSMEmissions(
            weights=sample_normal("H", entries, states),
            bias=sample_normal("c", entries),
            input_weights=sample_normal("D", entries, 2),
            cov=np.diagonal(R, axis1=-2, axis2=-1).copy() if diagonal else R,
        ),
    )
    y = 2 * rng.normal(size=(steps, entries))
    if missing:
        y[rng.random(y.shape) < missing] = np.nan
        y[[0, steps // 2]] = np.nan
    return params, y, rng.normal(size=(steps, 2))


def replace_parameters(params, group, **fields):
    return params._replace(**{group: getattr(params, group)._replace(**fields)})


class TimeVaryingModel(NamedTuple):
    """The model with a time axis on every array, and the input terms added to ``b`` and ``c``."""

    A: np.ndarray
    b: np.ndarray
    Q: np.ndarray
    H: np.ndarray
    c: np.ndarray
    R: np.ndarray

    @classmethod
    def from_params(cls, params, y, inputs):
        (steps, entries), dynamics, emissions = y.shape, params.dynamics, params.emissions

        def broadcast_over_time(array):
            return np.broadcast_to(array, (steps, *array.shape[-2:]))

        def compute_offset(group):
            return group.bias + np.matvec(group.input_weights, inputs)

        R = emissions.cov
        if R.shape[-2:] != (entries, entries):
            R = R[..., None] * np.eye(entries)
        A, Q, H, R = map(
            broadcast_over_time, [dynamics.weights, dynamics.cov, emissions.weights, R]
        )
        return cls(A, compute_offset(dynamics), Q, H, compute_offset(emissions), R)


class DenseSystemOracle:
    """The joint normal distribution of the observed entries, in time order."""

    def __init__(self, params, y, inputs):
        A, b, Q, H, c, R = TimeVaryingModel.from_params(params, y, inputs)
        steps, states = b.shape
        # The states are a linear function of independent noise terms, one for each step.
        differences = np.eye(steps * states)
        if steps > 1:
            differences[states:, :-states] -= linalg.block_diag(*A[1:])
        loadings = linalg.block_diag(*H) @ np.linalg.inv(differences)
        mean = loadings @ np.concatenate([params.initial.mean, *b[1:]]) + c.ravel()
        process_covariance = linalg.block_diag(params.initial.cov, *Q[1:])
        covariance = loadings @ process_covariance @ loadings.T + linalg.block_diag(*R)
        self.observed = ~np.isnan(y)
        is_observed = self.observed.ravel()
        self.residual, self.covariance = (
            (y.ravel() - mean)[is_observed],
            covariance[is_observed][:, is_observed],
        )

    def log_likelihood(self):
        return stats.multivariate_normal(cov=self.covariance).logpdf(self.residual)

    def innovations(self):
        errors = np.full(self.observed.shape, np.nan)
        errors[self.observed] = np.linalg.solve(np.linalg.cholesky(self.covariance), self.residual)
        return errors

    def leave_one_out(self):
        times, C = np.nonzero(self.observed)[0], self.covariance
        densities, errors = (
            np.full(len(self.observed), np.nan),
            np.full(self.observed.shape, np.nan),
        )
        for time in np.unique(times):
            held_out, training = times == time, times != time
            weights = np.linalg.solve(C[training][:, training], C[training][:, held_out]).T
            error = self.residual[held_out] - weights @ self.residual[training]
            covariance = C[held_out][:, held_out] - weights @ C[training][:, held_out]
            densities[time] = stats.multivariate_normal(cov=covariance).logpdf(error)
            errors[time, self.observed[time]] = error / np.sqrt(np.diag(covariance))
        return densities, errors


def compute_statsmodels_log_likelihood(params, y, inputs):
    return build_statsmodels_smoother(params, y, inputs).loglike()


def build_statsmodels_smoother(params, y, inputs):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    A, b, Q, H, c, R = TimeVaryingModel.from_params(params, y, inputs)
    states = b.shape[1]
    model = KalmanSmoother(y.shape[1], states, tolerance=0)
    model.bind(np.ascontiguousarray(y))
    model.initialize_known(params.initial.mean, params.initial.cov)
    model["selection"] = np.eye(states)
    # Its time axis is the last, and its entry t is the transition out of step t.
    for name, array in {"transition": A, "state_intercept": b, "state_cov": Q}.items():
        model[name] = np.moveaxis(np.roll(array, -1, axis=0), 0, -1).copy()
    for name, array in {"design": H, "obs_intercept": c, "obs_cov": R}.items():
        model[name] = np.moveaxis(array, 0, -1).copy()
    return model
