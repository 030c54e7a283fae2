"""The methods of a ``Posterior`` that predict at new rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ssgp_bayes.posterior.base import PosteriorBase, isolate_on_device

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from ssgp_bayes.posterior.intervals import CiProb


class PredictionMethods(PosteriorBase):
    @isolate_on_device
    def predict(
        self,
        t_new: Any = None,
        *,
        horizon: Any = None,
        series: Any = None,
        output: Any = None,
        inputs: Any = None,
        lag: Any = None,
        integration_time: Any = None,
        covariates: Any = None,
        include_noise: bool = False,
        y_error: Any = None,
        exposure: Any = None,
        trials: Any = None,
        scale: str | None = None,
        derivative: int = 0,
        ci_prob: CiProb = 0.95,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Summarize the posterior of ``mean + f``, over ``time`` and in the units of ``y``.

        The variables are ``"mean"``, ``"sd"``, ``"lower"``, ``"upper"`` and ``"median"``. They
        describe the mixture, over the draws, of the Gaussians of :meth:`GaussianProcess.predict`.

        Args:
            t_new: The times to predict at, in any order. The default is the data's times, including
                those of missing values. For several series or outputs, it is the union of theirs.
            horizon: In place of ``t_new``, a length of time such as ``"24 months"``. The times then
                follow the last row, at the data's own frequency. A number is in the units of ``t``.
            series: The label of one series. If omitted, the result has the dimension ``series``.
            output: The label of one output, or one for each new time. If omitted, the result has
                the dimension ``output``.
            inputs: The columns that the kernel reads, at any sites and labels. Each has one value
                for each new time, or a single one.
            lag: A dict of numbers that replace the fitted lags of these outputs.
            integration_time: The interval to average over. At ``t_new``, the default is an instant.
            covariates: One row for each new time, matched to the fit's columns by name.
            include_noise: Predict new observations, by adding ``noise`` and any ``y_error``. The
                interval is then a prediction interval.
            y_error: The new observations' known standard deviations. If the fit had them, the
                default is each row's at the data's times, and new times need it: 0 for none.
            exposure: The new observations' exposure, if the fit had one. Without ``include_noise``,
                the result is the expected count.
            trials: The new observations' numbers of trials, used in the same way as ``exposure``.
            scale: Under a likelihood, ``"response"`` is the rate for a unit of exposure or the
                probability, and ``"latent"`` is the scale of the link. The default is the first,
                except for a derivative. Under a transform, they are ``y`` and ``log y``.
            derivative: 1 gives the time derivative on the latent scale, per unit of time or per
                day, at constant covariates.
            ci_prob: The probability between ``"lower"`` and ``"upper"``. With a list, those two
                gain the dimension ``ci_prob``.
            draws: The number of draws of the hyperparameters to average over.

        Example:
            >>> forecast = posterior.predict([1971, 1980], include_noise=True)
            >>> list(forecast), dict(forecast.sizes)
            (['mean', 'sd', 'lower', 'upper', 'median'], {'time': 2})
        """
        from ssgp_bayes.posterior.horizon import resolve_new_times
        from ssgp_bayes.posterior.prediction import predict
        from ssgp_bayes.posterior.query import PredictionOptions, iterate_queries
        from ssgp_bayes.posterior.system_prediction import predict_emissions

        options = PredictionOptions(
            covariates,
            include_noise,
            y_error,
            exposure,
            trials,
            scale,
            derivative,
            output,
            inputs=inputs,
            lag=lag,
            integration_time=integration_time,
        )
        collection = self._select_series(series)
        t_new = resolve_new_times(collection, t_new, horizon, output)
        if collection.dataset.emissions is not None:
            return predict_emissions(collection.members[0], t_new, options, ci_prob, draws)
        return collection.stack_series(
            [
                predict(query, ci_prob, draws)
                for query in iterate_queries(collection, t_new, options, "predicting")
            ]
        )

    @isolate_on_device
    def predict_noise(
        self,
        t_new: Any = None,
        *,
        series: Any = None,
        output: Any = None,
        ci_prob: CiProb = 0.95,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Summarize the standard deviation of the noise, as :meth:`predict` does the function.

        It varies in time under :class:`HeteroscedasticNoise`, and excludes any ``y_error``. It is
        in the units of ``y`` or, under a transform, on the fitted scale.

        Example:
            >>> dict(posterior.predict_noise([1900, 1950]).sizes)
            {'time': 2}
        """
        from ssgp_bayes.posterior.noise_prediction import predict_noise

        return predict_noise(self._select_series(series), t_new, output, ci_prob, draws)

    @isolate_on_device
    def predict_states(
        self, horizon: int = 0, *, ci_prob: CiProb = 0.95, draws: int | None = None
    ) -> xr.Dataset:
        """Summarize the states of an ``lgssm_factor`` model, over ``time`` and ``state``.

        They are smoothed at the steps of the data, and forecast for ``horizon`` further steps. The
        variables and the other arguments are those of :meth:`predict`.

        Example:
            >>> from dynamax.linear_gaussian_ssm.inference import make_lgssm_params
            >>> def model(y, one=np.eye(1)):
            ...     step = numpyro.sample("step", dist.LogNormal())
            ...     walk = make_lgssm_params(np.zeros(1), one, one, step**2 * one, one, one)
            ...     sb.lgssm_factor("y", walk, y)
            >>> dict(sb.fit_numpyro(model, ([0.5, 1.0, 0.2],)).predict_states(horizon=2).sizes)
            {'time': 5, 'state': 1}
        """
        from ssgp_bayes.posterior.system_prediction import predict_states

        return predict_states(self.collection.members[0], horizon, ci_prob, draws)

    @isolate_on_device
    def components(
        self,
        t_new: Any = None,
        *,
        series: Any = None,
        output: Any = None,
        inputs: Any = None,
        lag: Any = None,
        integration_time: Any = None,
        covariates: Any = None,
        center: bool = True,
        ci_prob: CiProb = 0.95,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Decompose ``predict``, on the latent scale, into each term, the covariates and the mean.

        The terms' constant offsets are confounded, which would inflate their intervals. Unless
        ``center`` is False, each term is therefore centered over the observed times, and its offset
        is added to the mean.

        The result is over ``component`` and ``time``, and the means sum to the prediction's. If the
        fit's ``mean`` had one value for each row, it is unknown at ``t_new``, and is omitted.

        Example:
            >>> posterior.components()["component"].values.tolist()
            ['kernel', 'mean']
        """
        from ssgp_bayes.posterior.prediction import predict_components
        from ssgp_bayes.posterior.query import PredictionOptions, iterate_queries

        collection, options = (
            self._select_series(series),
            PredictionOptions(
                covariates,
                scale="latent",
                output=output,
                needs_mean=False,
                inputs=inputs,
                lag=lag,
                integration_time=integration_time,
            ),
        )
        queries = iterate_queries(collection, t_new, options, "predicting")
        return collection.stack_series(
            [predict_components(query, ci_prob, draws, center) for query in queries]
        )

    @isolate_on_device
    def sample(
        self,
        t_new: Any = None,
        draws: int = 100,
        seed: int = 0,
        *,
        horizon: Any = None,
        series: Any = None,
        output: Any = None,
        inputs: Any = None,
        lag: Any = None,
        integration_time: Any = None,
        covariates: Any = None,
        include_noise: bool = False,
        y_error: Any = None,
        exposure: Any = None,
        trials: Any = None,
        scale: str | None = None,
        derivative: int = 0,
        component: str | None = None,
        center: bool = True,
    ) -> xr.DataArray:
        """Draw jointly from the distribution of ``predict``, over ``draw`` and ``time``.

        With ``component``, the name of a term of the kernel, the draws are of that term alone, as
        :meth:`components` summarizes it under the same ``center``.

        Example:
            >>> dict(posterior.sample([1971, 1972, 1973], draws=20).sizes)
            {'draw': 20, 'time': 3}
        """
        from ssgp_bayes.posterior.horizon import resolve_new_times
        from ssgp_bayes.posterior.prediction import sample_predictions
        from ssgp_bayes.posterior.query import PredictionOptions, iterate_queries
        from ssgp_bayes.posterior.system_prediction import sample_emissions

        options = PredictionOptions(
            covariates,
            include_noise,
            y_error,
            exposure,
            trials,
            scale,
            derivative,
            output,
            inputs=inputs,
            lag=lag,
            integration_time=integration_time,
        )
        options = options._replace(is_joint=True)
        options = options if component is None else options.select_component(component)
        collection = self._select_series(series)
        t_new = resolve_new_times(collection, t_new, horizon, output)
        if collection.dataset.emissions is not None:
            return sample_emissions(collection.members[0], t_new, options, draws, seed)
        return collection.stack_series(
            [
                sample_predictions(query, draws, seed, center)
                for query in iterate_queries(collection, t_new, options, "sampling")
            ]
        )

    @isolate_on_device
    def compute_power_spectrum(
        self,
        frequency: Any = None,
        *,
        components: Any = None,
        series: Any = None,
        ci_prob: CiProb = 0.95,
        draws: int | None = None,
    ) -> xr.Dataset:
        """Summarize :func:`evaluate_power_spectrum` over the draws, in total and for each term.

        The variables of :meth:`predict` are over ``component`` and ``frequency``. They exclude the
        noise. ``"line_frequency"`` and ``"line_variance"`` are the medians of each spectral line.

        Args:
            frequency: In cycles per unit of time, or per day. The default is from the inverse span
                to the Nyquist frequency of the median time step.
            components: The names of the terms to include, such as the stationary ones.
            series: The label of one series, if the fit has several.
            ci_prob: As in :meth:`predict`.
            draws: The number of draws, by default 200.

        Example:
            >>> posterior.compute_power_spectrum([0.1, 0.2])["component"].values.tolist()
            ['total', 'kernel']
        """
        from ssgp_bayes.posterior.spectrum import compute_power_spectrum

        posterior = self._select_one_series(series)
        return compute_power_spectrum(posterior, frequency, components, ci_prob, draws)

    @isolate_on_device
    def summarize_changepoints(self, ci_prob: float = 0.95, *, series: Any = None) -> pd.DataFrame:
        """Return the median and the interval of each changepoint's location, as times like ``t``.

        Example:
            >>> nile = sb.datasets.nile()
            >>> kernel = sb.changepoint_kernel(sb.constant_kernel(), sb.constant_kernel())
            >>> break_fit = sb.fit(kernel, nile.index, nile)
            >>> int(break_fit.summarize_changepoints().loc["location", "median"])
            1898
        """
        from ssgp_bayes.posterior.changepoints import summarize_changepoints

        return summarize_changepoints(self._select_one_series(series), ci_prob)
