import os

import jax
import matplotlib
import pytest

matplotlib.use("Agg")
# pytest-xdist workers inherit this variable. Each has one core, on which idle BLAS threads would
# busy-wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _configure_compilation_cache(tmp_path_factory, worker_id):
    """Share one compilation cache among all modules and workers, unless one is already set."""
    directory = tmp_path_factory.getbasetemp()
    run_directory = directory if worker_id == "master" else directory.parent
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(run_directory / "jax-cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _select_optimization_level(request):
    """Skip LLVM's optimizations in the thorough tests of a module marked ``compile_bound``."""
    marker_names = {mark.name for mark in request.node.iter_markers()}
    skip_optimizations = {"compile_bound", "thorough"} <= marker_names
    jax.config.update("jax_disable_most_optimizations", skip_optimizations)


@pytest.fixture(scope="module", autouse=True)
def _clear_jax_caches():
    """Free compiled programs after each module, as hundreds would exceed ``vm.max_map_count``."""
    yield
    jax.clear_caches()
