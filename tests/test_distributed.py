"""Multiple devices, and multiple processes on loopback, give the results of a single device."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import distributed_worker as worker
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ssgp_bayes as sb

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 600


def find_free_port():
    with socket.socket() as probe:
        probe.bind((worker.LOOPBACK, 0))
        return probe.getsockname()[1]


def run_workers(output_directory, jobs, process_count, device_count):
    """Run ``jobs`` in subprocesses, and return the results that each one saved."""
    # gRPC would send even loopback traffic through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = str(Path(sb.__file__).parent.parent)
    arguments = [
        *map(str, (process_count, device_count, find_free_port(), output_directory)),
        *jobs,
    ]
    subprocesses = [
        subprocess.Popen([sys.executable, worker.__file__, str(rank), *arguments], env=environment)
        for rank in range(process_count)
    ]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        # Stop at the first failure, because the other workers would block on the failed one.
        while None in (exit_codes := [each.poll() for each in subprocesses]) and not any(
            exit_codes
        ):
            assert time.monotonic() < deadline, "The workers exceeded TIMEOUT_SECONDS."
            time.sleep(0.1)
    finally:
        for each in subprocesses:
            each.kill()
            each.wait()
    assert exit_codes == [0] * process_count
    return [dict(np.load(output_directory / f"{rank}.npz")) for rank in range(process_count)]


@pytest.mark.parametrize(
    ("process_count", "device_count", "jobs"),
    [
        pytest.param(2, 1, ["mapping", "likelihood"], id="two processes"),
        pytest.param(2, 2, ["methods"], id="two of two devices", marks=pytest.mark.thorough),
        pytest.param(
            1,
            3,
            ["mapping", "likelihood", "methods", "chains"],
            id="three devices",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_distributed_results_match_single_device(tmp_path, process_count, device_count, jobs):
    saved, expected = (
        run_workers(tmp_path, jobs, process_count, device_count),
        worker.run_jobs(jobs),
    )
    for actual in saved:
        addresses = [ipaddress.ip_address(each) for each in actual.pop("addresses").tolist()]
        assert bool(addresses) == (process_count > 1)
        assert all(each.is_loopback for each in addresses), addresses
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            assert_allclose(actual[name], values, rtol=1e-11, atol=1e-11, err_msg=name)


@pytest.mark.thorough
def test_two_processes_complete_a_fit_together(tmp_path):
    first, second = run_workers(tmp_path, ["fit"], process_count=2, device_count=1)
    for name, expected in worker.run_jobs(["fit"]).items():
        np.testing.assert_array_equal(first[name], second[name])
        assert first[name].shape == expected.shape
        if expected.ndim > 1 and name != "fit: new":
            shift = (first[name] - expected).mean(axis=(0, 1)) / expected.std(axis=(0, 1))
            assert np.abs(shift).max() < 0.25, name


@pytest.mark.thorough
def test_two_processes_divide_independent_fits(tmp_path):
    first, second = run_workers(tmp_path, ["catalogue"], process_count=2, device_count=1)
    np.testing.assert_array_equal(first["catalogue: noise"], second["catalogue: noise"])
    assert first["catalogue: noise"].shape == (1, 1, 4)
    assert len(list((tmp_path / "fits").iterdir())) == 4
