"""The result of a fit: predictions, scores, diagnostics and saved files."""
