import pytest

from tests.scripts import CPUS, compile_library, evaluate, labels, library

REPORT = "\nresult = nbcpu.threads().to_dict()"


def pools(code, env=None):
    return {pool["library"]: pool for pool in evaluate(code + REPORT, env)["pools"]}


def test_looking_imports_and_changes_nothing():
    code = """
        before = dict(os.environ)
        repr(nbcpu.threads())
        with nbcpu.profile() as p:
            pass
        p._repr_mimebundle_()
        result = [name for name in ("numpy", "torch", "bokeh") if name in sys.modules], dict(os.environ) == before
    """
    assert evaluate(code) == [[], True]


def test_a_library_whose_path_is_not_utf8_hides_no_pool(tmp_path):
    path = compile_library(tmp_path, "lib\udcff.so", "int nothing;")
    assert "openblas" in pools(f"import ctypes, numpy; ctypes.CDLL({path!a})")


def test_every_imported_library_is_listed_and_every_thread_has_an_owner():
    loads = "; ".join(f"ctypes.CDLL({library(name)!r})" for name in ("omp", "blis"))
    code = f"import ctypes, torch, numba, cv2, pyarrow, polars, numexpr; {loads}; torch.ones(999, 999).sum()"
    report = evaluate(code + REPORT)
    expected = {
        "torch",
        "torch-interop",
        "libgomp",
        "libomp",
        "openblas",
        "blis",
        "numba",
        "opencv",
        "pyarrow",
        "polars",
        "numexpr",
    }
    assert {pool["library"] for pool in report["pools"]} >= expected
    owners = {thread["owner"] for thread in report["threads"]}
    assert owners >= {"main", "openmp", "openblas", "numexpr"}
    assert "unknown" not in owners


@pytest.mark.parametrize(
    ("env", "policy", "source"),
    [
        ({}, "default", "default"),
        ({"OMP_WAIT_POLICY": "passive"}, "passive", "OMP_WAIT_POLICY=passive"),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, "active", "OMP_WAIT_POLICY=ACTIVE"),
        ({"OMP_WAIT_POLICY": "ACTIVE", "GOMP_SPINCOUNT": "0"}, "passive", "GOMP_SPINCOUNT=0"),
    ],
)
def test_gnu_wait_policy_is_read_from_the_runtime(env, policy, source):
    pool = pools("import ctypes; ctypes.CDLL('libgomp.so.1')", env)["libgomp"]
    assert (pool["wait_policy"], pool["sources"]["wait_policy"], pool["ignored"]) == (policy, source, [])


@pytest.mark.parametrize(("name", "called"), [("omp", "libomp"), ("iomp5", "libiomp")])
def test_llvm_and_intel_openmp_are_not_started_by_looking(name, called):
    load = f"import ctypes; runtime = ctypes.CDLL({library(name)!r})"
    assert pools(load)[called]["threads"] is None
    later = (
        "; nbcpu.threads(); os.environ.update(OMP_NUM_THREADS='3', KMP_BLOCKTIME='0'); runtime.omp_get_max_threads()"
    )
    pool = pools(load + later)[called]
    assert (pool["threads"], pool["wait_policy"], pool["ignored"]) == (3, "passive", [])


@pytest.mark.parametrize(
    ("code", "env", "size", "source"),
    [
        ("import torch", {"OMP_NUM_THREADS": "1,2"}, 1, "OMP_NUM_THREADS=1,2"),
        ("os.environ['OMP_NUM_THREADS'] = '1'; import torch", {}, 1, "OMP_NUM_THREADS=1"),
        (
            "import torch; torch.set_num_threads(5)",
            {"OMP_NUM_THREADS": "1"},
            5,
            "set by a call, over OMP_NUM_THREADS=1",
        ),
    ],
)
def test_a_size_that_was_obeyed_or_chosen_names_its_source(code, env, size, source):
    found = pools(code, env)
    assert (found["torch"]["threads"], found["torch"]["sources"]["threads"]) == (size, source)
    assert not any(pool["ignored"] for pool in found.values())


