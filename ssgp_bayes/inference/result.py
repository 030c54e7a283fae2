"""The draws that every inference method returns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ssgp_bayes.posterior.evidence import LogEstimate

Variables = dict[str, np.ndarray]
"""The values of the model's sites in their constrained units, by site name."""


class InferenceResult(NamedTuple):
    """Draws in unconstrained coordinates, with the method's description and warnings."""

    z: Float[np.ndarray, "chain draw dimension"]
    description: str
    statistics: dict[str, np.ndarray] | None = None
    """The sampler statistics, of shape ``(chain, draw)``, under ArviZ's names."""
    warnings: tuple[str, ...] = ()
    modes: Int[np.ndarray, "chain draw"] | None = None
    """The index of each draw's mode, if there are several. Mode 0 has the highest weight."""
    evidence: LogEstimate | None = None
    """The integral of the sampled density, if the method estimates it."""

    def scale_evidence(self, ratio: LogEstimate | None) -> InferenceResult:
        """Multiply the evidence by ``ratio``. If that is ``None``, the evidence is unknown."""
        return self._replace(evidence=ratio and self.evidence and self.evidence.multiply(ratio))

    def with_warning(self, warning: str) -> InferenceResult:
        return self._replace(warnings=(*self.warnings, warning))


def mix_results(
    results: list[InferenceResult], weights: np.ndarray, draw_count: int, rng: np.random.Generator
) -> InferenceResult:
    """Combine one result per mode. Each chain has them in proportion to ``weights``, shuffled."""
    order = np.argsort(-weights)
    results, cumulative_weights = [results[i] for i in order], np.cumsum(weights[order])[:-1]
    chain_count = len(results[0].z)
    uniforms = (np.arange(draw_count) + rng.random((chain_count, 1))) / draw_count
    mode_indices = rng.permuted(np.searchsorted(cumulative_weights, uniforms), axis=1)

    def mix_arrays(arrays: list[np.ndarray]) -> np.ndarray:
        mixed = np.empty((chain_count, draw_count, *arrays[0].shape[2:]), arrays[0].dtype)
        for chain, mode_index in np.ndindex(chain_count, len(results)):
            is_selected, source = mode_indices[chain] == mode_index, arrays[mode_index][chain]
            count = is_selected.sum()
            mixed[chain, is_selected] = source[np.arange(count) * len(source) // (count or 1)]
        return mixed

    statistics_by_mode = [result.statistics or {} for result in results]
    statistics = {
        name: mix_arrays([mode_statistics[name] for mode_statistics in statistics_by_mode])
        for name in statistics_by_mode[0]
    }
    return InferenceResult(
        mix_arrays([result.z for result in results]),
        f"{results[0].description}; {len(results)} modes, fitted separately and weighted",
        statistics | {"mode": mode_indices} if statistics else None,
        tuple(dict.fromkeys(warning for result in results for warning in result.warnings)),
        mode_indices,
    )
