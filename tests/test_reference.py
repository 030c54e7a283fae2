"""Every public name is in the reference, and has an example that runs."""

import doctest
import inspect
import re
import warnings
from collections import ChainMap
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pytest

import ssgp_bayes as sb

PAGE = (Path(__file__).parent.parent / "docs" / "reference.md").read_text(encoding="utf-8")
IMPORTS = {
    "jax": jax,
    "jnp": jax.numpy,
    "np": np,
    "numpyro": numpyro,
    "dist": numpyro.distributions,
    "sb": sb,
}
# These have no leading underscore because other modules use them, but are not public API.
INTERNAL = {"ssgp_bayes.GaussianProcess.from_source", "ssgp_bayes.Posterior.collection"}


def iter_public_objects():
    for module in (sb, sb.custom, sb.datasets):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value
    for cls in (sb.GaussianProcess, sb.GaussianProcessSSM, sb.Posterior):
        bases = [x for x in cls.__mro__ if x is cls or "posterior" in x.__module__]
        for name, value in ChainMap(*map(vars, bases)).items():
            if not name.startswith("_") and hasattr(value, "__get__"):
                yield f"ssgp_bayes.{cls.__name__}.{name}", value


PUBLIC = {name: value for name, value in iter_public_objects() if name not in INTERNAL}
# Role constants are excluded, because their `__doc__` is the docstring of the class.
DOCSTRINGS = {
    name: value.__doc__ for name, value in PUBLIC.items() if not isinstance(value, sb.custom.Role)
}


def requires_fit(docstring):
    examples = doctest.DocTestParser().get_examples(docstring or "")
    return any(re.search(r"\bposterior\b|sb\.fit|MCMC", example.source) for example in examples)


def iter_documented_names():
    entries = re.findall(r"^\.\. (\S+):: ([\w.]+).*\n(?: +:members: (.*))?", PAGE, re.MULTILINE)
    for directive, name, members in entries:
        if directive == "currentmodule":
            module = name
        else:
            yield f"{module}.{name}"
            yield from (f"{module}.{name}.{member}" for member in re.findall(r"\w+", members))


def run_doctest(name, **namespace):
    """Run the docstring example of the public object ``name``, and return its global variables."""
    namespace |= IMPORTS | {"__name__": __name__}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], namespace, name, None, None)
    report = []
    with warnings.catch_warnings():
        result = doctest.DocTestRunner(verbose=False).run(
            example, out=report.append, clear_globs=False
        )
    plt.close("all")
    assert not result.failed, "".join(report)
    return example.globs


@pytest.fixture(scope="module")
def posterior():
    return run_doctest("ssgp_bayes.Posterior")["posterior"]


def test_every_public_name_is_in_the_reference():
    assert not PUBLIC.keys() - set(iter_documented_names())


def test_every_public_name_has_an_example():
    assert not [name for name, docstring in DOCSTRINGS.items() if ">>> " not in (docstring or "")]


@pytest.mark.parametrize(
    "name", [name for name, text in DOCSTRINGS.items() if not requires_fit(text)]
)
def test_docstring_example_passes(name):
    run_doctest(name)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if requires_fit(text)])
def test_docstring_example_with_a_fit_passes(name, posterior, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_doctest(name, posterior=posterior)
