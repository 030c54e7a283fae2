"""Each example runs as a script with no warning, recovers the truth, and saves a figure."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE_NAMES = sorted(script.stem for script in ROOT.glob("examples/*.py"))
README_EXAMPLE = "forecast"


def check_co2(example, stdout):
    assert repr(example.posterior.plan) in stdout
    assert "trend.length_scale" in stdout
    table = example.posterior.summary()
    assert example.posterior.plan.solver == "kalman"
    assert table["r_hat"].max() <= 1.01
    assert table[["ess_bulk", "ess_tail"]].min(axis=None) >= 400
    assert example.posterior.plan.method.startswith("SMC")
    assert example.posterior.diagnose() == []
    # The record ends near 371 ppm, having risen by about 1.6 ppm a year in its last decade.
    assert example.forecast["lower"] < 387 < example.forecast["upper"]
    assert example.forecast["mean"] > example.co2.iloc[-1]


def check_counts(example, stdout):
    assert example.low < example.future.sum() < example.high < 3 * example.low
    assert f"{example.total:.0f} cases" in stdout


def check_excess(example, stdout):
    total = example.effect.summary().loc["cumulative"]
    assert 0 < total["lower"] < example.true_excess < total["upper"]
    assert "over 11 observations" in stdout


def check_forecast(example, stdout):
    assert repr(example.posterior.plan) in stdout
    growth = example.forecast["median"].values[:12] / example.passengers.values[-12:]
    assert np.all((growth > 1) & (growth < 1.25))


def check_intervention(example, stdout):
    average = example.effect.summary().loc["average"]
    assert 0 < average["lower"] < example.true_effect < average["upper"]
    assert "cumulative" in stdout


def check_million(example, stdout):
    assert example.posterior.plan.observed == 1_000_000
    for name, truth in example.truth.items():
        low, high = np.quantile(example.posterior.idata["posterior"][name], [0.025, 0.975])
        assert low < truth < high < 1.05 * low
        assert name in stdout


def check_panel(example, stdout):
    # Bonferroni correction: one of six 95% intervals would miss its true value one time in four.
    draws = example.posterior.groups["posterior"]["length_scale"]
    low, high = draws.quantile([0.025 / 6, 1 - 0.025 / 6], ["chain", "draw"]).values
    assert np.all((low < example.true_scales) & (example.true_scales < high))
    assert example.population[0] < 15 < example.population[2]
    widths = example.high / example.low
    assert widths[:4].max() < widths[4:].min()
    assert f"{example.scale[-1]:.1f} days" in stdout


def check_rotation(example, stdout):
    assert example.low < example.true_period < example.high < 1.25 * example.low
    assert f"{example.period:.2f} days" in stdout


def check_sensors(example, stdout):
    assert np.all((example.low < example.true_noise) & (example.true_noise < example.high))
    assert example.high[0] < example.low[1]
    errors = (example.position["mean"] - np.asarray(example.states[:, 0])) / example.position["sd"]
    assert np.mean(abs(errors) < 1.96) > 0.85
    assert f"{example.noise[1]:.2f} m" in stdout


def check_stations(example, stdout):
    assert 0.75 < np.std(example.errors / example.prediction["sd"].values) < 1.3
    assert float(example.prediction["sd"].mean()) < 2.0
    assert "the RMSE is" in stdout


def check_velocities(example, stdout):
    assert example.low < example.true_amplitude < example.high < example.low + 1.5
    assert f"K is {example.amplitude:.1f} m/s" in stdout


def check_transit(example, stdout):
    assert example.low < example.true_planet_radius < example.high < 1.3 * example.low
    assert f"{example.radius:.2f} times" in stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name if name == README_EXAMPLE else pytest.param(name, marks=pytest.mark.thorough)
        for name in EXAMPLE_NAMES
    ],
)
def test_example_gives_expected_results(name, tmp_path, monkeypatch, capsys):
    """The pytest configuration turns every warning into an error."""
    monkeypatch.chdir(tmp_path)
    try:
        namespace = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    finally:
        plt.close("all")
    globals()[f"check_{name}"](SimpleNamespace(**namespace), capsys.readouterr().out)
    assert [file.name for file in tmp_path.iterdir()] == [f"{name}.png"]
    assert plt.imread(f"{name}.png").std() > 0.05


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_is_in_the_manual_with_its_question_and_figure(name):
    script = (ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8")
    page = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    question = script.splitlines()[0].removeprefix('"""')
    assert question.endswith("?")
    assert question in page
    assert f"../examples/{name}.py" in page
    assert f"figures/examples/{name}.png" in page
    assert (ROOT / "docs" / "figures" / "examples" / f"{name}.png").stat().st_size < 100_000
