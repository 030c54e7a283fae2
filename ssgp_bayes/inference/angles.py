"""Rotate circular sites, so that the wrap-around point of each is far from its mode.

NumPyro maps a circular support to the interval (−π, π), which splits a peak near ±π in two.
A rotation has a Jacobian of 1, so it changes no density.
"""

from collections.abc import Mapping
from typing import Any

from numpyro.primitives import Messenger

from ssgp_bayes.data.arrays import FloatArray
from ssgp_bayes.posterior.circular import wrap_angle


class RotateSites(Messenger):
    """Add ``rotations[name]`` to the value that an inner handler has set for site ``name``."""

    def __init__(self, rotations: Mapping[str, FloatArray]) -> None:
        self._rotations = rotations
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self._rotations:
            msg["value"] = wrap_angle(msg["value"] + self._rotations[msg["name"]])
