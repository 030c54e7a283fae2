"""The interface between a state-space model and the filter drivers."""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, PyTree

from ssgp_bayes.kalman import scan
from ssgp_bayes.kalman.backends import ScanConfig
from ssgp_bayes.kalman.linear_terms import MixingMatrix, Shift
from ssgp_bayes.kalman.scan import RowBlocks, RowTree
from ssgp_bayes.kalman.steps import Adjoint, FilterState
from ssgp_bayes.statespace.matrix import Matrix


class ColumnTransform(NamedTuple):
    """A linear map of the data columns, from ``[y, X]`` to ``[y − X shift, X] mixing``."""

    shift: Shift
    mixing: Matrix | None = None
    """``None`` means the identity."""

    @classmethod
    def from_mixing_matrix(
        cls, shift: Shift, mixing: MixingMatrix, column_sizes: tuple[int, ...]
    ) -> ColumnTransform:
        if not shift.size:
            return cls(shift)
        return cls(shift, Matrix.from_array(mixing, column_sizes, column_sizes))

    def mix_columns(self, matrix: Matrix, use_blas: bool = False) -> Matrix:
        return matrix if self.mixing is None else matrix.matmul(self.mixing, use_blas=use_blas)

    def mix_state(self, state: FilterState) -> FilterState:
        return state._replace(m=self.mix_columns(state.m))


class FilterableModel(eqx.Module):
    """A pytree of the parameters that all rows share, with the operations on one row.

    A row is one transition and one or more scalar measurement updates. The model defines the
    pytree of its rows, and the *step* that it builds from each row. The drivers own the blocks,
    the checkpoints and the sums.
    """

    @property
    @abstractmethod
    def state_sizes(self) -> tuple[int, ...]:
        """The sizes of the ``Matrix`` blocks that partition the state."""

    @property
    @abstractmethod
    def column_sizes(self) -> tuple[int, ...]:
        """The sizes of the blocks that partition the data columns. The first holds only ``y``."""

    @property
    def coefficient_count(self) -> int:
        """The number of regression columns, which follow ``y``."""
        return sum(self.column_sizes) - 1

    @property
    def supports_forward_mode(self) -> bool:
        """Whether ``gradients.differentiate_forward`` may be used for this model."""
        return False

    def get_column_scales(self) -> tuple[Array, ...]:
        """Return the leaves that multiply the leading regression columns, in column order."""
        return ()

    def get_variance_leaves(self, rows: Any) -> tuple[Any, ...]:
        """Return two leaves whose joint scaling scales the covariance of the data, or ``()``."""
        return ()

    @abstractmethod
    def choose_scan_config(
        self, rows: RowTree, *, parallel: bool, forward_only: bool, uses_blas: bool = False
    ) -> ScanConfig:
        """Choose the block length and the fusion scope. See ``backends.choose_scan_config``."""

    @abstractmethod
    def compute_initial_moments(self) -> FilterState:
        """Return the prior mean and covariance of the state. Zero blocks may be absent."""

    @abstractmethod
    def build_padding_row(self, last_row: Any) -> Any:
        """Return a row whose transition leaves the state unchanged.

        Every leaf of ``last_row`` and of the result is a scalar, which is broadcast. The drivers
        treat the observation of a padding row as missing.
        """

    @abstractmethod
    def build_block_steps(self, block: RowBlocks, transform: ColumnTransform) -> Any:
        """Build the steps of one block, stacked along a leading axis.

        The result has an attribute ``observed``, with one element for each update. It is 0 where
        the observation is missing or the row is padding, and 1 elsewhere.
        """

    @abstractmethod
    def advance_state(
        self, config: ScanConfig, state: FilterState, step: Any
    ) -> tuple[FilterState, Any]:
        """Filter one row, and return the next state and a cache for ``propagate_backward``.

        The cache has an attribute ``update``: the row's ``MeasurementUpdate``, with a leading
        axis if there are several.
        """

    @abstractmethod
    def propagate_backward(
        self, config: ScanConfig, adjoint: Adjoint, step: Any, cache: Any
    ) -> tuple[Adjoint, Any]:
        """Given the adjoint after one row, return the adjoint before it and its smoother terms."""

    @abstractmethod
    def differentiate_rows(
        self,
        config: ScanConfig,
        blocks: RowBlocks,
        transform: ColumnTransform,
        checkpoints: FilterState,
        differentiable_mask: PyTree[bool],
    ) -> tuple[Adjoint, PyTree, PyTree[Float[Array, "blocks length ..."]]]:
        """Call ``run_backward_pass`` with the callbacks that compute the gradient.

        Return the adjoint of the initial state, the gradient with respect to the model apart from
        the initial state's contribution, and the gradient with respect to the rows. The gradients
        are ``None`` where ``differentiable_mask``, a mask of ``(model, rows)``, is False.
        """

    def build_initial_state(self) -> FilterState:
        """Return the prior state with every block present, as a loop carry requires."""
        m, P = self.compute_initial_moments()
        sizes = self.state_sizes
        return FilterState(m.fill_blocks(sizes, self.column_sizes), P.fill_blocks(sizes, sizes))

    def split_rows(self, rows: RowTree, config: ScanConfig) -> RowBlocks:
        return scan.split_rows(rows, config, self.build_padding_row(scan.get_last_values(rows)))