@pytest.mark.parametrize(
    ("code", "env", "variable", "reason"),
    [
        ("import numpy; os.environ['OPENBLAS_NUM_THREADS'] = '1'", {}, "OPENBLAS_NUM_THREADS", "late"),
        ("import numpy; os.environ['OPENBLAS_THREAD_TIMEOUT'] = '4'", {}, "OPENBLAS_THREAD_TIMEOUT", "late"),
        ("import torch; os.environ['OMP_WAIT_POLICY'] = 'PASSIVE'", {}, "OMP_WAIT_POLICY", "late"),
        ("import torch; os.environ['OMP_PROC_BIND'] = 'true'", {}, "OMP_PROC_BIND", "late"),
        ("import numpy", {"OPENBLAS_NUM_THREADS": "one"}, "OPENBLAS_NUM_THREADS", "invalid"),
        ("import torch", {"OMP_THREAD_LIMIT": "1", "OMP_NUM_THREADS": "2"}, "OMP_NUM_THREADS", "limited"),
    ],
)
def test_an_ignored_variable_is_found_with_no_run(code, env, variable, reason):
    (finding,) = evaluate(code + REPORT, env)["findings"]
    assert (finding["code"], finding["evidence"]["variable"], finding["evidence"]["reason"]) == (
        "setting-ignored",
        variable,
        reason,
    )


def test_faults_that_need_no_run():
    assert labels(evaluate("import torch; torch.set_num_threads(9)" + REPORT)) == ["oversubscription"]
    assert labels(evaluate("import torch" + REPORT, {"OMP_PROC_BIND": "true"})) == ["affinity-narrowed"]
    both = evaluate("import sklearn.cluster, torch" + REPORT)
    assert (labels(both), labels(both, "note")) == ([], ["duplicate-runtime"])


def test_settings_are_read_back_and_undone():
    code = """
        import numba, polars, torch
        from nbcpu.api.threads import reset_threads, set_threads
        def state(report):
            sizes = {pool.threads for pool in report.pools if pool.settable}
            masks = {thread.affinity for thread in report.threads}
            return sorted(sizes), sorted(masks), os.environ.get("OMP_NUM_THREADS")
        changed = set_threads(1, str(min(os.sched_getaffinity(0))))
        result = [state(changed), changed.changes, [finding.code for finding in changed.findings]]
        result.append(state(reset_threads()))
    """
    changed, said, problems, restored = evaluate(code, {"MKL_DYNAMIC": "false"})
    assert changed == [[1], [CPUS[:1]], "1"]
    assert any(line.startswith("Could not set torch-interop") for line in said)
    assert "setting-ignored" not in problems
    assert restored == [[2], [CPUS], None]


@pytest.mark.parametrize("limit", ["1", f"affinity='{CPUS[0]}'"])
def test_a_library_loaded_under_a_limit_obeys_it_and_is_freed_after(limit):
    code = f"""
        from nbcpu.api.threads import limited
        with limited({limit}):
            import numpy
            result = [nbcpu.threads().pools[0].threads]
        result.append(nbcpu.threads().pools[0].threads)
    """
    assert evaluate(code) == [1, 2]


@pytest.mark.parametrize("imports", ["", "import torch"])
def test_the_check_fails_with_its_cause(imports):
    report = evaluate(f"{imports}\nresult = nbcpu.threads(check=True).to_dict()", {"OMP_NUM_THREADS": "1"})
    assert not report["check"]["passed"]
    assert "has one thread" in report["check"]["message"]
    assert labels(report) == ["single-core/pool-size"]


def test_the_check_passes_on_a_healthy_pool():
    assert evaluate("import numpy; result = nbcpu.threads(check=True).check.passed")


def test_only_thread_variables_are_kept():
    env = {"OMP_NUM_THREADS": "2", "OMP_SECRET": "a", "API_TOKEN_NUM_THREADS": "b", "AWS_KEY": "c"}
    code = "with nbcpu.profile() as p:\n    subprocess.run(['sleep', '0.2'])\nresult = p.to_dict()"
    profile = evaluate(code, env)
    kept = [profile["settings"]["env"], *(process["env"] for process in profile["processes"])]
    assert kept == [{"OMP_NUM_THREADS": "2"}] * 3
