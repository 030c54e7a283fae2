"""The kernel algebra: the ``Kernel`` base class, with its sums and products.

A kernel expression is a tree, whose leaves are the kernels that are neither sums nor products. The
path of a parameter is the prefix of its leaf, such as ``"kernel2."``, followed by its field name.

``Kernel.__add__`` and ``__mul__`` construct subclasses of ``Kernel``, so these share its module.
"""

import dataclasses
import math
import operator
import textwrap
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from ssgp_bayes.data.arrays import is_traced
from ssgp_bayes.data.durations import Duration
from ssgp_bayes.data.inputs import OUTPUT_COLUMN, Inputs
from ssgp_bayes.data.times import Times
from ssgp_bayes.kernels.fields import get_declared_roles
from ssgp_bayes.kernels.parameters import (
    BATCH_HINT,
    VARIANCE,
    Parameter,
    Role,
    check_shape,
    format_value,
    get_parameter_shape,
    is_prior,
    read_parameter,
    to_numeric_value,
)
from ssgp_bayes.kernels.user_code import refresh_kernel
from ssgp_bayes.statespace.model import StateSpace

Points = Float[Array, "_ dimensions"]
Covariance = Float[Array, "rows columns"]
ScaleStatus = Literal["prior", "omitted", "fixed"]

MAX_NESTING_DEPTH, MAX_LEAF_COUNT = 32, 200

_NUMPY_SCALAR_TYPES = np.float64, np.float32, np.int64, np.int32, np.str_


class Locations(NamedTuple):
    """The times of several rows, and their further inputs if the kernel reads any."""

    x: Points
    inputs: Float[Array, "_ columns"] | None = None


class TimeExtent(NamedTuple):
    """The time intervals over which the variance of a nonstationary kernel is measured."""

    span: float
    """The time range of the data. It applies to a linear trend."""
    window: float
    """A subinterval of ``span``, over which a random walk should match the variance of the data."""


