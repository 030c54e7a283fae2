"""JAX's persistent cache lets a new process run NUTS on new data without compiling."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, jax, numpy as np, ssgp_bayes as sb
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
rng = np.random.default_rng(int(sys.argv[2]))
t = rng.uniform(0, 50, 100 + int(sys.argv[2]))
y = np.sin(t) + 0.3 * rng.standard_normal(len(t))
sb.fit(sb.matern32_kernel(), t, y, method="nuts", progress=False)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.thorough
def test_a_second_process_compiles_nothing(tmp_path):
    def count_hits_and_misses(seed):
        command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(seed)]
        return tuple(map(int, subprocess.check_output(command, text=True).split()))

    (_, compiled), (hits, misses) = count_hits_and_misses(1), count_hits_and_misses(2)
    assert compiled >= 3
    assert hits >= compiled
    assert misses == 0
