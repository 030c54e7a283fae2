"""Conversion and validation of input arrays, dates, durations and labels."""
