"""Gaussian processes as NumPyro distributions and factors, for use in a user's own model."""