class Kernel(eqx.Module):
    """A covariance function: a formula and, optionally, a state-space form.

    When ``covariance`` and ``state_space`` are called, every parameter is a number.

    Example:
        >>> class Triangle(sb.custom.Kernel):
        ...     variance: float = sb.custom.parameter(sb.custom.VARIANCE)
        ...     width: float = sb.custom.parameter(sb.custom.LENGTH)
        ...
        ...     def covariance(self, x, y):
        ...         return self.variance * jnp.maximum(0, 1 - jnp.abs(x - y.T) / self.width)
        >>> print(sb.evaluate_kernel(Triangle(3.0, 2.0), [0.0], [0.0, 1.0, 2.0]))
        [[3.  1.5 0. ]]
    """

    name: str | None = eqx.field(default=None, static=True, kw_only=True)

    has_own_prefix: ClassVar[bool] = True
    """False for a leaf whose paths have the prefix of another leaf."""

    # Equinox would wrap each method in a pytree, and so flatten the kernel at every call.
    __getattribute__ = object.__getattribute__

    def __post_init__(self) -> None:
        self.check_name()
        # Equinox warns about a NumPy value in a static field.
        for declaration in dataclasses.fields(self):
            if (
                declaration.metadata.get("static")
                and type(value := getattr(self, declaration.name)) in _NUMPY_SCALAR_TYPES
            ):
                setattr(self, declaration.name, value.item())
        prefix = self.resolve_prefix("")
        for field, role in self.get_roles().items():
            value = read_parameter(getattr(self, field), role, prefix + field, allow_batch=True)
            setattr(self, field, value)

    def check_name(self) -> None:
        name = self.name
        if name is not None and (not isinstance(name, str) or not name or set(name) & {".", "/"}):
            raise ValueError(
                f"name is {name!r}, but it is the first component of parameter paths, so it must "
                "be a non-empty string without '.' or '/'. Choose another name."
            )

    @abstractmethod
    def covariance(self, x: Points, y: Points) -> Covariance:
        """Return the matrix ``k(x_i, y_j)``, for inputs of shape ``(rows, dimensions)``."""

    def evaluate(self, left: Locations, right: Locations) -> Covariance:
        """Return ``covariance`` at the coordinates that this kernel reads."""
        return self.covariance(left.x, right.x)

    def state_space(self) -> StateSpace | None:
        """Return the state-space form of this kernel over time, or ``None`` if it has none."""
        return None

    def evaluate_state_space_formulas(self, x: Points) -> dict[str, Any]:
        """Evaluate each user-implemented method of the state-space form, at sorted inputs ``x``."""
        return {}

    def evaluate_basis(self, x: Points) -> Float[Array, "_ functions"] | None:
        """Return ``B`` if the covariance is ``variance · B Bᵀ``, and otherwise ``None``.

        A solver can marginalize the coefficients of ``B`` without losing precision to a very large
        ``variance``.
        """
        return None

    @property
    def differentiable(self) -> bool:
        """Whether the derivative of the process can be predicted. Set it on your class if so."""
        return False

    @property
    def display_name(self) -> str:
        return type(self).__name__

    def diagnose_parameters(self, inferred: Collection[str]) -> list[str]:
        """Return diagnostics for fitted values that invalidate a parameter's interpretation.

        ``inferred`` lists the fields of this leaf that were not fixed.
        """
        return []

    def list_exchangeable_fields(self) -> list[list[str]]:
        """Return each group of omitted time scales whose order has no effect on this leaf."""
        return []

    def format_label(self, prefix: str) -> str:
        """Return the text that identifies this leaf, with path ``prefix``, in messages."""
        return f"{prefix[:-1]} ({self.display_name})" if prefix else self.display_name

    @classmethod
    def get_roles(cls) -> dict[str, Role]:
        """Return the role of each parameter, keyed by field name."""
        return get_declared_roles(cls)

    def replace(self, **changes: Any) -> Kernel:
        """Return a copy with the fields in ``changes`` replaced."""
        return dataclasses.replace(self, **changes)

    # Tree traversal.

    def iter_leaves(self) -> Iterator[tuple[str, Kernel]]:
        """Yield ``(prefix, leaf)`` for each leaf, depth first."""
        return ((prefix, leaf) for prefix, leaf, _ in self.iter_leaves_with_cofactors())

    def map_leaves(self, transform: Callable[[str, Kernel], Kernel], prefix: str = "") -> Kernel:
        """Return the expression with each leaf replaced by ``transform(prefix, leaf)``."""
        return transform(self.resolve_prefix(prefix), self)

    def iter_leaves_with_cofactors(
        self, prefix: str = ""
    ) -> Iterator[tuple[str, Kernel, tuple[Kernel, ...]]]:
        """Yield ``(prefix, leaf, cofactors)``, where the cofactors multiply the leaf."""
        yield self.resolve_prefix(prefix), self, ()

    def fold_tree(
        self, evaluate_leaf: Callable[[Kernel], Any], merge: Callable[[Any, list[Any]], Any]
    ) -> Any:
        """Reduce the expression bottom-up, starting from ``evaluate_leaf(leaf)``.

        At a sum or product, ``merge`` receives ``operator.add`` or ``operator.mul``, and the values
        of the terms.
        """
        return evaluate_leaf(self)

    def iter_sibling_groups(self, prefix: str = "") -> Iterator[list[tuple[str, Kernel]]]:
        """Yield the ``(inherited prefix, term)`` pairs of each sum or product."""
        return iter(())

    def resolve_prefix(self, inherited: str) -> str:
        """Return the path prefix of this kernel: its name if it has one, or else ``inherited``."""
        return f"{self.name}." if self.name else inherited

    def collect_names(self) -> list[str]:
        """Return every ``name`` in the expression, depth first."""
        return [self.name] if self.name else []

    def get_summands(self) -> dict[str, Kernel]:
        """Return the terms of the outermost sum, keyed by component name."""
        return {self.term_name or "kernel": self}

    @property
    def term_name(self) -> str | None:
        """The component name of this kernel as a term of a sum, or ``None`` if it is unnamed."""
        return self.name

    # Binding to data.

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns of the inputs that this leaf reads."""
        return ()

    def bind_to_inputs(self, prefix: str, inputs: Inputs | None) -> Kernel:
        """Return this leaf with what it needs to know about ``input_columns`` in the data."""
        return self

    def check_inputs(self, prefix: str, dimension_count: int) -> None:
        """Raise ``ValueError`` if a parameter is batched or does not match ``dimension_count``."""
        for field, role in self.get_roles().items():
            value = getattr(self, field)
            check_shape(value, role, prefix + field)
            count = role.entry_count or dimension_count
            if (shape := get_parameter_shape(value)) not in [(), (count,)]:
                raise ValueError(
                    f"{prefix}{field} has {shape[0]} entries, but the inputs have "
                    f"{count} dimension(s). Give a single number, or one for each "
                    f"dimension. {BATCH_HINT}"
                )

    def bind_to_time_axis(self, prefix: str, times: Times) -> Kernel:
        """Validate this leaf, and convert its durations to the unit of ``times.values``."""
        self.check_inputs(prefix, times.dimension_count)
        refresh_kernel(self, times.dimension_count)
        converted = {
            field: times.convert_duration(value, prefix + field)
            for field in self.get_roles()
            if isinstance(value := getattr(self, field), Duration) and times.dates is None
        }
        leaf = self.replace(**converted) if converted else self
        return leaf.bind_to_inputs(prefix, times.inputs)

    def with_default_origin(self, first_time: Any) -> Kernel:
        """Return this leaf with ``origin=first_time``, if it has an ``origin`` that is omitted."""
        return self

    def with_numeric_parameters(self, prefix: str) -> Kernel:
        """Return this leaf with every parameter as an array. An omitted parameter becomes 1."""
        values = {
            field: to_numeric_value(getattr(self, field), role, prefix + field, default=1.0)
            for field, role in self.get_roles().items()
        }
        return self.replace(**values)

    # The overall scale. In a product, the variance of only one factor is identifiable.

    @property
    def scale_status(self) -> ScaleStatus:
        """Whether the variance that scales this kernel has a prior, is omitted or is fixed."""
        variance = self._get_variance()
        return "omitted" if variance is None else "prior" if is_prior(variance) else "fixed"

    def fix_redundant_variances(self, is_redundant: bool = False) -> Kernel:
        """Fix at 1 each omitted variance that a product makes unidentifiable.

        ``is_redundant`` is true if another factor provides the overall scale of this kernel.
        """
        return self._fill_variance(1.0) if is_redundant else self

    def compute_variance_factor(self, extent: TimeExtent) -> float:
        """Return the typical variance of a sample path over ``extent``, if ``variance`` is 1."""
        return 1.0

    def compute_leading_variance(self, extent: TimeExtent) -> float:
        """Return the typical variance of the leading term. An unknown ``variance`` counts as 1."""
        variance = self._get_variance()
        # A batched variance is rejected by bind_to_time_axis, which may run after this method.
        is_known = (
            self.scale_status == "fixed" and not is_traced(variance) and not np.ndim(variance)
        )
        return self.compute_variance_factor(extent) * (float(variance) if is_known else 1.0)

    def fill_omitted_variances(self, target: float, extent: TimeExtent) -> Kernel:
        """Set each omitted variance so that its summand has the typical variance ``target``."""
        return self._fill_variance(target / self.compute_variance_factor(extent))

    def _get_variance_field(self) -> str | None:
        return next((field for field, role in self.get_roles().items() if role == VARIANCE), None)

    def _get_variance(self) -> Parameter:
        field = self._get_variance_field()
        return getattr(self, field) if field else 1.0

    def _fill_variance(self, value: float) -> Kernel:
        field = self._get_variance_field()
        return self.replace(**{field: value}) if field and self.scale_status == "omitted" else self

    # Algebra and printing.

    def __add__(self, other: Kernel) -> Kernel:
        return Sum.from_operands(self, other)

    def __mul__(self, other: Kernel) -> Kernel:
        return Product.from_operands(self, other)

    def __radd__(self, other: Any) -> Kernel:
        return self if isinstance(other, int) and other == 0 else self + other  # For sum([...]).

    def __rmul__(self, other: Any) -> Kernel:
        return self * other

    def get_displayed_settings(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, with ``name`` last."""
        fields = [field for field in dataclasses.fields(self) if field.metadata.get("static")]
        return {
            field.name: getattr(self, field.name)
            for field in fields[1:] + fields[:1]
            if getattr(self, field.name) != field.default
        }

    def __repr__(self) -> str:
        values = {field: getattr(self, field) for field in self.get_roles()}
        parts = [f"{field}={format_value(1 if x is None else x)}" for field, x in values.items()]
        parts += [f"{field}={value!r}" for field, value in self.get_displayed_settings().items()]
        return f"{self.display_name}({', '.join(parts)})"


