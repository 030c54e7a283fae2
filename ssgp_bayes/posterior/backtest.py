"""Rolling-origin evaluation of forecasts."""

import dataclasses
import html
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ssgp_bayes.data.arrays import check_count, pad_with_last_row, take_rows, to_host
from ssgp_bayes.data.times import is_calendar_offset, normalize_horizon, read_horizon
from ssgp_bayes.distributions.prediction import attach_coordinates, build_targets
from ssgp_bayes.likelihoods.quadrature import Gaussian
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.posterior.draw_prediction import DrawPrediction, PredictionInputs
from ssgp_bayes.posterior.fit_state import FitState
from ssgp_bayes.posterior.forecast_scores import (
    score_gaussian_forecasts,
    score_simulated_forecasts,
    simulate_forecast_errors,
)
from ssgp_bayes.posterior.intervals import CiProb, Intervals
from ssgp_bayes.posterior.refit import (
    check_refit,
    embed_in_whole_dataset,
    refit_posterior,
    select_original_series,
)
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.posterior.series_posterior import SeriesPosterior
from ssgp_bayes.posterior.update import extend_posterior
from ssgp_bayes.solvers.problem import Moments, PredictionMode

_DEFAULT_FOLD_COUNT, _SIMULATION_COUNT = 5, 2000
# An origin is rounded to an observation within this fraction of the shortest time step. That
# absorbs rounding errors and, for dates, the lengths of months and daylight saving time.
_NUMERIC_ORIGIN_TOLERANCE, _DATE_ORIGIN_TOLERANCE = 0.02, 0.125


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Backtest:
    """The forecast scores that ``Posterior.backtest`` returns."""

    scores: pd.DataFrame
    """Averages over the held-out points: one row for each origin, and a last one for ``"all"``.
    Each series has its own origins."""
    hyperparameters_saw_held_out: bool
    ci_prob: CiProb
    draws: int

    @property
    def _caption(self) -> str:
        leakage = (
            "The hyperparameters were fitted to all the data, including the held-out points, so "
            "these scores are optimistic, and severely so after a regime change. refit=True "
            "avoids this leakage."
            if self.hyperparameters_saw_held_out
            else "The hyperparameters were not fitted to the held-out points."
        )
        percentages = " and ".join(f"{100 * x:g}%" for x in np.ravel(self.ci_prob))
        return f"Coverage is that of the {percentages} prediction interval. {leakage}"

    def __repr__(self) -> str:
        return f"{self.scores.to_string(float_format='{:.4g}'.format)}\n{self._caption}"

    def _repr_html_(self) -> str:
        return f"{self.scores.to_html()}<p>{html.escape(self._caption)}</p>"


def run_backtest(
    collection: SeriesCollection,
    state: FitState,
    horizon: Any,
    folds: int | None,
    ci_prob: CiProb,
    refit: bool,
) -> Backtest:
    """Score the forecasts from each origin of each series. See ``Posterior.backtest``."""
    intervals, names = Intervals.from_ci_prob(ci_prob), collection.names
    if collection.dataset.has_variable_times:
        raise ValueError(
            "The model computes t from its parameters, so no origin divides its rows into past and "
            "future. Call loo."
        )
    has_free_parameters = any(posterior.draws for posterior in collection.members)
    origins = [
        _compute_origins(posterior, horizon, folds, is_single_series=names is None)
        for posterior in collection.members
    ]
    if not any(map(len, origins)):
        raise ValueError(
            f"No series is long enough for horizon={horizon!r}. Shorten horizon, or lower folds."
        )
    is_refitted = refit and has_free_parameters
    fold_count = max(map(len, origins))
    collections = (
        _iterate_updates(collection, state, origins) if is_refitted else [collection] * fold_count
    )
    by_series: list[dict[Any, pd.DataFrame]] = [{} for _ in origins]
    draw_counts = []
    for fold, fitted in enumerate(collections):
        for index, posterior in enumerate(fitted.iterate_series("backtesting")):
            if fold < len(origins[index]):
                table, draw_count = _score_forecasts(posterior, origins[index], fold, intervals)
                by_series[index] |= table
                draw_counts.append(draw_count)
    tables: dict[Any, pd.DataFrame] = {
        origin if names is None else (names[index], origin): table
        for index, by_origin in enumerate(by_series)
        for origin, table in by_origin.items()
    }
    tables["all" if names is None else ("all", "all")] = pd.concat(tables.values())
    labels = pd.Index(list(tables)).set_names(["origin"] if names is None else ["series", "origin"])
    scores = pd.DataFrame([table.mean() for table in tables.values()], labels)
    scores["rmse"] **= 0.5
    scores.insert(0, "points", [len(table) for table in tables.values()])
    return Backtest(scores, not refit and has_free_parameters, ci_prob, min(draw_counts))


def _iterate_updates(
    collection: SeriesCollection, state: FitState, origins: list[np.ndarray]
) -> Iterator[SeriesCollection]:
    """Yield each fold's series, with all their rows, and with draws given only the earlier ones."""
    try:
        check_refit(state)
    except ValueError as error:
        raise ValueError(
            f"backtest refits the model to the data before the first origin. {error} Pass "
            "refit=False to keep the parameters, which were fitted to the held-out data too."
        ) from None
    dataset, posterior = collection.dataset, None
    for fold in range(max(map(len, origins))):
        y = dataset.y.copy()
        for rows, member, series_origins in zip(
            dataset.get_rows_by_series(), collection.members, origins, strict=True
        ):
            origin = series_origins[fold] if fold < len(series_origins) else np.inf
            y[rows[member.dataset.times.values > origin]] = np.nan
        past = dataset._replace(y=y)
        if posterior is None:
            posterior = refit_posterior(state, past)
        else:
            posterior = extend_posterior(posterior, embed_in_whole_dataset(state, past))
        members = [
            dataclasses.replace(
                new, dataset=old.dataset.with_transform(new.model.transform), checkpoint=None
            )
            for new, old in zip(
                select_original_series(state, posterior).members, collection.members, strict=True
            )
        ]
        yield collection._replace(members=members)


