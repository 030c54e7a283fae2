"""A CPU compiler for one traced loop body, with an independent recurrence in each SIMD lane.

A recurrence over rows is bound by latency, and XLA does not vectorize it across a batch once the
state has more than about three entries. The compiler has one entry point for each kind of caller:

- ``loop.compile_loop``: a JAX program that needs the final carry of many parameter sets.
- ``lane_scan.LaneScan``: NumPy code that needs their outputs at every row.
- ``xla_scan.scan_lanes``: a JAX program with one parameter set and several sequences of rows.
"""
