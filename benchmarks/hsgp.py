"""The default fit beside PyMC's Hilbert space approximation, sampled by nutpie.

PyMC needs an earlier NumPy than this package, so it runs in another environment:

    python -m venv pymc-env && pymc-env/bin/pip install pymc nutpie
    python -m benchmarks.hsgp pymc-env/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpyro.distributions as dist

import ssgp_bayes as sb
from benchmarks import counts, posterior
from benchmarks.isolation import run_isolated
from benchmarks.tables import print_table

SEASONAL_PRIORS = {
    "trend.variance": dist.LogNormal(0.0, 1.0),
    "trend.length_scale": dist.LogNormal(1.0, 0.5),
    "season.variance": dist.LogNormal(-2.0, 1.0),
    "season.length_scale": dist.LogNormal(0.0, 0.5),
    "noise": dist.LogNormal(-2.0, 1.0),
}


def load_airline_data() -> Iterator[Any]:
    """Yield the times in years, and the standardized logarithm of the passenger counts."""
    y = np.log(sb.datasets.airline().to_numpy())
    yield np.arange(len(y)) / 12, (y - y.mean()) / y.std()


def fit_seasonal_model(t: np.ndarray, y: np.ndarray) -> Iterator[Any]:
    kernel = sb.matern52_kernel(name="trend") + sb.periodic_kernel(period=1.0, name="season")
    yield from posterior.fit_ssgp_bayes(t, y, SEASONAL_PRIORS, kernel)


# Each model's label, data, fit and priors, by its name in hsgp_peer.py.
MODELS = {
    "seasonal": ("Log airline passengers", load_airline_data, fit_seasonal_model, SEASONAL_PRIORS),
    "counts": (
        f"{counts.POINT_COUNT:,} counts",
        counts.simulate_data,
        counts.fit_ssgp_bayes,
        counts.PRIORS,
    ),
}


def fit_pymc(
    interpreter: str, name: str, draw_count: int, t: np.ndarray, y: np.ndarray
) -> Iterator[Any]:
    priors = {site: [float(x.loc), float(x.scale)] for site, x in MODELS[name][-1].items()}
    arguments = dict(name=name, t=t.tolist(), y=y.tolist(), priors=priors, draw_count=draw_count)  # noqa: C408
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "result.json")
        # Neither side has a disk cache. The chains use every core, so BLAS gets one thread.
        settings = {"PYTENSOR_FLAGS": f"base_compiledir={directory}", "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [interpreter, "-m", "benchmarks.hsgp_peer", path],
            input=json.dumps(arguments).encode(),
            env=os.environ | settings,
            check=True,
        )
        result = json.loads(path.read_text())
    if result["divergence_count"]:
        print(f"PyMC had {result['divergence_count']} divergences on {name!r}.", file=sys.stderr)
    draws = {site: np.array(values) for site, values in result["draws"].items()}
    # The chains ran in parallel, so the peer is credited its whole time.
    yield result["seconds"], result["seconds"], draws


def iter_rows(interpreter: str, names: list[str], draw_count: int) -> Iterator[list[str]]:
    for name in names:
        label, load_data, fit, _ = MODELS[name]
        fit_peer = partial(fit_pymc, interpreter, name, draw_count)
        data = run_isolated(load_data)
        yield from posterior.compare_fits(label, data, fit, "PyMC HSGP, nutpie", fit_peer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hsgp", description=__doc__)
    parser.add_argument("interpreter", help="the Python of an environment with pymc and nutpie")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--draws", type=int, default=1000, help="the peer's draws in each chain")
    options = parser.parse_args()
    rows = iter_rows(options.interpreter, options.only, options.draws)
    print_table("The time to a posterior:", posterior.HEADER, rows)


if __name__ == "__main__":
    main()
