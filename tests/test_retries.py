"""The retry loops of NUTS and of a whole fit are bounded, and validation mutates nothing."""

from dataclasses import replace

import numpy as np
import pytest

import ssgp_bayes as sb
from ssgp_bayes.inference import restarts
from ssgp_bayes.inference.likelihood_correction import LikelihoodApproximationController
from ssgp_bayes.inference.nuts_driver import ChainGroup, RetryPolicy, sample_until_converged
from ssgp_bayes.inference.transitions import ChainTrace
from ssgp_bayes.inference.workers import WorkerPool
from ssgp_bayes.model.single_series import EP_LAPLACE_DIFFERENCE_SITE

POLICY = RetryPolicy((0.8, 0.9, 0.99), 4, may_repeat_warm_up=True, abort_on_divergence=False)


class SimulatedChains(ChainGroup):
    """Four chains of independent normal draws, whose means are ``separation`` apart."""

    def __init__(self, workers, separation=0.0, is_divergent=False, leapfrog_count=3):
        super().__init__([(i * separation, np.random.default_rng(i)) for i in range(4)], workers)
        self.calls, self._is_divergent, self._leapfrog_count = [], is_divergent, leapfrog_count

    def warm_up(self, target_acceptance):
        self.calls.append(("warm_up", target_acceptance))

    def readapt(self, target_acceptance, has_new_target):
        self.calls.append(("new_target" if has_new_target else "extend", target_acceptance))

    def _advance_chunk(self, chain, step_count, target_acceptance):
        mean, rng = chain
        values, ones = rng.normal(mean, size=step_count), np.ones(step_count)
        z, diverging = values[:, None], np.full(step_count, self._is_divergent)
        leapfrog_counts = np.full(step_count, self._leapfrog_count)
        return chain, ChainTrace(z, values, values, leapfrog_counts, ones, ones, diverging, z)


@pytest.fixture
def workers():
    with WorkerPool(1, progress=False) as pool:
        yield pool


def test_converged_chains_are_not_retried(workers):
    group = SimulatedChains(workers)
    result = sample_until_converged(group, POLICY, 500)
    assert group.calls == [("warm_up", 0.8)]
    assert (result.z.shape, result.thinning) == ((4, 500, 1), 1)


def test_failing_chains_use_each_retry_once(workers):
    group = SimulatedChains(workers, separation=5.0, is_divergent=True, leapfrog_count=1023)
    result = sample_until_converged(group, POLICY, 500)
    assert group.calls == [
        ("warm_up", 0.8),
        ("new_target", 0.9),
        ("new_target", 0.99),
        ("warm_up", 0.99),
        ("extend", 0.99),
        ("extend", 0.99),
    ]
    assert (result.z.shape, result.thinning) == ((4, 500, 1), 4)
    assert result.statistics["diverging"].all()


def test_divergence_aborts_sampling_if_the_policy_requires(workers):
    policy = POLICY._replace(abort_on_divergence=True)
    assert sample_until_converged(SimulatedChains(workers, is_divergent=True), policy, 500) is None


def test_new_mode_aborts_sampling(workers):
    group = SimulatedChains(workers, separation=5.0)
    assert sample_until_converged(group, POLICY, 500, new_mode_callback=lambda _: True) is None


def test_likelihood_validation_returns_a_new_controller():
    likelihood = sb.poisson_likelihood()
    controller = LikelihoodApproximationController.from_likelihood(likelihood, "nuts", True)
    draws = [{EP_LAPLACE_DIFFERENCE_SITE: difference} for difference in (-0.6, 0.6)]
    assert controller.validate_approximation(draws, False).uses_expectation_propagation
    assert not controller.validate_approximation(draws, True).uses_expectation_propagation
    assert controller.laplace_error is None


def test_fit_raises_after_the_maximum_number_of_restarts(monkeypatch):
    def request_restart(bound_model, controllers, *_):
        truncation = controllers.truncation
        truncation = replace(truncation, change_count=truncation.change_count + 1)
        return controllers._replace(truncation=truncation)

    monkeypatch.setattr(restarts, "_validate_run", request_restart)
    monkeypatch.setattr(restarts, "_MAX_RESTARTS", 2)
    t = np.arange(10.0)
    with pytest.raises(RuntimeError, match="after 2 restarts"):
        sb.fit(sb.matern12_kernel(1.0, 1.0), t, np.sin(t), noise=0.1, mean=0.0, progress=False)