class TemporalKernel(Kernel):
    """A kernel that is defined only on one-dimensional inputs."""

    def check_inputs(self, prefix: str, dimension_count: int) -> None:
        if dimension_count != 1:
            raise ValueError(
                f"The inputs have {dimension_count} dimensions, but {self.display_name} is defined "
                "on one. Give one column, or choose a kernel such as RBF or Matérn."
            )
        super().check_inputs(prefix, dimension_count)


class Composite(Kernel):
    """A kernel that combines ``terms`` with the binary operator ``combine``."""

    terms: tuple[Kernel, ...]
    combine: ClassVar[Callable[[Any, Any], Any]]

    def __check_init__(self) -> None:
        if not self.terms:
            raise ValueError(f"{self.display_name} has no term. Give it at least one kernel.")
        for position, term in enumerate(self.terms, start=1):
            require_kernel(term, f"Term {position} of {self.display_name}")
        leaf_count = self.fold_tree(lambda leaf: 1, lambda _, counts: sum(counts))
        depth = self.fold_tree(lambda leaf: 0, lambda _, depths: 1 + max(depths))
        if leaf_count > MAX_LEAF_COUNT or depth > MAX_NESTING_DEPTH:
            raise ValueError(
                f"The kernel has {leaf_count} leaves and nesting depth {depth}, and the limits are "
                f"{MAX_LEAF_COUNT} and {MAX_NESTING_DEPTH}. Flatten a nested sum with sum(terms), "
                "and replace many harmonics with one periodic kernel."
            )
        # A name such as "kernel1" can also collide with a positional prefix.
        prefixes = [prefix[:-1] for prefix, leaf in self.iter_leaves() if leaf.has_own_prefix]
        for name, count in (Counter(self.collect_names()) | Counter(prefixes)).items():
            if count > 1:
                raise ValueError(
                    f"name {name!r} is repeated, so two terms of the kernel would have the same "
                    "parameter paths. Give each term a unique name."
                )

    @classmethod
    def from_operands(cls, *operands: Kernel) -> Kernel:
        """Combine ``operands``, flattening each that is an unnamed instance of this class."""
        terms: list[Kernel] = []
        for operand in operands:
            terms += operand.terms if type(operand) is cls and not operand.name else [operand]
        return cls(tuple(terms))

    def covariance(self, x: Points, y: Points) -> Covariance:
        return reduce(type(self).combine, (term.covariance(x, y) for term in self.terms))

    def evaluate(self, left: Locations, right: Locations) -> Covariance:
        return reduce(type(self).combine, (term.evaluate(left, right) for term in self.terms))

    def state_space(self) -> StateSpace | None:
        forms = [term.state_space() for term in self.terms]
        return None if any(form is None for form in forms) else reduce(type(self).combine, forms)

    @property
    def display_name(self) -> str:
        return f"{type(self).__name__}Kernel"

    def iter_leaves_with_cofactors(
        self, prefix: str = ""
    ) -> Iterator[tuple[str, Kernel, tuple[Kernel, ...]]]:
        for index, (inherited, term) in enumerate(self._iter_children(prefix)):
            for leaf_prefix, leaf, cofactors in term.iter_leaves_with_cofactors(inherited):
                yield leaf_prefix, leaf, cofactors + self._get_cofactors(index)

    def map_leaves(self, transform: Callable[[str, Kernel], Kernel], prefix: str = "") -> Kernel:
        return self._with_terms(
            term.map_leaves(transform, inherited) for inherited, term in self._iter_children(prefix)
        )

    def fold_tree(
        self, evaluate_leaf: Callable[[Kernel], Any], merge: Callable[[Any, list[Any]], Any]
    ) -> Any:
        return merge(
            type(self).combine, [term.fold_tree(evaluate_leaf, merge) for term in self.terms]
        )

    def iter_sibling_groups(self, prefix: str = "") -> Iterator[list[tuple[str, Kernel]]]:
        yield (children := list(self._iter_children(prefix)))
        for inherited, term in children:
            yield from term.iter_sibling_groups(inherited)

    def collect_names(self) -> list[str]:
        return super().collect_names() + [
            name for term in self.terms for name in term.collect_names()
        ]

    def __repr__(self) -> str:
        lines = [repr(term) for term in self.terms]
        if self.name:
            lines.append(f"name={self.name!r}")
        return f"{self.display_name}(\n" + textwrap.indent("\n".join(lines), "  ") + "\n)"

    def _iter_children(self, prefix: str) -> Iterator[tuple[str, Kernel]]:
        for position, term in enumerate(self.terms, start=1):
            yield f"{self.resolve_prefix(prefix)}kernel{position}.", term

    def _get_cofactors(self, index: int) -> tuple[Kernel, ...]:
        return ()

    def _with_terms(self, terms: Iterable[Kernel]) -> Kernel:
        return self.replace(terms=tuple(terms))


