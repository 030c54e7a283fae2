"""The options of a fit that are independent of the model and the data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ssgp_bayes.data.arrays import check_count

METHODS = ("auto", "smc", "nuts", "svi", "laplace", "map")

# Typical counts, from which the truncation controller decides whether to compile again.
_NUTS_GRADIENTS_PER_DRAW, _NUTS_WARMUP_STEPS = 8, 300
# For SMC it is the number of gradients that cost as much as its final population.
_GRADIENT_COUNTS = {"svi": 4000, "smc": 1000}


class FitOptions(NamedTuple):
    """The arguments of ``fit`` with the same names. A saved posterior stores them."""

    method: str
    chains: int
    draws: int
    solver: str
    seed: Any
    """An integer. With ``pooling="none"``, a list of it and a digest of the series' label."""
    progress: bool
    initial_values: Mapping[str, Any] = {}
    """They do not change the posterior, so they are not saved."""

    def validate(self) -> None:
        """Raise ``ValueError`` if the method or a count is not valid."""
        if self.method not in METHODS:
            known = ", ".join(map(repr, METHODS))
            raise ValueError(
                f"method is {self.method!r}, which is not known. Choose one of {known}."
            )
        check_count(self.chains, "chains", minimum=1)
        check_count(self.draws, "draws", minimum=1)
        check_count(self.seed, "seed", minimum=0)

    def extend_seed(self, key: int) -> list[int]:
        """Return the seed of a random stream that is independent of this fit's."""
        return [*(self.seed if isinstance(self.seed, list) else [self.seed]), key]

    @property
    def expected_gradient_count(self) -> int:
        """The approximate number of gradient evaluations after the mode search."""
        if self.method == "nuts":
            return _NUTS_GRADIENTS_PER_DRAW * self.chains * (self.draws + _NUTS_WARMUP_STEPS)
        return _GRADIENT_COUNTS.get(self.method, 0)
