"""Kernel expressions: one module per kernel family, parameter paths and string formatting."""
