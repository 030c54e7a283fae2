"""The keys of the file format, and the migrations of older formats."""

import copy
import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import h5netcdf
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from saved_cases import (
    CATALOG_CASE,
    EMISSIONS,
    RELEASE_CASES,
    SNAPSHOT_CASES,
    Exponential,
    observe_sensors,
)

import ssgp_bayes as sb
from ssgp_bayes.kernels.base import Composite, Kernel
from ssgp_bayes.kernels.fields import get_declared_roles
from ssgp_bayes.kernels.file_keys import LEAF_KERNEL_KEYS
from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.likelihoods.file_keys import LIKELIHOOD_KEYS
from ssgp_bayes.posterior.encoding import decode_value, encode_prior
from ssgp_bayes.posterior.kernel_encoding import (
    decode_kernel,
    decode_likelihood,
    encode_kernel,
    encode_likelihood,
    restore_kernel_parameters,
)
from ssgp_bayes.posterior.migrations import migrate_description
from ssgp_bayes.posterior.numpyro_keys import DISTRIBUTION_KEYS, TRANSFORM_KEYS

DATA = Path(__file__).parent / "data"
RELEASE, SNAPSHOTS = DATA / "release_0_1_0", DATA / "format_2_snapshots"
FORMAT_2_CASES = [
    pytest.param(directory, name, case, id=f"{directory.name}/{name}")
    for directory, cases in [(RELEASE, RELEASE_CASES), (SNAPSHOTS, SNAPSHOT_CASES)]
    for name, case in cases.items()
]
OLD_FILES = sorted(DATA.rglob("*.nc"))
# Their keys are site names, or have tests of their own.
OPAQUE_KEYS = {"kernel", "priors", "spread_priors", "parameters", "params", "snapshot"}
OPAQUE_KEYS |= {"fixed", "failed", "orders", "truncation_orders"}


def read_description(path):
    with h5netcdf.File(path) as file:
        version = file.attrs["ssgp_bayes_format"]
        return json.loads(file["ssgp_bayes"].attrs["description"]), version


def remove_keys(data, keys):
    def filter_object(entries):
        return {key: value for key, value in entries.items() if key not in keys}

    return json.loads(json.dumps(data), object_hook=filter_object)


def list_key_paths(data, prefix=""):
    """Return the path of every key in ``data``, except below ``OPAQUE_KEYS``."""
    if isinstance(data, list):
        return {path for element in data for path in list_key_paths(element, prefix)}
    if not isinstance(data, dict):
        return set()
    paths = set()
    for key, value in data.items():
        paths.add(prefix + key)
        if key not in OPAQUE_KEYS:
            paths |= list_key_paths(value, f"{prefix}{key}.")
    return paths


def list_shipped_classes(base):
    classes = {cls for subclass in base.__subclasses__() for cls in list_shipped_classes(subclass)}
    is_shipped = base.__module__.startswith("ssgp_bayes.") and not inspect.isabstract(base)
    return classes | {base} if is_shipped else classes


@pytest.mark.parametrize(("directory", "name", "case"), FORMAT_2_CASES)
def test_format_2_files_predict_the_recorded_values(tmp_path, directory, name, case):
    expected = json.loads((directory / "loaded.json").read_text())[name]
    original_path, resaved_path = directory / f"{name}.nc", tmp_path / "resaved.nc"
    sb.load(original_path, **case.load_arguments).save(resaved_path)
    for path in (original_path, resaved_path):
        posterior = sb.load(path, **case.load_arguments)
        assert repr(posterior.kernel) == expected["kernel"]
        assert posterior.plan.priors == expected["priors"]
        assert_allclose(case.predict(posterior), expected["prediction"], rtol=1e-9)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("directory", [RELEASE, SNAPSHOTS], ids=lambda path: path.name)
def test_format_2_dynamax_models_give_the_recorded_loo(tmp_path, directory):
    expected = json.loads((directory / "loaded.json").read_text())["dynamax"]["elpd"]
    original_path, resaved_path = directory / "dynamax.nc", tmp_path / "resaved.nc"
    sb.load(original_path).save(resaved_path)
    for path in (original_path, resaved_path):
        posterior = sb.load(path, model=observe_sensors, model_args=(EMISSIONS,))
        assert posterior.loo().elpd == pytest.approx(expected, rel=1e-9)
        with pytest.raises(ValueError, match=r"values of the model's \w+ differ"):
            sb.load(path, model=observe_sensors, model_args=(2 * EMISSIONS,))


