"""The PyMC side of ``benchmarks.hsgp``, which runs this file in PyMC's own environment.

It reads the arguments of ``sample_posterior`` from standard input, and writes the result to the
file that its argument names. Both are JSON.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import nutpie
import pymc as pm
from pymc.gp.hsgp_approx import approx_hsgp_hyperparams, approx_hsgp_periodic_m


def add_matern_process(
    family: str, t: np.ndarray, variance: Any, length_scale: Any, length_range: list[float]
) -> Any:
    """Add an HSGP with the basis size and boundary that PyMC recommends for ``length_range``."""
    m, c = approx_hsgp_hyperparams([t.min(), t.max()], length_range, family)
    covariance = variance * getattr(pm.gp.cov, family)(1, ls=length_scale)
    return pm.gp.HSGP(m=[m], c=c, cov_func=covariance).prior(family, X=t[:, None])


def add_seasonal_observations(t: np.ndarray, y: np.ndarray, sites: dict[str, Any]) -> None:
    # The ranges cover 95% of the priors. The trend's is extended down from 1.0, where the basis is
    # so small that it shifts two posterior means by 0.4 sd.
    trend = add_matern_process(
        "Matern52", t, sites["trend.variance"], sites["trend.length_scale"], [0.5, 7.3]
    )
    # PyMC's periodic length scale is half of ssgp_bayes's.
    season = pm.gp.HSGPPeriodic(
        m=approx_hsgp_periodic_m(0.37 / 2),
        scale=pm.math.sqrt(sites["season.variance"]),
        cov_func=pm.gp.cov.Periodic(1, period=1.0, ls=sites["season.length_scale"] / 2),
    ).prior("season", X=t[:, None])
    pm.Normal("y", trend + season, sites["noise"], observed=y)


def add_count_observations(t: np.ndarray, y: np.ndarray, sites: dict[str, Any]) -> None:
    # The range covers the posterior with a margin. The prior's would need 8,000 basis functions.
    f = add_matern_process("Matern32", t, sites["variance"], sites["length_scale"], [0.7, 4.0])
    pm.Poisson("y", pm.math.exp(f), observed=y)


def sample_posterior(
    name: str, t: list[float], y: list[float], priors: dict[str, list[float]], draw_count: int
) -> dict[str, Any]:
    """Sample the model ``name``. ``priors`` has the location and scale of each log-normal prior."""
    start = time.perf_counter()
    with pm.Model() as model:
        sites = {site: pm.LogNormal(site, *arguments) for site, arguments in priors.items()}
        add_observations = {"seasonal": add_seasonal_observations, "counts": add_count_observations}
        add_observations[name](np.array(t), np.array(y), sites)
    # Like `fit`, the peer does not store the function's values.
    compiled = nutpie.compile_pymc_model(model, var_names=list(priors))
    trace = nutpie.sample(compiled, draws=draw_count, chains=4, seed=0, progress_bar=False)
    return {
        "seconds": time.perf_counter() - start,
        "divergence_count": int(trace["sample_stats"]["diverging"].sum()),
        "draws": {site: trace["posterior"][site].values.tolist() for site in priors},
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(sample_posterior(**json.load(sys.stdin))))
