"""Ray on two hosts with no route out. The kernel and the head are on alpha, and only beta has a CPU for tasks."""

import contextlib
import importlib.util

import psutil
import pytest

from tests.clusters.hosts import two_hosts, until
from tests.clusters.test_dask import HANG

pytestmark = [pytest.mark.live, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")]

SET_UP = """
import os, time, ray
ray.init(address="10.77.0.1:6379", _node_ip_address="10.77.0.1")
while len(ray.nodes()) < 2:
    time.sleep(0.1)

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(1000))

@ray.remote
def crunch():
    burn(0.6)

@ray.remote(num_cpus=0, resources={"node:10.77.0.1": 0.01})
class Model:
    def fit(self):
        burn(0.6)

@ray.remote
def sizes():
    import ctypes, numpy, threadpoolctl
    ctypes.CDLL("libgomp.so.1")
    return sorted({pool["num_threads"] for pool in threadpoolctl.threadpool_info()}), os.environ["OMP_NUM_THREADS"]
"""


def ours(host):
    """nbcpu's actors on that host."""
    found = []
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith("ray::nbcpu")
    return found


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as (alpha, beta):
        head = alpha.ray_node(cpus=0)
        until(lambda: head.poll() is not None or "Ray runtime started" in (alpha.folder / "log").read_text(), 200)
        assert head.poll() is None, (alpha.folder / "log").read_text()
        beta.ray_node(alpha, cpus=1)
        yield alpha, beta


@pytest.fixture(scope="module")
def kernel(hosts):
    with hosts[0].kernel() as kernel:
        kernel.run(SET_UP, timeout=200)
        yield kernel


@pytest.fixture(autouse=True)
def nothing_is_left(hosts):
    yield
    until(lambda: not (ours(hosts[0]) or ours(hosts[1]) or hosts[1].samplers()))


def test_tasks_and_methods_are_named_on_their_hosts(kernel):
    kernel.run("model = Model.remote()\nray.get([model.__ray_ready__.remote(), sizes.remote()])")
    profile = kernel.profile("ray.get([crunch.remote(), model.fit.remote()])", "--quiet --cluster ray")
    assert {core["host"] for core in profile["cores"]} == {"alpha", "beta"}
    assert profile["processes"][0]["name"] == "kernel"
    assert "ray" in {thread["owner"] for thread in profile["threads"]}
    assert not any("nbcpu" in process["name"] for process in profile["processes"])
    assert not kernel.value("profile_._record.cluster.is_partial")
    tasks = kernel.value("{(t.host + ' ' + t.name.split('.')[-1]): t.cpu_s for t in profile_._record.cluster.tasks}")
    assert tasks.keys() == {"beta crunch", "alpha fit"}
    assert all(0 < cpu_s < 1 for cpu_s in tasks.values())


def test_without_the_flag_a_cell_that_waits_is_told_of_it(kernel):
    profile = kernel.profile("ray.get(crunch.remote())")
    assert (
        profile["notices"][0] == "The cell mostly waited on a Ray cluster: add `--cluster ray` to record its workers."
    )


def test_pools_are_set_on_a_live_worker_and_go_back_to_rays_own_rule(kernel):
    assert kernel.value("ray.get(sizes.remote())") == [[1], "1"]
    assert "to 3 threads" in kernel.run("%threads 3 --cluster ray").text
    assert kernel.value("ray.get(sizes.remote())") == [[3], "3"]
    kernel.run("%threads --reset --cluster ray --quiet")
    assert kernel.value("ray.get(sizes.remote())") == [[1], "1"]
    kernel.run("managed = ray.remote(lambda: os.environ.get('RAY_NUM_THREADS_ENV_VARS'))")
    assert kernel.value("ray.get(managed.remote())") is None


def test_a_killed_kernel_leaves_nothing(kernel, hosts):
    run = kernel.start(f"%%cpuprofile --cluster ray\n{HANG}")
    kernel.until(lambda: "in" in run.stdout, 200)
    assert (len(ours(hosts[1])), len(hosts[1].samplers())) == (1, 1)
    psutil.Process(kernel.pid).kill()
