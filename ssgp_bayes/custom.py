"""Base classes and field declarations for user-defined kernels and likelihoods.

A subclass of :class:`Kernel` that implements ``covariance`` runs on the dense solver. A subclass of
:class:`MarkovKernel` runs on every solver. Declare each parameter with ``parameter(role)``: the
role sets its range, its unit and its default prior.

A subclass of :class:`Likelihood` that implements ``distribution`` and ``guess`` can be passed to
``fit``.
"""

from ssgp_bayes.kernels.base import Kernel
from ssgp_bayes.kernels.fields import parameter, setting
from ssgp_bayes.kernels.markov import MarkovKernel
from ssgp_bayes.kernels.parameters import LENGTH, PERIOD, QUALITY, SHAPE, VARIANCE, Role
from ssgp_bayes.likelihoods.base import Likelihood

__all__ = [
    "LENGTH",
    "PERIOD",
    "QUALITY",
    "SHAPE",
    "VARIANCE",
    "Kernel",
    "Likelihood",
    "MarkovKernel",
    "Role",
    "parameter",
    "setting",
]
