"""Labeled data, and dense NumPy reference results for them."""

import numpy as np
import oracles
import pandas as pd
from scipy import stats

TREE = (
    "+",
    [
        ("matern", {"variance": 1.3, "length_scale": 2.0, "nu": 1.5}),
        ("cosine", {"variance": 0.4, "period": 3.0}),
    ],
)


def simulate_table(counts, outputs=("g",), seed=0, tree=TREE):
    """Shuffled rows, with repeated times, missing values, error bars and a covariate."""
    rng, frames = np.random.default_rng(seed), []
    for index, (label, count) in enumerate(counts.items()):
        t = np.round(rng.uniform(0, 15, count), 1)
        f = rng.multivariate_normal(
            np.zeros(count), oracles.compute_covariance(tree, t), method="eigh"
        )
        codes, x = np.arange(count) % len(outputs), rng.standard_normal(count)
        y = index + 2 * codes + (1 + codes) * f + 0.5 * x + 0.3 * rng.standard_normal(count)
        y[5::11] = np.nan
        columns = {"t": t, "y": y, "x": x, "error": rng.uniform(0.05, 0.2, count)}
        frames.append(pd.DataFrame(columns | {"star": label, "band": np.array(outputs)[codes]}))
    frame = pd.concat(frames, ignore_index=True)
    # Each label's first row stays in place, and so does the labels' order.
    first = ~(frame.duplicated("star") & frame.duplicated("band"))
    return pd.concat(
        [frame[first], frame[~first].sample(frac=1, random_state=0)], ignore_index=True
    )


class DenseSeriesOracle:
    """One series. Each dict is by band, and a mean is its prior's center and sd."""

    def __init__(self, rows, noise, amplitude, mean, tree=TREE, slope=(0.0, 0.0)):
        self.rows, self.tree = rows.dropna(), tree
        self.amplitude, self.mean, self.slope = amplitude, mean, slope
        errors = np.hypot(self.rows.band.map(noise), self.rows.error)
        self.total = self.covariance(self.rows, self.rows) + np.diag(errors**2)
        self.residual = self.rows.y.to_numpy() - self.level(self.rows)

    def level(self, rows):
        return np.array([self.mean[x][0] for x in rows.band]) + self.slope[0] * rows.x.to_numpy()

    def covariance(self, first, second):
        a, b = (x.band.map(self.amplitude).to_numpy() for x in (first, second))
        same = first.band.to_numpy()[:, None] == second.band.to_numpy()
        sd = np.array([self.mean[x][1] for x in first.band])
        signal = oracles.compute_covariance(self.tree, first.t.to_numpy(), second.t.to_numpy())
        effect = self.slope[1] ** 2 * np.outer(first.x, second.x)
        return np.outer(a, b) * signal + same * sd[:, None] ** 2 + effect

    def log_likelihood(self):
        return stats.multivariate_normal(cov=self.total).logpdf(self.residual)

    def predict(self, t, band, x=0.0):
        """The mean and the covariance."""
        new = pd.DataFrame({"t": t, "band": band, "x": x})
        cross = self.covariance(new, self.rows)
        gain = np.linalg.solve(self.total, cross.T).T
        return self.level(new) + gain @ self.residual, self.covariance(new, new) - gain @ cross.T

    def loo(self):
        inverse = np.linalg.inv(self.total)
        sd = np.diag(inverse) ** -0.5
        return pd.Series(stats.norm.logpdf(inverse @ self.residual * sd**2, 0, sd), self.rows.index)
