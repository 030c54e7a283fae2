"""The keys under which a saved file holds each likelihood of this package.

A key never changes once it is released. An unlisted likelihood is saved like a user's class.
"""

from collections.abc import Mapping

from ssgp_bayes.kernels.file_keys import ClassKeys, define_keys
from ssgp_bayes.likelihoods.binomial import Bernoulli, Binomial
from ssgp_bayes.likelihoods.counts import NegativeBinomial, Poisson
from ssgp_bayes.likelihoods.student_t import StudentT

LIKELIHOOD_KEYS: Mapping[str, ClassKeys] = {
    "bernoulli": define_keys(Bernoulli),
    "binomial": define_keys(Binomial),
    "negative_binomial": define_keys(NegativeBinomial, "concentration"),
    "poisson": define_keys(Poisson),
    "student_t": define_keys(StudentT, "df"),
}
