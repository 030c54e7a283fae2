"""The Kalman filter and its backward pass, as pure functions of arrays.

``steps`` holds the one forward step and the one backward step. ``filtering``, ``backward_pass`` and
``likelihood`` hold the forward driver, the backward driver and the JVP rule. They accept any
``model.FilterableModel``: ``scalar_model`` has one update per transition, and ``general`` several.
"""
