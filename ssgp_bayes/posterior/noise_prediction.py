"""The posterior of the noise's standard deviation over time."""

from typing import Any

import numpy as np
import xarray as xr

from ssgp_bayes.likelihoods.base import has_link
from ssgp_bayes.posterior.intervals import Band, CiProb, Intervals
from ssgp_bayes.posterior.mixture import MAX_STORED_ENTRIES
from ssgp_bayes.posterior.prediction import label_band
from ssgp_bayes.posterior.query import PredictionOptions, PredictionQuery, iterate_queries
from ssgp_bayes.posterior.series_collection import SeriesCollection
from ssgp_bayes.solvers.batching import concatenate_chunks

_DEFAULT_DRAW_COUNT = 1000


def predict_noise(
    collection: SeriesCollection, t_new: Any, output: Any, ci_prob: CiProb, draws: int | None
) -> xr.Dataset:
    """Summarize the noise at each time. See ``Posterior.predict_noise``."""
    intervals, inputs = Intervals.from_ci_prob(ci_prob), collection.dataset.times.inputs
    if has_link(collection.members[0].model.likelihood):
        raise ValueError("The fit's likelihood has no noise. Call predict with include_noise=True.")

    def summarize(query: PredictionQuery) -> xr.Dataset:
        posterior, point_count = query.posterior, query.point_count
        count = (
            min(_DEFAULT_DRAW_COUNT, MAX_STORED_ENTRIES // point_count) if draws is None else draws
        )
        indices = posterior.select_draws(count).ravel()

        def evaluate_draw(index: int) -> np.ndarray:
            conditional = query.build_conditional(posterior.get_draw(index), 0)
            return np.broadcast_to(query.get_noise(conditional), point_count)

        sd = concatenate_chunks(
            posterior.map_items(evaluate_draw, indices, "predicting"), len(indices)
        )
        band = Band.from_draws(sd, intervals.quantile_levels)
        result = label_band(query, band, intervals, [], len(indices))
        return result.drop_vars(inputs.table_names if inputs else [], errors="ignore")

    # The noise depends on neither the covariates nor the inputs, so any values serve.
    options = PredictionOptions(
        scale="latent", output=output, needs_mean=False, needs_covariates=False
    )
    if inputs and inputs.table_names and (t_new is not None or collection.names is not None):
        options = options._replace(
            inputs={x: inputs.decode_column(x)[0] for x in inputs.table_names}
        )
    queries = iterate_queries(collection, t_new, options, "predicting")
    return collection.stack_series(list(map(summarize, queries)))
