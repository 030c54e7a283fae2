"""Likelihoods: the distribution of an observation, given the value of the latent function."""
