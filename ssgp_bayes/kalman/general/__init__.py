"""General linear Gaussian state-space models, with several scalar updates per transition."""
