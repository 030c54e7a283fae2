"""Tests of user-defined kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb
from ssgp_bayes import custom

pytestmark = pytest.mark.compile_bound


class Triangle(custom.Kernel):
    variance: float = custom.parameter(custom.VARIANCE)
    width: float = custom.parameter(custom.LENGTH)

    def covariance(self, x, y):
        return self.variance * jnp.maximum(0, 1 - jnp.abs(x - y.T) / self.width)


class Fading(custom.MarkovKernel):
    """An exponentially damped rotation, observed with a linearly growing amplitude."""

    variance: float = custom.parameter(custom.VARIANCE)
    memory: float = custom.parameter(custom.LENGTH)

    def covariance(self, x, y):
        lag = x - y.T
        growth = (1 + x / 10) * (1 + y.T / 10)
        return self.variance * growth * jnp.exp(-jnp.abs(lag) / self.memory) * jnp.cos(lag)

    def transition(self, time, gap):
        cos, sin = jnp.cos(gap), jnp.sin(gap)
        return jnp.exp(-gap / self.memory) * jnp.array([[cos, -sin], [sin, cos]])

    def state_covariance(self, time):
        return self.variance * jnp.eye(2)

    def readout(self, time):
        return jnp.array([1 + time / 10, 0.0])


DATA = oracles.sample_irregular_data(np.random.default_rng(0))
LAG = DATA.t[:, None] - DATA.t
MATERN_TREE = "matern", {"variance": 0.7, "length_scale": 5.0, "nu": 1.5}


def test_kernel_without_state_space_uses_dense_solver():
    kernel = Triangle(2.0, 3.0) + oracles.to_kernel(MATERN_TREE)
    process = sb.GaussianProcess(kernel, DATA.t, **DATA.options)
    signal = 2 * np.maximum(0, 1 - abs(LAG) / 3) + oracles.compute_covariance(MATERN_TREE, DATA.t)
    assert process.solver == "dense"
    assert_allclose(process.log_prob(DATA.y), oracles.compute_log_density(signal, DATA), rtol=1e-11)
    with pytest.raises(ValueError, match=r"kernel1 \(Triangle\) has no state-space form"):
        sb.GaussianProcess(kernel, DATA.t, solver="kalman")


@pytest.mark.parametrize("solver", ["auto", "dynamax", "dense"])
@pytest.mark.slow
def test_markov_kernel_runs_on_every_solver(solver):
    def log_prob(memory):
        kernel = Fading(1.5, memory) * oracles.to_kernel(MATERN_TREE) + sb.constant_kernel(2.0)
        return sb.GaussianProcess(kernel, DATA.t, solver=solver, **DATA.options).log_prob(DATA.y)

    def compute_expected(step):
        growth = np.outer(1 + DATA.t / 10, 1 + DATA.t / 10)
        fading = 1.5 * growth * np.exp(-abs(LAG) / (4 + step)) * np.cos(LAG)
        return oracles.compute_log_density(
            fading * oracles.compute_covariance(MATERN_TREE, DATA.t) + 2, DATA
        )

    actual = jax.jit(jax.value_and_grad(log_prob))(4.0)
    assert_allclose(
        actual, [compute_expected(0), oracles.estimate_derivative(compute_expected)], rtol=1e-8
    )


def test_custom_kernel_has_repr_paths_and_validation():
    kernel = Triangle(width=2.0, name="box") + Fading(memory=dist.HalfNormal(1.0))
    assert str(kernel).splitlines()[1:3] == [
        "  Triangle(variance=1, width=2, name='box')",
        "  Fading(variance=1, memory=HalfNormal(1))",
    ]
    paths = ["box.variance", "box.width", "kernel2.variance", "kernel2.memory"]
    assert list(sb.kernel_parameters(kernel, flatten=True)) == paths
    with pytest.raises(ValueError, match="width is -1"):
        Triangle(width=-1.0)


@pytest.mark.thorough
@pytest.mark.slow
def test_custom_kernel_gets_default_priors():
    fits = [
        sb.fit(Fading(), DATA.t, DATA.y, method="map", solver=solver, progress=False)
        for solver in ("auto", "dense")
    ]
    assert fits[0].plan.solver == "kalman"
    assert "default" in fits[0].plan.priors["memory"]
    assert_allclose(*(each.summary()["mean"] for each in fits), rtol=1e-3)
