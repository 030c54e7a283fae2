"""Marks for parametrized tests."""

import pytest


def mark_seeds(seeds):
    """Mark every seed after the first as ``thorough``, since each one compiles a new program."""
    first_seed, *other_seeds = seeds
    return [first_seed, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in other_seeds)]
