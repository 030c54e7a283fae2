"""The solver's input at one value of the parameters, and the per-row terms that it contains."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ssgp_bayes.data.arrays import FloatArray, is_traced, pad_with_last_row, to_host
from ssgp_bayes.latent.expectation_propagation import EPState
from ssgp_bayes.latent.pseudo_observations import LikelihoodData
from ssgp_bayes.model.linear_effects import LinearEffect
from ssgp_bayes.model.outputs import OutputCodes, OutputParameters
from ssgp_bayes.solvers.problem import PredictionTargets, Problem


class ConditionalProblem(NamedTuple):
    """The Gaussian process at one value of the parameters, on sorted and padded observed rows.

    Attributes:
        problem: The solver's input. If ``ep_state`` is set, it describes the pseudo-observations.
        y: The observations, or the pseudo-observations if ``ep_state`` is set. NaN is padding.
        noise: The noise standard deviation. It is 0 with outputs, whose noise is in the rows.
        mean: The mean without the covariates' effect and the outputs' offsets. It is a scalar, or
            has one value for each row of the dataset. A ``SeriesPosterior`` replaces it and
            ``mean_function`` with ``new_mean``.
        mean_function: The mean function with its sites set, or ``None``. Pass it to
            ``bind_outputs`` before calling it.
        effect: The covariates' effect, if the model has covariates.
        outputs: The per-output parameters, if the model has outputs.
        observed: The data of a non-Gaussian likelihood.
        new_mean: The value or derivative of ``mean`` at the prediction points, if there are any.
        ep_state: The result of expectation propagation, if it has been run.
        times: The time of each row of the dataset, if the times depend on the parameters. The
            problem's rows are then not sorted.
        noise_function: The ``NoiseFunction`` that multiplies the noise, if there is one. The
            problem's rows then hold all of the noise.
    """

    problem: Problem
    y: FloatArray
    noise: FloatArray
    mean: Any
    mean_function: Any = None
    effect: LinearEffect | None = None
    outputs: OutputParameters | None = None
    likelihood_data: LikelihoodData | None = None
    new_mean: FloatArray | None = None
    ep_state: EPState | None = None
    times: FloatArray | None = None
    noise_function: Any = None

    def attach_row_terms(
        self,
        targets: PredictionTargets,
        covariates: FloatArray | None,
        codes: OutputCodes | None,
        derivative: bool = False,
    ) -> tuple[PredictionTargets, Any]:
        """Return ``targets`` with their design and loading, and the covariates' known offset.

        A row with a NaN covariate gets a NaN offset, which affects no other row.
        """
        effect, outputs = to_host((self.effect, self.outputs))
        covariate_rows, codes = jax.tree.map(
            lambda x: pad_with_last_row(x, len(targets.x)), (covariates, codes)
        )
        offset, design, loading = compute_row_terms(
            effect, outputs, covariate_rows, codes, derivative
        )
        design = None if design is None else (jnp if is_traced(design) else np).nan_to_num(design)
        targets = targets._replace(design=design, loading=loading)
        return targets, 0.0 if offset is None or covariates is None else offset[: len(covariates)]


def compute_row_terms(
    effect: LinearEffect | None,
    outputs: OutputParameters | None,
    covariates: FloatArray | None,
    codes: OutputCodes | None,
    derivative: bool = False,
) -> tuple[FloatArray | None, FloatArray | None, FloatArray | None]:
    """Return each row's covariate offset, design and loading. An absent term is ``None``.

    The data rows and the prediction targets both get these terms from this function.
    """
    offset = design = loading = None
    if effect is not None and covariates is not None:
        offset, design = effect.compute_offset(covariates), effect.compute_design(covariates)
    if outputs is not None and codes is not None:
        # The derivative of an output's offset is 0, and the code −1 selects no output.
        design = outputs.build_design(np.full_like(codes, -1) if derivative else codes, design)
        loading = (jnp if is_traced(outputs, codes) else np).asarray(outputs.amplitude)[codes]
    return offset, design, loading
