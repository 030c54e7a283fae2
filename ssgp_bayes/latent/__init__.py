"""Marginalization of the latent function under a non-Gaussian likelihood."""
