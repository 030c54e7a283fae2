"""Likelihoods, predictions and draws of one Gaussian process with known parameters."""
