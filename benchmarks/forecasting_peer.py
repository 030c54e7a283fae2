"""Forecast series with statsforecast, which needs an environment of its own.

It reads a JSON list of ``[values, period, horizon]`` from standard input. It writes, for each
method, the total seconds and each series' ``[point forecast, lower, upper]``.
"""

import json
import sys
import time

from numpy import array
from statsforecast.models import AutoETS, AutoTheta


def main() -> None:
    tasks, results = json.load(sys.stdin), {}
    for method in (AutoETS, AutoTheta):
        start = time.perf_counter()
        forecasts = [
            method(season_length=period).forecast(array(values), horizon, level=[95])
            for values, period, horizon in tasks
        ]
        bands = [[x[name].tolist() for name in ("mean", "lo-95", "hi-95")] for x in forecasts]
        results[method.__name__] = time.perf_counter() - start, bands
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
