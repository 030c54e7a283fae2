"""The result of a fit. Each method imports its libraries when it is first called."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ssgp_bayes.model.new_rows import NewRows
from ssgp_bayes.posterior.base import isolate_on_device
from ssgp_bayes.posterior.evidence import get_log_evidence
from ssgp_bayes.posterior.fit_state import UnavailableModel
from ssgp_bayes.posterior.plot_methods import PlotMethods
from ssgp_bayes.posterior.prediction_methods import PredictionMethods
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.storage import save_posterior

if TYPE_CHECKING:
    from collections.abc import Sequence

    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ssgp_bayes.posterior.backtest import Backtest
    from ssgp_bayes.posterior.effects import Effect
    from ssgp_bayes.posterior.intervals import CiProb


@dataclass(frozen=True, repr=False, eq=False)
class Posterior(PredictionMethods, PlotMethods):
    """The result of :func:`fit`, :func:`fit_numpyro`, :func:`from_numpyro` and :func:`load`.

    Predictions average over the draws of the hyperparameters. Where that would be expensive, the
    draws are thinned, to no fewer than 400; ``draws=`` sets the number, and each result records it.
    Every interval is equal-tailed.

    The examples of its methods use the following posterior.

    Example:
        >>> nile = sb.datasets.nile()
        >>> posterior = sb.fit(sb.matern32_kernel(), nile.index, nile)
        >>> posterior.plan.solver
        'kalman'
    """

    @property
    def log_evidence(self) -> float | None:
        """The log marginal likelihood of the data, in their own units.

        SMC and NUTS estimate it if every prior is proper, and otherwise it is ``None``. It depends
        on the width of the priors, and default priors are scaled to the data.

        Example:
            >>> round(posterior.log_evidence)
            -645
        """
        return (estimate := get_log_evidence(self.groups)) and estimate[0]

    @property
    def log_evidence_error(self) -> float | None:
        """The Monte Carlo standard error of ``log_evidence``, or ``None`` if that is.

        Example:
            >>> posterior.log_evidence_error < 0.05
            True
        """
        return (estimate := get_log_evidence(self.groups)) and estimate[1]

    @cached_property
    @isolate_on_device
    def idata(self) -> xr.DataTree:
        """The draws and the data as an ArviZ ``DataTree``, in the user's units.

        Its ``log_likelihood`` is each observation's log density conditional on all the others. It
        is computed on first use, and omitted if draws times observations exceeds ten million. For
        a MAP fit it is the pointwise score of ``loo``, and is omitted if that cannot be computed.

        Example:
            >>> posterior.idata["posterior"]["noise"].dims
            ('chain', 'draw')
        """
        from ssgp_bayes.posterior import loo, point_estimates

        groups, state = self.groups, self.fit_state
        is_unavailable = state.dataset.is_latent or isinstance(state.model, UnavailableModel)
        if "log_likelihood" in groups.children or is_unavailable:
            return groups
        if not point_estimates.is_point_estimate(self.collection):
            pointwise = loo.build_log_likelihood_group(self.collection, groups)
        else:
            pointwise = point_estimates.compute_log_likelihood(lambda: self._loo_collection, groups)
        if pointwise:
            groups["log_likelihood"] = pointwise
        return groups

    @isolate_on_device
    def summary(self, ci_prob: CiProb = 0.95) -> pd.DataFrame:
        """Return ArviZ's summary, with a row for each scalar. Only samplers have R-hat and ESS.

        Example:
            >>> sorted(posterior.summary().index)
            ['length_scale', 'mean', 'noise', 'variance']
        """
        from ssgp_bayes.posterior.summary import build_summary

        return build_summary(self.groups, ci_prob)

    @isolate_on_device
    def diagnose(self) -> list[str]:
        """Return the findings of all diagnostics, each with its value, threshold and remedy.

        They cover the warnings of ``fit``, multimodality, parameters that the data do not inform,
        prior-data conflicts, collinear covariates, autocorrelated or heteroscedastic residuals,
        and outliers. The list is empty if no diagnostic exceeds its threshold.

        Example:
            >>> posterior.diagnose()
            []
        """
        from ssgp_bayes.posterior import diagnostics
        from ssgp_bayes.posterior.covariate_diagnostics import diagnose_covariates

        findings, model = list(self.plan.findings), self.fit_state.model
        has_intercept = "mean" in self.groups["posterior"].data_vars
        findings += diagnose_covariates(self.fit_state.dataset, has_intercept=has_intercept)
        if isinstance(model, UnavailableModel):
            return [*findings, f"The priors and the residuals were not checked. {model.remedy}"]
        if missing_code := model.missing_code:
            findings.append(
                f"The priors were not checked, since the saved file cannot hold {missing_code}."
            )
        return findings + diagnostics.diagnose_model(self.collection, with_priors=not missing_code)

    @isolate_on_device
    def select(self, series: Any) -> Posterior:
        """Return the posterior of the series with this label, with its own kernel and plan.

        Example:
            >>> t, y, site = [0, 1, 0, 1], [0.5, 1.0, 3.2, 2.9], ["a", "a", "b", "b"]
            >>> options = {"series": site, "pooling": "complete", "method": "map"}
            >>> both = sb.fit(sb.matern12_kernel(1.0, 2.0), t, y, **options)
            >>> both.select("b").plan.observed
            2
        """
        from ssgp_bayes.posterior.selection import select_series

        return Posterior(*select_series(self.groups, self.plan, self.fit_state, series))

    @isolate_on_device
    def update(
        self,
        t: Any,
        y: Any,
        *,
        y_error: Any = None,
        mean: Any = None,
        covariates: Any = None,
        exposure: Any = None,
        trials: Any = None,
        series: Any = None,
        output: Any = None,
        inputs: Any = None,
        integration_time: Any = None,
    ) -> Posterior:
        """Return the posterior of the old rows and these new ones, under the original priors.

        The draws are reweighted by the likelihood of the new rows. If that is unreliable, as after
        a level shift, the model is refitted. ``plan`` says which, and this posterior is unchanged.

        The arguments are the per-row ones of :func:`fit`, with the likelihood's ``exposure`` or
        ``trials``. The rows may be at any times, and ``series`` may have new labels. A single
        label applies to every row.

        Example:
            >>> posterior.update([1971, 1972], [820.0, 790.0]).plan.observed
            102
        """
        from ssgp_bayes.posterior.update import update_posterior

        rows = NewRows(
            t, y, y_error, covariates, exposure, trials, series, output, inputs, integration_time
        )
        return update_posterior(self, rows, mean)

    @isolate_on_device
    def estimate_effect(
        self,
        t: Any,
        y: Any,
        *,
        y_error: Any = None,
        covariates: Any = None,
        exposure: Any = None,
        trials: Any = None,
        series: Any = None,
        output: Any = None,
        inputs: Any = None,
        integration_time: Any = None,
        ci_prob: float = 0.95,
        draws: int = 1000,
        seed: int = 0,
    ) -> Effect:
        """Compare rows after an intervention with their forecast from the fit's rows.

        The effect is ``y`` minus joint draws of new observations, in the units of ``y``. It is
        causal only if the model would have held without the intervention, and the covariates are
        unaffected by it. The per-row arguments are those of :meth:`update`, and rows whose ``y``
        is NaN are omitted.

        Example:
            >>> effect = posterior.estimate_effect([1971, 1972], [1500.0, 1600.0])
            >>> list(effect.summary().index), bool(effect.summary().loc["average", "lower"] > 0)
            (['average', 'cumulative', 'relative'], True)
        """
        from ssgp_bayes.posterior.effects import estimate_effect

        rows = NewRows(
            t, y, y_error, covariates, exposure, trials, series, output, inputs, integration_time
        )
        return estimate_effect(self.collection, self.plan.failed, rows, ci_prob, draws, seed)

    @isolate_on_device
    def loo(self, draws: int | None = None) -> Any:
        """Return ``Σᵢ log p(y_i | every other y)``, in nats, as ArviZ's ELPD result.

        It scores interpolation; to score forecasts, use ``backtest``. A MAP fit with a free
        parameter is first refitted by Laplace's approximation, since its estimate depends on each
        left-out observation.

        Example:
            >>> score = posterior.loo()
            >>> bool(-650 < score.elpd < -625), score.elpd_i.shape
            (True, (100,))
        """
        from ssgp_bayes.posterior.loo import compute_loo

        self.fit_state.dataset.require_observations("loo")
        return compute_loo(self._loo_collection, self.groups, draws)

    @isolate_on_device
    def backtest(
        self, horizon: Any, *, folds: int | None = None, refit: bool = True, ci_prob: CiProb = 0.95
    ) -> Backtest:
        """Forecast each of the last ``folds`` windows of length ``horizon`` from earlier data.

        The scores are the log predictive density, CRPS, RMSE and coverage. ``folds`` defaults to
        5, or as many as fit in the later half of the data. Any free parameters are refitted to the
        data before the first window, and updated before each later one.
        ``refit=False`` keeps them, although they were fitted
        to the held-out data too.

        ``horizon`` is in the units of the times, a duration, ``"12 months"`` or a
        ``pandas.DateOffset``. The result's ``scores`` has a row for each window, and a last one
        for them all. CRPS and RMSE are in the units of ``y``.

        Example:
            >>> len(posterior.backtest(horizon=10, folds=3).scores)
            4
        """
        from ssgp_bayes.posterior.backtest import run_backtest

        self.fit_state.dataset.require_observations("backtest")
        return run_backtest(self.collection, self.fit_state, horizon, folds, ci_prob, refit)

    @isolate_on_device
    def residuals(self, lags: int = 40, draws: int | None = None) -> xr.Dataset:
        """Return the leave-one-out PIT, the innovations and their autocorrelation.

        Under a correct model, ``"loo_pit"`` is uniform and ``"innovation"`` is white noise. An
        innovation is an observation's standardized one-step-ahead prediction error. Their
        ``"autocorrelation"`` is over ``lag``, which counts observations, and is averaged over the
        series.

        Example:
            >>> dict(posterior.residuals(lags=10).sizes)
            {'time': 100, 'lag': 10}
        """
        from ssgp_bayes.posterior import residuals, system_prediction

        self.fit_state.dataset.require_observations("residuals")
        if self.fit_state.dataset.emissions is not None:
            return system_prediction.compute_residuals(self.collection.members[0], lags, draws)
        return residuals.compute_residuals(self.collection, lags, draws)

    @isolate_on_device
    def prior_predictive(self, draws: int = 100, seed: int = 0) -> xr.DataTree:
        """Simulate data from the priors at the observed times, as ArviZ groups with the data.

        Example:
            >>> dict(posterior.prior_predictive(draws=20)["prior_predictive"].sizes)
            {'chain': 1, 'draw': 20, 'time': 100}
        """
        from ssgp_bayes.posterior.predictive_checks import sample_prior_predictive

        self.fit_state.dataset.require_observations("prior_predictive")
        return sample_prior_predictive(self.collection, self.groups, draws, seed)

    @isolate_on_device
    def posterior_predictive(self, draws: int = 100, seed: int = 0) -> xr.DataTree:
        """Simulate new observations of the fitted function, as ArviZ groups with the data.

        Example:
            >>> dict(posterior.posterior_predictive(draws=20)["posterior_predictive"].sizes)
            {'chain': 1, 'draw': 20, 'time': 100}
        """
        from ssgp_bayes.posterior.predictive_checks import sample_posterior_predictive

        self.fit_state.dataset.require_observations("posterior_predictive")
        return sample_posterior_predictive(self.collection, self.groups, draws, seed)

    @isolate_on_device
    def sensitivity(self) -> pd.DataFrame:
        """Return ArviZ's table of each variable's power-scaling sensitivity to prior and data.

        Example:
            >>> list(posterior.sensitivity().columns)
            ['prior', 'likelihood', 'diagnosis']
        """
        import pandas as pd

        from ssgp_bayes.posterior.sensitivity import compute_sensitivity

        if (names := self.collection.names) is not None and self.collection.are_independent:
            return pd.concat(
                {name: self.select(name).sensitivity() for name in names}, names=["series"]
            )
        return compute_sensitivity(self.collection, self.groups)

    @isolate_on_device
    def plot_residuals(self, axes: Sequence[Axes] | None = None) -> Figure:
        """Plot the variables of ``residuals``, with their 95% ranges under a correct model.

        Example:
            >>> posterior.plot_residuals().savefig("residuals.png")
        """
        from ssgp_bayes.plots.residuals import plot_residuals

        return plot_residuals(self.residuals(), axes)

    @isolate_on_device
    def plot_diagnostics(self, axes: Sequence[Axes] | None = None) -> Figure:
        """Plot each parameter's density and trace, by chain, with any divergences marked.

        It shows at most twelve, preferring those of lowest ESS. Give ``axes`` to show more.

        Example:
            >>> posterior.plot_diagnostics().savefig("chains.png")
        """
        from ssgp_bayes.plots.diagnostics import plot_diagnostics

        sampled_sites = {site.partition("[")[0] for site in self.plan.priors}
        return plot_diagnostics(self.groups, axes, sampled_sites)

    @isolate_on_device
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, which :func:`load` reads. A failure leaves an old file intact.

        Example:
            >>> posterior.save("nile.nc")
        """
        save_posterior(self.groups, self.kernel, self.plan, self.fit_state, path)

    @cached_property
    def _loo_collection(self) -> SeriesCollection:
        from ssgp_bayes.posterior.point_estimates import is_point_estimate, refit_by_laplace

        return (
            refit_by_laplace(self.fit_state)
            if is_point_estimate(self.collection)
            else self.collection
        )

    @property
    def _heading(self) -> str:
        return f"{self.plan.observed:,} observations; {self.plan.method}"

    def __repr__(self) -> str:
        table = f"\n{self.summary()!r}" if self.groups["posterior"].data_vars else ""
        return "\n".join([f"Posterior: {self._heading}{table}", *self.plan.findings])

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(finding)}</p>" for finding in self.plan.findings)
        return (
            f"<p><b>Posterior</b>: {html.escape(self._heading)}</p>{self.summary()._repr_html_()}"
            f"{paragraphs}<details><summary>Plan</summary>"
            f"<pre>{html.escape(repr(self.plan))}</pre></details>"
        )
