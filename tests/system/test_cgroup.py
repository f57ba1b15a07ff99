import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcpu.system.linux.cgroup import find_quota, memory_left, read_throttling


def build(root, version, limits, mounted_from="/"):
    """A process whose group lies as deep as there are limits, the outermost first."""
    mount, process = root / "my groups", root / "proc"
    process.mkdir()
    folder = mount
    for depth, limit in enumerate(limits):
        folder = folder / f"level{depth}" if depth else folder
        folder.mkdir()
        if version == 2:
            (folder / "cpu.max").write_text(f"{limit or 'max'} 100000\n")
        else:
            (folder / "cpu.cfs_quota_us").write_text(f"{limit or -1}\n")
            (folder / "cpu.cfs_period_us").write_text("100000\n")
    path, escaped = Path(mounted_from, folder.relative_to(mount)), str(mount).replace(" ", "\\040")
    (process / "cgroup").write_text(f"0::{path}\n" if version == 2 else f"4:cpuset:/other\n3:cpu,memory:{path}\n")
    system = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,memory"
    (process / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {mounted_from} {escaped} rw shared:4 - {system}\n"
    )
    return process


@given(
    st.sampled_from([1, 2]),
    st.lists(st.none() | st.integers(1000, 10**8), min_size=1, max_size=5),
    st.sampled_from(["/", "/docker/abc"]),
)
def test_the_tightest_limit_of_any_ancestor_wins(version, limits, mounted_from):
    with tempfile.TemporaryDirectory() as folder:
        quota = find_quota(build(Path(folder), version, limits, mounted_from))
    expected = min(filter(None, limits), default=None)
    assert (quota and quota.cpus) == (expected and expected / 100_000)


@given(st.sampled_from(["cgroup", "mountinfo", "../my groups/cpu.max"]), st.binary(max_size=80))
def test_a_garbled_file_is_never_an_error(name, data):
    with tempfile.TemporaryDirectory() as folder:
        process = build(Path(folder), 2, [50_000])
        (process / name).write_bytes(data)
        quota = find_quota(process)
    assert quota is None or quota.cpus > 0


@pytest.mark.parametrize(("version", "line"), [(1, "throttled_time 1500000000"), (2, "throttled_usec 1500000")])
def test_throttling_is_read_from_the_group_that_has_the_limit(tmp_path, version, line):
    quota = find_quota(build(tmp_path, version, [None, 50_000, None]))
    assert read_throttling(quota) is None
    (tmp_path / "my groups/level1/cpu.stat").write_text(f"nr_periods 20\nnr_throttled 5\n{line}\n")
    assert read_throttling(quota) == (20, 5, 1.5)


@pytest.mark.parametrize(
    ("version", "limit", "used", "prefix", "unlimited"),
    [(2, "max", "current", "", "max"), (1, "limit_in_bytes", "usage_in_bytes", "total_", 2**63 - 4096)],
)
def test_memory_is_limited_by_every_ancestor_and_the_page_cache_is_free(
    tmp_path, version, limit, used, prefix, unlimited
):
    process = build(tmp_path, version, [None] * 3)
    for folder, bytes_allowed in (("", 1000), ("level1", unlimited), ("level1/level2", 5000)):
        group = tmp_path / "my groups" / folder
        (group / f"memory.{limit}").write_text(f"{bytes_allowed}\n")
        (group / f"memory.{used}").write_text("900\n")
        (group / "memory.stat").write_text(f"{prefix}inactive_file 30\n{prefix}active_file 20\nanon 850\n")
    assert list(memory_left(process)) == [4150, 150]


def test_missing_files_mean_no_known_quota(tmp_path):
    assert find_quota(tmp_path) is None
