"""The interface between a posterior and its model, which is ``fit``'s or the user's own."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ssgp_bayes.likelihoods.base import Likelihood
from ssgp_bayes.model.conditional import ConditionalProblem
from ssgp_bayes.model.dataset import Dataset, PaddedRows

Draw = Mapping[str, Any]
"""One value of each parameter, by site name."""
Orders = Mapping[str, int]
"""The order of each truncated kernel, by the prefix of its paths."""


class FittedModel(Protocol):
    """The members of ``ResolvedModel`` and ``UserModel`` that a posterior uses."""

    @property
    def likelihood(self) -> Likelihood | None:
        """The likelihood, or ``None`` if it is Gaussian."""

    @property
    def covariate_center(self) -> Any:
        """The covariates at which the prior of ``mean`` holds, or ``None`` without covariates."""

    @property
    def missing_code(self) -> str | None:
        """A description of any code that ``sample_priors`` needs and a saved file did not hold."""

    @property
    def per_series_sites(self) -> tuple[str, ...]:
        """The sites that the series does not share with the others in a pooled fit."""

    @property
    def fixed(self) -> Mapping[str, float]:
        """The noise, amplitude and constant mean that are numbers, by site."""

    @property
    def transform(self) -> str | None:
        """The transform of the user's ``y`` that the model describes."""

    @property
    def has_lag(self) -> bool:
        """Whether the problems may have a lag."""

    @property
    def runs_code(self) -> bool:
        """Whether building a problem runs a user's function, and so NumPyro's handlers."""

    def make_problem_builder(
        self, dataset: Dataset, rows: PaddedRows, orders: Orders, marginalize: bool
    ) -> Callable[[Draw], ConditionalProblem]:
        """Return a function from a draw to the Gaussian process on ``rows`` of ``dataset``.

        If ``marginalize`` is false, the mean and the coefficients come from the draw.

        Raises:
            CodeChangedError: If the user's code has changed since the fit.
        """

    def sample_priors(self, dataset: Dataset) -> None:
        """Run a NumPyro model whose sites are the posterior's variables for this series."""
