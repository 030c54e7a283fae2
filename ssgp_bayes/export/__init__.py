"""Kernels as dynamax models. Only ``conversion`` can be imported without importing dynamax."""