class Sum(Composite):
    """A sum of kernels. As a factor of a product, its scale is the scale of its first term."""

    combine = operator.add

    def get_summands(self) -> dict[str, Kernel]:
        named = {x.term_name or f"kernel{i}": x for i, x in enumerate(self.terms, start=1)}
        # A name such as "kernel2" equals the default name of another term.
        if len(named) < len(self.terms):
            return {f"kernel{i}": term for i, term in enumerate(self.terms, start=1)}
        return named

    @property
    def scale_status(self) -> ScaleStatus:
        return self.terms[0].scale_status

    def fix_redundant_variances(self, is_redundant: bool = False) -> Kernel:
        return self._with_terms(
            term.fix_redundant_variances(is_redundant and i == 0)
            for i, term in enumerate(self.terms)
        )

    def compute_leading_variance(self, extent: TimeExtent) -> float:
        return self.terms[0].compute_leading_variance(extent)

    def fill_omitted_variances(self, target: float, extent: TimeExtent) -> Kernel:
        return self._with_terms(term.fill_omitted_variances(target, extent) for term in self.terms)


class Product(Composite):
    """A product of kernels.

    Its free scale is the variance of the first factor that has a prior on it, or else the first
    omitted variance.
    """

    combine = operator.mul

    @property
    def term_name(self) -> str | None:
        """The name of the product or, if it is unnamed, of its first named factor."""
        return self.name or next(filter(None, (term.term_name for term in self.terms)), None)

    @property
    def scale_status(self) -> ScaleStatus:
        scales = {term.scale_status for term in self.terms}
        return "prior" if "prior" in scales else "omitted" if "omitted" in scales else "fixed"

    def fix_redundant_variances(self, is_redundant: bool = False) -> Kernel:
        free_index = None if is_redundant else self._find_free_factor_index()
        return self._with_terms(
            term.fix_redundant_variances(i != free_index) for i, term in enumerate(self.terms)
        )

    def compute_leading_variance(self, extent: TimeExtent) -> float:
        return math.prod(term.compute_leading_variance(extent) for term in self.terms)

    def fill_omitted_variances(self, target: float, extent: TimeExtent) -> Kernel:
        targets = [term.compute_leading_variance(extent) or 1.0 for term in self.terms]
        free_index = self._find_free_factor_index()
        targets[free_index] *= target / math.prod(targets)
        return self._with_terms(
            term.fill_omitted_variances(term_target, extent)
            for term, term_target in zip(self.terms, targets, strict=True)
        )

    def _get_cofactors(self, index: int) -> tuple[Kernel, ...]:
        return self.terms[:index] + self.terms[index + 1 :]

    def _find_free_factor_index(self) -> int:
        return [term.scale_status for term in self.terms].index(self.scale_status)


