"""One process of a run over several devices: ``RANK PROCESSES DEVICES PORT DIRECTORY JOB...``.

Each job returns a dict of arrays, and the process saves them all as ``DIRECTORY/RANK.npz``. The
tests run the same jobs on one device for comparison.
"""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxlib import _jax

import ssgp_bayes as sb
from ssgp_bayes.solvers.batching import map_batch

LOOPBACK = "127.0.0.1"
# One bucket holds a single series, and the other a number that no count of devices divides.
LENGTHS = [700, 25, 3, 18, 30, 1, 12, 20]


def make_table():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(len(LENGTHS)).repeat(LENGTHS))
    t = rng.uniform(0, 20, len(labels))
    return labels, t, np.sin(t + labels) + 0.3 * rng.standard_normal(len(t))


def run_mapping():
    def compute_total(shared, per_member):
        return map_batch(lambda x: jnp.sin(shared * x).sum(), per_member) @ jnp.arange(
            1.0, len(per_member) + 1
        )

    results = {}
    for count in (1, 5, 6):
        per_member = np.arange(2.0 * count).reshape(count, 2)
        value, gradients = jax.jit(jax.value_and_grad(compute_total, (0, 1)))(0.7, per_member)
        results |= {
            f"value {count}": value,
            f"shared {count}": gradients[0],
            f"per-member {count}": gradients[1],
        }
    return results


def run_likelihood():
    labels, t, y = make_table()

    def log_prob(variance, length_scale):
        kernel = sb.matern32_kernel(variance, length_scale)
        return sb.GaussianProcess(kernel, t, 0.3, series=labels).log_prob(y)

    per_member = np.linspace(1.0, 3.0, len(LENGTHS))
    value, gradients = jax.jit(jax.value_and_grad(log_prob, (0, 1)))(1.3, per_member)
    return {"value": value, "shared gradient": gradients[0], "per-series gradient": gradients[1]}


def run_methods():
    """Call the process's methods outside ``jit``, for labelled series and for a batch."""
    labels, t, y = make_table()
    panel = sb.GaussianProcess(sb.matern32_kernel(1.3, 2.0), t, 0.3, series=labels)
    batch = sb.GaussianProcess(sb.matern32_kernel(1.3, [1.0, 2.0, 3.0]), t, 0.3)
    return {
        "value": panel.log_prob(y),
        "prediction": panel.predict(y, [1.0, 25.0]).mean,
        "loo": panel.loo(y),
        "draw": panel.sample(jax.random.key(0)),
        "batch": batch.log_prob(y),
    }


def run_chains():
    """Evaluate a batch under ``pmap``, which uses every device, as NumPyro's parallel chains do."""
    _, t, y = make_table()

    def compute_total(variance):
        kernel = sb.matern12_kernel(variance, [1.0, 2.0])
        return sb.GaussianProcess(kernel, t, 0.3).log_prob(y).sum()

    return {"gradient": jax.pmap(jax.grad(compute_total))(np.ones(jax.local_device_count()))[-1]}


def run_fit():
    labels, t, y = make_table()
    options = {"series": labels, "pooling": "complete", "draws": 300, "progress": False}
    posterior = sb.fit(sb.matern12_kernel(length_scale=2.0), t, y, **options)
    draws = posterior.groups["posterior"]
    return {
        "noise": draws["noise"],
        "mean": draws["mean"],
        "new": posterior.predict([21.0], draws=8)["mean"],
    }


def run_catalogue():
    labels, t, y = make_table()
    options = {
        "pooling": "none",
        "method": "map",
        "folder": Path(sys.argv[5], "fits"),
        "progress": False,
    }
    rows = np.isin(labels, [1, 3, 4, 7])
    posterior = sb.fit(
        sb.matern12_kernel(1.0, 2.0), t[rows], y[rows], series=labels[rows], **options
    )
    return {"noise": posterior.groups["posterior"]["noise"]}


JOBS = {
    job.__name__.removeprefix("run_"): job
    for job in (run_mapping, run_likelihood, run_methods, run_chains, run_fit, run_catalogue)
}


def run_jobs(jobs):
    return {f"{job}: {key}": np.asarray(x) for job in jobs for key, x in JOBS[job]().items()}


def initialize_distributed(rank, process_count, port):
    # gloo listens on the address of the machine's name, and JAX has no setting for another.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    address = f"{LOOPBACK}:{port}"
    jax.distributed.initialize(
        address,
        process_count,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    # Devices of different hosts differ in their slice_index, which no setting changes on a CPU.
    jax.Device.slice_index = property(lambda device: device.process_index)


def list_socket_addresses():
    """Return the local and remote IP address of every socket of this process."""
    sockets = psutil.Process().net_connections("inet")
    return [end.ip for each in sockets for end in (each.laddr, each.raddr) if end]


def main():
    rank, process_count, device_count, port = map(int, sys.argv[1:5])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    if process_count > 1:
        initialize_distributed(rank, process_count, port)
    assert jax.device_count() == process_count * device_count
    if process_count > 1:
        assert {device.slice_index for device in jax.devices()} == set(range(process_count))
    results = run_jobs(sys.argv[6:])
    np.savez(Path(sys.argv[5]) / f"{rank}.npz", addresses=list_socket_addresses(), **results)


if __name__ == "__main__":
    main()