@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: str(path.relative_to(DATA)))
def test_saving_an_old_file_writes_its_migrated_description(tmp_path, path):
    """The writer and the migrations spell out their keys independently, and must agree."""
    description, version = read_description(path)
    unchanged = copy.deepcopy(description)
    expected = migrate_description(description, version, None)
    assert description == unchanged
    posterior = sb.load(path)
    posterior.save(tmp_path / "resaved.nc")
    actual, actual_version = read_description(tmp_path / "resaved.nc")
    assert actual_version == 3
    # The earliest files omit the epoch, and some name their time zone in another way.
    ignored_keys = "epoch", "time_dtype", "dtype"
    assert remove_keys(actual, ignored_keys) == remove_keys(expected, ignored_keys)
    xr.testing.assert_equal(sb.load(tmp_path / "resaved.nc").groups, posterior.groups)


def test_format_3_has_the_recorded_keys(tmp_path):
    key_paths = set()
    for path in OLD_FILES:
        sb.load(path).save(tmp_path / "resaved.nc")
        key_paths |= list_key_paths(read_description(tmp_path / "resaved.nc")[0])
    key_paths = {path.replace("series_fits.", "fit.") for path in key_paths}
    assert sorted(key_paths) == (DATA / "format_3_keys.txt").read_text().split()


@pytest.mark.parametrize(
    ("kernel", "expected_type", "parameters", "settings"),
    [
        (sb.constant_kernel(2.0), "constant", {}, {}),
        (sb.cosine_kernel(2.0, "3 days"), "cosine", {"period": {"days": 3.0}}, {}),
        (sb.matern52_kernel(2.0, 3.0), "matern", {"length_scale": 3.0}, {"nu": 2.5}),
        (
            sb.rbf_kernel(2.0, [3.0, 4.0]),
            "rbf",
            {"length_scale": {"array": [3.0, 4.0]}},
            {"order": None},
        ),
        (
            sb.periodic_kernel(2.0, 3.0, 4.0, order=5),
            "periodic",
            {"length_scale": 3.0, "period": 4.0},
            {"order": 5},
        ),
        (
            sb.rational_quadratic_kernel(2.0, 3.0, 4.0),
            "rational_quadratic",
            {"length_scale": 3.0, "alpha": 4.0},
            {"order": None},
        ),
        (sb.sho_kernel(2.0, 3.0, 4.0), "sho", {"period": 3.0, "quality": 4.0}, {}),
        (sb.linear_kernel(2.0, origin=[1.0, 5.0]), "linear", {}, {"origin": [1.0, 5.0]}),
        (sb.integrated_brownian_kernel(2.0), "integrated_brownian", {}, {"origin": None}),
        (
            sb.brownian_kernel(2.0, origin=pd.Timestamp(7, unit="s").as_unit("us")),
            "brownian",
            {},
            {"origin": {"date": 7_000_000, "dtype": "datetime64[us]"}},
        ),
    ],
)
def test_kernels_have_the_recorded_keys(kernel, expected_type, parameters, settings):
    expected = {
        "type": expected_type,
        "name": None,
        "parameters": {"variance": 2.0} | parameters,
        "settings": settings,
    }
    assert encode_kernel(kernel) == expected
    assert repr(decode_kernel(expected)) == repr(kernel)


def test_kernels_have_the_recorded_display_names():
    """Snapshots of kernel functions, and the digests of version 0.1.0, contain these names."""
    classes = {key: x.cls for key, x in LEAF_KERNEL_KEYS.items() if "columns" not in x.fields}
    assert {key: cls().display_name for key, cls in classes.items()}.items() >= {
        "brownian": "Brownian",
        "constant": "Constant",
        "cosine": "Cosine",
        "integrated_brownian": "IntegratedBrownian",
        "linear": "Linear",
        "matern": "Matern-3/2",
        "periodic": "Periodic",
        "rational_quadratic": "RationalQuadratic",
        "rbf": "RBF",
        "sho": "SHO",
    }.items()


def test_composite_and_custom_kernels_have_the_recorded_keys():
    constant = sb.constant_kernel(2.0)
    kernel = constant + constant * Exponential(1.0, 3.0, power=1, name="own")
    custom_leaf = {
        "type": "custom",
        "label": "Exponential",
        "name": "own",
        "parameters": {"variance": 1.0, "length_scale": 3.0},
        "settings": {"power": 1},
    }
    product = {"type": "product", "name": None, "terms": [encode_kernel(constant), custom_leaf]}
    expected = {"type": "sum", "name": None, "terms": [encode_kernel(constant), product]}
    assert encode_kernel(kernel) == expected
    assert decode_kernel(expected) is None
    template = sb.constant_kernel() + sb.constant_kernel() * Exponential(power=1, name="own")
    assert repr(restore_kernel_parameters(template, expected)) == repr(kernel)
    with pytest.raises(ValueError, match="Pass the one that was fitted"):
        restore_kernel_parameters(constant + constant * Exponential(power=3, name="own"), expected)