def _compute_origins(
    posterior: SeriesPosterior, horizon: Any, folds: int | None, is_single_series: bool
) -> np.ndarray:
    """Return the forecast origins, in increasing order.

    A series that is too short raises ``ValueError`` if ``is_single_series``, and else has none.
    """
    times = posterior.dataset.times.take(np.flatnonzero(posterior.dataset.observed))
    x, length = np.unique(times.values), read_horizon(horizon, times)
    span, unit = x.max() - x.min(), "" if times.dates is None else " days"
    is_checked = folds is None and is_single_series and len(x) > 1
    if is_checked and length < (time_step := np.median(np.diff(x))) / 2:
        raise ValueError(
            f"horizon is {length:g}{unit}, but the median time step is {time_step:g}{unit}, so "
            "most folds would have no observation. horizon is a length of time, not a row count."
        )
    folds = max(1, min(_DEFAULT_FOLD_COUNT, int(span / 2 / length))) if folds is None else folds
    check_count(folds, "folds", minimum=1)
    if (folds - 1) * length <= span:
        multiples = np.arange(folds, 0, -1)
        origins = x.max() - length * multiples
        if is_calendar_offset(offset := normalize_horizon(horizon, times), times):
            last = times.labels.max().as_unit("us")
            origins = np.array(
                [times.to_coordinate(last - k * offset, "horizon") for k in multiples.tolist()]
            )
        fraction = _NUMERIC_ORIGIN_TOLERANCE if times.epoch is None else _DATE_ORIGIN_TOLERANCE
        tolerance = fraction * np.diff(x).min(initial=length)
        nearest = x[np.searchsorted((x[:-1] + x[1:]) / 2, origins)]
        origins = np.where(np.abs(nearest - origins) <= tolerance, nearest, origins)
        if origins[0] >= x.min():
            return origins
    if is_single_series:
        raise ValueError(
            f"{folds} fold(s) of this horizon cover {folds * length:g}{unit}, but the data span "
            f"only {span:g}{unit}, which leaves nothing to forecast from. Shorten horizon, or "
            "lower folds."
        )
    return np.empty(0)


def _score_forecasts(
    posterior: SeriesPosterior, origins: np.ndarray, fold: int, intervals: Intervals
) -> tuple[dict[Any, pd.DataFrame], int]:
    """Return the pointwise scores of one fold by its origin, if it has rows, and the draw count."""
    dataset, row_index = posterior.dataset, posterior.row_index
    x = np.asarray(dataset.times.values)[row_index.observed]
    edges = np.append(np.searchsorted(x, origins, side="right"), len(x))
    # Every fold is padded to the length of the longest, so that all share one compilation.
    fold_length = int(np.diff(edges).max())
    draw_indices = posterior.select_draws(None, len(origins) * len(x))
    draw_count, build_conditional = draw_indices.size, posterior.make_problem_builder()
    simulations_per_draw = -(-_SIMULATION_COUNT // draw_count)

    def score_fold(start: int, end: int) -> pd.DataFrame:
        fold_targets = build_targets(
            dataset.times.values[row_index.rows], x[start:end], fold_length
        )
        held_out = pad_with_last_row(np.arange(start, end), fold_length)
        rows = row_index.rows[held_out]
        covariates = dataset.covariates.values[rows] if dataset.covariates else None
        fold_targets = attach_coordinates(fold_targets, dataset.times.take(rows))
        original_y = None if dataset.original_y is None else dataset.original_y[rows]
        output_codes = dataset.outputs.codes[rows] if dataset.outputs else None

        def prepare(conditional: ConditionalProblem) -> PredictionInputs:
            rows, y, noise = to_host(
                (conditional.problem.rows, conditional.y, conditional.problem.noise)
            )
            y_past = y + np.where(np.arange(len(y)) < start, 0.0, np.nan)
            targets, _ = conditional.attach_row_terms(fold_targets, covariates, output_codes)
            terms = y[held_out], noise**2 + take_rows(rows.y_error, held_out) ** 2
            return PredictionInputs(y_past, targets, take_rows(rows.mean, held_out), terms)

        def compute_errors(f: Moments, terms: Any) -> Moments:
            y, noise_variance = terms
            return Moments(y - f.mean, f.variance + noise_variance)

        prediction = DrawPrediction(
            posterior,
            partial(build_conditional, row_count=start),
            prepare,
            (lambda f, _: f) if posterior.model.likelihood else compute_errors,
            PredictionMode(),
            fold_length,
        )

        def simulate_draw(index: int) -> Any:
            conditional = prediction.build_conditional(posterior.get_draw(index))
            data, f = conditional.likelihood_data, Gaussian(*prediction.predict_draw(conditional))
            return simulate_forecast_errors(data, held_out, f, index, simulations_per_draw)

        if posterior.model.likelihood:
            batches = posterior.map_items(simulate_draw, list(draw_indices.ravel()), "backtesting")
            return score_simulated_forecasts(batches, draw_count, intervals, original_y)[
                : end - start
            ]
        batches = prediction.iterate_chunks(draw_indices, "backtesting")
        return score_gaussian_forecasts(batches, draw_count, intervals, original_y)[: end - start]

    label, (start, end) = dataset.times.to_labels(origins)[fold], edges[fold : fold + 2]
    return {label: score_fold(start, end)} if end > start else {}, draw_count