def require_kernel(kernel: Any, name: str = "kernel") -> Kernel:
    """Return ``kernel``, or raise ``TypeError`` if it is not a ``Kernel``."""
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{name} is of type {type(kernel).__name__}, not a kernel. Build one with a function "
            "such as sb.matern32_kernel(), and scale it through its variance."
        )
    return kernel


def to_numeric_kernel(kernel: Kernel) -> Kernel:
    """Return ``kernel`` with every parameter as an array. Raise ``TypeError`` for a prior."""
    return require_kernel(kernel).map_leaves(
        lambda prefix, leaf: leaf.with_numeric_parameters(prefix)
    )


def list_input_columns(kernel: Kernel, has_lag: bool = False) -> list[str]:
    """Return the columns that ``kernel`` and any lag read, with that of the outputs first."""
    names = [name for _, leaf in kernel.iter_leaves() for name in leaf.input_columns]
    has_outputs = has_lag or OUTPUT_COLUMN in names
    return list(dict.fromkeys([OUTPUT_COLUMN, *names] if has_outputs else names))


def bind_kernel_to_inputs(kernel: Kernel, inputs: Inputs | None) -> Kernel:
    """Bind each leaf that reads ``inputs``. It may have been bound to other rows."""
    if inputs is None:
        return kernel
    return kernel.map_leaves(lambda prefix, leaf: leaf.bind_to_inputs(prefix, inputs))


def bind_kernel_to_time_axis(kernel: Kernel, times: Times) -> Kernel:
    """Validate each leaf against ``times``, and convert its durations and its origin."""
    return require_kernel(kernel).map_leaves(
        lambda prefix, leaf: leaf.bind_to_time_axis(prefix, times)
    )
