"""What importing the package does, the data that it ships, and what its distributions hold."""

import contextlib
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling.build import build_sdist, build_wheel

import ssgp_bayes as sb

ROOT = Path(__file__).parent.parent
DIRECTORIES = {"benchmarks", "docs", "examples", "ssgp_bayes", "tests"}
DATASET_FILES = "airline", "co2_weekly", "nile", "sunspots_yearly"
PACKAGE = {
    *(path.relative_to(ROOT).as_posix() for path in ROOT.glob("ssgp_bayes/**/*.py")),
    *(f"ssgp_bayes/datasets/{name}.csv" for name in DATASET_FILES),
    "ssgp_bayes/py.typed",
}
UNTRACKED_FILES = {
    ".coverage",
    "co2.png",
    "docs/_build/index.html",
    "examples/co2.png",
    "notes.txt",
    "scratch/ssgp_bayes/old.py",
    "ssgp_bayes/__pycache__/export.pyc",
    "ssgp_bayes/export.py.orig",
    "tests/posterior.nc",
}


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_import_has_one_side_effect():
    script = """
import sys, jax, ssgp_bayes as sb
from jax._src import xla_bridge
sb.matern32_kernel(1.0, 2.0) + sb.rbf_kernel()
assert jax.config.jax_enable_x64
assert not xla_bridge.backends_are_initialized()
heavy = {"dynamax", "arviz", "arviz_base", "arviz_stats", "matplotlib", "pandas", "xarray"}
heavy |= {"scipy.optimize", "scipy.signal", "scipy.stats"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    run_script(script)


@pytest.mark.slow
def test_a_general_model_does_not_import_dynamax():
    run_script("""
import sys, ssgp_bayes as sb
from types import SimpleNamespace as Fields
walk = Fields(weights=[[1.0]], bias=None, input_weights=None, cov=[[1.0]])
params = Fields(initial=Fields(mean=[0.0], cov=[[1.0]]), dynamics=walk, emissions=walk)
assert sb.lgssm_log_likelihood(params, [0.1, 0.2]) < 0
assert "dynamax" not in sys.modules
""")


@pytest.mark.parametrize(
    ("name", "rows", "missing", "first", "value"),
    [
        ("airline", 144, 0, "1949-01-01", 112),
        ("co2", 2284, 59, "1958-03-29", 316.1),
        ("nile", 100, 0, "1871", 1120),
        ("sunspots", 309, 0, "1700", 5),
    ],
)
def test_datasets_have_the_expected_rows_and_credit(name, rows, missing, first, value):
    series = getattr(sb.datasets, name)()
    assert (len(series), series.isna().sum(), series.iloc[0]) == (rows, missing, value)
    assert str(series.index[0]).startswith(first)
    assert series.index.dtype.kind == ("M" if name in ("airline", "co2") else "i")
    assert series.attrs["credit"]


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    """The source distribution of a checkout that has been worked in."""
    checkout, output_directory = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("out")
    skipped = shutil.ignore_patterns("__pycache__", "_build")
    for path in ROOT.iterdir():
        if path.name in DIRECTORIES:
            shutil.copytree(path, checkout / path.name, ignore=skipped)
        elif path.is_file() and path.name != ".git":
            shutil.copy(path, checkout)
    for name in UNTRACKED_FILES:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    with (
        contextlib.chdir(checkout),
        tarfile.open(output_directory / build_sdist(str(output_directory))) as archive,
    ):
        archive.extractall(output_directory)
    return checkout, output_directory / f"ssgp_bayes-{sb.__version__}"


def test_source_distribution_holds_only_the_project_files(unpacked_sdist):
    _, sdist = unpacked_sdist
    files = {path.relative_to(sdist).as_posix() for path in sdist.rglob("*") if path.is_file()}
    assert {name for name in files if name.startswith("ssgp_bayes/")} == PACKAGE
    assert {name.split("/")[0] for name in files if "/" in name} == DIRECTORIES
    assert {"CITATION.cff", "LICENSE", "README.md", "tests/data/co2_monthly.csv"} <= files
    assert not files & UNTRACKED_FILES


@pytest.mark.parametrize("source", [0, 1], ids=["checkout", "sdist"])
def test_wheel_holds_only_the_package_files(unpacked_sdist, source, tmp_path):
    with contextlib.chdir(unpacked_sdist[source]):
        name = build_wheel(str(tmp_path))
    information = f"ssgp_bayes-{sb.__version__}.dist-info"
    about = {f"{information}/{x}" for x in ("METADATA", "RECORD", "WHEEL", "licenses/LICENSE")}
    with zipfile.ZipFile(tmp_path / name) as wheel:
        assert set(wheel.namelist()) == PACKAGE | about


def test_the_citation_has_the_version():
    assert f"\nversion: {sb.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