@pytest.mark.parametrize(
    ("likelihood", "expected_type", "parameters"),
    [
        (sb.bernoulli_likelihood(), "bernoulli", {}),
        (sb.binomial_likelihood(3), "binomial", {}),
        (sb.negative_binomial_likelihood(4.0), "negative_binomial", {"concentration": 4.0}),
        (sb.poisson_likelihood(), "poisson", {}),
        (sb.student_t_likelihood(5.0), "student_t", {"df": 5.0}),
    ],
)
def test_likelihoods_have_the_recorded_keys(likelihood, expected_type, parameters):
    expected = {"type": expected_type, "parameters": parameters}
    assert encode_likelihood(likelihood) == expected
    decoded = decode_likelihood(expected, None)
    assert (type(decoded), decoded.parameters) == (type(likelihood), likelihood.parameters)


def test_priors_have_the_recorded_keys():
    shift = dist.transforms.AffineTransform(0.5, 1.0, dist.constraints.positive)
    prior = dist.TransformedDistribution(dist.HalfNormal(2.0), shift)
    affine = {"transform": "affine_transform", "arguments": {"loc": 0.5, "scale": 1.0}}
    expected = {
        "distribution": "transformed_distribution",
        "arguments": {
            "base_dist": {"distribution": "half_normal", "arguments": {"scale": 2.0}},
            "transforms": [affine | {"has_positive_domain": True}],
        },
    }
    assert encode_prior(prior) == expected
    assert_allclose(decode_value(expected).log_prob(1.7), prior.log_prob(1.7))
    with pytest.raises(ValueError, match="has the distribution 'print'"):
        decode_value({"distribution": "print", "arguments": {}})


def test_every_shipped_class_has_keys_for_all_its_fields():
    leaves = {cls for cls in list_shipped_classes(Kernel) if not issubclass(cls, Composite)}
    leaves = {cls for cls in leaves if cls.__name__ != "_Averaged"}  # It is internal to a solver.
    assert {keys.cls for keys in LEAF_KERNEL_KEYS.values()} == leaves
    for cls, fields in LEAF_KERNEL_KEYS.values():
        settings = {field.name for field in dataclasses.fields(cls) if field.metadata.get("static")}
        settings -= {"column_indices"}  # Binding to the data sets it.
        assert {"name", *fields.values()} == settings | get_declared_roles(cls).keys()
    assert {keys.cls for keys in LIKELIHOOD_KEYS.values()} == list_shipped_classes(Likelihood)
    for cls, fields in LIKELIHOOD_KEYS.values():
        assert set(fields.values()) == cls().parameters.keys()


@pytest.mark.parametrize(
    ("module", "table"), [(dist, DISTRIBUTION_KEYS), (dist.transforms, TRANSFORM_KEYS)]
)
def test_numpyro_has_every_listed_class_and_argument(module, table):
    for class_name, arguments in table.values():
        signature = inspect.signature(getattr(module, class_name).__init__)
        assert set(arguments.values()) <= signature.parameters.keys(), class_name


def test_a_directory_from_the_release_is_resumed_without_fitting(tmp_path):
    shutil.copytree(RELEASE / "dated_catalog", tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.iterdir()
    contents = path.read_bytes()
    posterior = CATALOG_CASE.fit(folder=tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == contents
    expected = json.loads((RELEASE / "loaded.json").read_text())["dated_catalog"]["prediction"]
    assert_allclose(CATALOG_CASE.predict(posterior), expected, rtol=1e-9)


def test_the_directory_digest_has_the_recorded_value(tmp_path):
    """If the digest changed, every finished fit in a user's directory would be fitted again."""
    for _ in range(2):
        CATALOG_CASE.fit(y=np.arange(16.0) % 3, folder=tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == ["a%2F1-530e1254833de97d.nc"]
    options = read_description(next(tmp_path.iterdir()))[0]["fit"]["options"]
    assert options.pop("seed")[0] == 3
    assert options == {"method": "map", "chains": 4, "draws": 1000, "solver": "auto"}
