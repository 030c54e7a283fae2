"""Mode search, NUTS and SVI for any NumPyro model, and ``fit``."""
