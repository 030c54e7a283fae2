"""From the arguments of ``fit`` to default priors, a plan and a NumPyro model."""
