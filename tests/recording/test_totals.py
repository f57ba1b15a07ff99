"""The sampler against the operating system's own account, with real threads and processes."""

import pytest

from tests.scripts import CPUS, evaluate, profile

every_source = pytest.mark.parametrize("source", ["perf", "procfs", "psutil"])
CHILD = "[sys.executable, '-c', 'sum(range({}))']"
WORKLOADS = {
    "threads that end": "for _ in range(6):\n    (t := threading.Thread(target=burn, args=(0.25,))).start(); t.join()",
    "brief threads": "for _ in range(1500):\n    (t := threading.Thread(target=burn, args=(0.001,))).start(); t.join()",
    "children that end": f"for _ in range(4): subprocess.run({CHILD.format(40_000_000)})",
    "brief grandchildren": "subprocess.run(['sh', '-c', 'for i in $(seq 3000); do /bin/true; done'])",
    "a process pool": "import multiprocessing as m\nwith m.Pool(2) as pool:\n    pool.map(burn, [0.2] * 8)",
}


@every_source
@pytest.mark.parametrize("workload", WORKLOADS)
def test_totals_match_the_operating_system(workload, source):
    result = profile("", WORKLOADS[workload], {"NBCPU_SOURCES": source})
    summary = result["summary"]
    assert summary["cpu_s"] == pytest.approx(result["os_s"], rel=0.03, abs=0.05 if source == "psutil" else 0.025)
    assert summary["cpu_s"] == pytest.approx(summary["user_s"] + summary["sys_s"])
    assert sum(thread["cpu_s"] for thread in result["threads"]) == pytest.approx(summary["cpu_s"])
    assert sum(core["own_s"] for core in result["cores"]) == pytest.approx(summary["cpu_s"], rel=0.01)


@every_source
def test_pinned_work_appears_on_its_core(source):
    result = profile("", f"os.sched_setaffinity(0, [{CPUS[-1]}]); burn(0.6)", {"NBCPU_SOURCES": source})
    own = {core["cpu"]: core["own_s"] for core in result["cores"]}
    assert own[CPUS[-1]] > 0.95 * result["summary"]["cpu_s"]
    assert result["threads"][0]["affinity"] == CPUS[-1:]


@every_source
def test_a_call_that_holds_the_gil_is_sampled_and_given_to_its_line(source):
    result = profile(
        "import ctypes", "time.sleep(0.2)\nctypes.PyDLL(None).usleep(2_000_000)", {"NBCPU_SOURCES": source}
    )
    assert result["summary"]["samples"] >= 0.9 * result["summary"]["wall_s"] / 0.01
    first, second = sorted(result["lines"], key=lambda line: line["wall_s"])[-2:]
    assert second["line"] - first["line"] in (1, -1)
    assert second["wall_s"] == pytest.approx(2, abs=0.15)


def test_workers_that_outlive_the_block_and_those_that_came_before_it_are_followed():
    setup = "import joblib\nrun = lambda: joblib.Parallel(2)(joblib.delayed(burn)(0.3) for _ in range(4))\nrun()"
    result = profile(setup, "run()")
    workers = [thread for thread in result["threads"] if thread["pid"] != result["processes"][0]["pid"]]
    assert sum(thread["cpu_s"] for thread in workers) == pytest.approx(1.2, rel=0.1)


def test_a_strangers_load_is_told_apart():
    code = f"""
        detached = "taskset -c {CPUS[0]} timeout 20 yes >/dev/null & echo $!"
        stranger = int(subprocess.check_output(["sh", "-c", detached]))
        try:
            with nbcpu.profile() as p:
                time.sleep(0.8)
        finally:
            os.kill(stranger, 15)
        result = p.to_dict()
    """
    result = evaluate(code)
    assert result["summary"]["cpu_s"] < 0.05
    assert next(core for core in result["cores"] if core["cpu"] == CPUS[0])["other_s"] > 0.6


def test_lines_get_their_own_time_and_their_busiest_frame():
    block = "for _ in range(60):\n    time.sleep(0.015)\n    burn(0.005)"
    sleeping, burning = sorted(profile("", block)["lines"], key=lambda line: -line["wall_s"])[:2]
    assert (sleeping["line"] + 1, sleeping["frame"]) == (burning["line"], None)
    assert burning["frame"].startswith("burn (")
    assert burning["wall_s"] == pytest.approx(0.3, rel=0.4)
    assert burning["cpu_s"] > 1.5 * sleeping["cpu_s"]


def test_this_pythons_stack_can_be_read_from_outside():
    from nbcpu.recording.stack import reads_own_stack

    assert reads_own_stack()


def test_the_gil_is_seen_held_and_released():
    sleeping, summing = sorted(profile("", "time.sleep(0.5)\nburn(0.25)")["lines"], key=lambda line: -line["wall_s"])[
        :2
    ]
    assert sleeping["samples_without_gil"] > 0.9 * sleeping["samples"]
    assert summing["samples_without_gil"] < 0.1 * summing["samples"]


@pytest.mark.parametrize(
    ("env", "least_s", "most_s"),
    [({"OMP_WAIT_POLICY": "PASSIVE"}, 0, 0.05), ({"OMP_WAIT_POLICY": "ACTIVE"}, 0.45, 0.5)],
)
def test_the_tail_ends_when_the_pool_is_quiet_or_after_half_a_second(env, least_s, most_s):
    summary = profile("import torch; a = torch.ones(4_000_000)", "a += 1", env)["summary"]
    assert least_s <= summary["tail_s"] <= most_s
    assert summary["tail_cpu_s"] == pytest.approx(summary["tail_s"], rel=0.3, abs=0.02)
    assert summary["cpu_s"] < 0.1
