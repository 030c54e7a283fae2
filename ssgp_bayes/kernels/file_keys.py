"""The keys under which a saved file holds each kernel of this package.

A key never changes once it is released. If a class or a field is renamed, only its side of the
table changes. A kernel that is not listed is saved like a user's class.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ssgp_bayes.kernels.base import Composite, Product, Sum
from ssgp_bayes.kernels.brownian import Brownian, IntegratedBrownian
from ssgp_bayes.kernels.carma import CARMA
from ssgp_bayes.kernels.changepoint import Changepoint, Switch
from ssgp_bayes.kernels.columns import Categorical, ColumnLinear
from ssgp_bayes.kernels.constant import Constant
from ssgp_bayes.kernels.cosine import Cosine
from ssgp_bayes.kernels.linear import Linear
from ssgp_bayes.kernels.matern import Matern, SpatialMatern
from ssgp_bayes.kernels.multi_output import MultiOutput, OutputLoadings
from ssgp_bayes.kernels.periodic import Periodic
from ssgp_bayes.kernels.rational_quadratic import RationalQuadratic, SpatialRationalQuadratic
from ssgp_bayes.kernels.rbf import RBF, SpatialRBF
from ssgp_bayes.kernels.rotation import Rotation
from ssgp_bayes.kernels.seasonal import Seasonal
from ssgp_bayes.kernels.sho import SHO
from ssgp_bayes.kernels.spectral_mixture import SpectralPeak
from ssgp_bayes.kernels.structural import Structural


class ClassKeys(NamedTuple):
    """A class, and the name of the field that each of its file keys holds."""

    cls: type
    fields: Mapping[str, str]


def define_keys(cls: type, *keys: str, **renamed_fields: str) -> ClassKeys:
    """Map each of ``keys`` to the field of that name, and each keyword to the field it names."""
    return ClassKeys(cls, {key: key for key in keys} | renamed_fields)


COMPOSITE_KERNEL_KEYS: Mapping[str, type[Composite]] = {
    "sum": Sum,
    "product": Product,
    "multi_output": MultiOutput,
    "changepoint": Changepoint,
}

LEAF_KERNEL_KEYS: Mapping[str, ClassKeys] = {
    "brownian": define_keys(Brownian, "variance", "origin"),
    "carma": define_keys(CARMA, "p", "q"),
    "categorical": define_keys(Categorical, "variance", "columns"),
    "column_linear": define_keys(ColumnLinear, "variance", "columns"),
    "constant": define_keys(Constant, "variance"),
    "cosine": define_keys(Cosine, "variance", "period"),
    "integrated_brownian": define_keys(IntegratedBrownian, "variance", "origin"),
    "linear": define_keys(Linear, "variance", "origin"),
    "loadings": define_keys(OutputLoadings, "labels", "has_derivative"),
    "matern": define_keys(Matern, "variance", "length_scale", "nu"),
    "periodic": define_keys(Periodic, "variance", "length_scale", "period", "order"),
    "rational_quadratic": define_keys(
        RationalQuadratic, "variance", "length_scale", "alpha", "order"
    ),
    "rbf": define_keys(RBF, "variance", "length_scale", "order"),
    "rotation": define_keys(
        Rotation, "variance", "period", "quality", "quality_difference", "fraction"
    ),
    "seasonal": define_keys(
        Seasonal, "variance", "length_scale", "smoothness", "period", "harmonic_count"
    ),
    "spatial_matern": define_keys(SpatialMatern, "variance", "length_scale", "nu", "columns"),
    "spatial_rational_quadratic": define_keys(
        SpatialRationalQuadratic, "variance", "length_scale", "alpha", "columns"
    ),
    "spatial_rbf": define_keys(SpatialRBF, "variance", "length_scale", "columns"),
    "spectral_peak": define_keys(SpectralPeak, "variance", "period", "length_scale", "nu"),
    "switch": define_keys(Switch, "location", "width", "origin"),
    "structural": define_keys(Structural, "periods"),
    "sho": define_keys(SHO, "variance", "period", "quality"),
}
