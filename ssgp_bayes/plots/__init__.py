"""Figures from xarray results. The package is imported on first use."""
