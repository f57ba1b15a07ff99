import sys
from types import SimpleNamespace

import pytest

from nbcpu.experiments import room
from nbcpu.experiments.errors import TooLargeError

GB = 10**9


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/a/b", {"a/memory.max": 900, "a/memory.current": 700, "a/memory.stat": "inactive_file 50"}),
        (
            "4:memory:/a/b",
            {
                "memory/a/b/memory.limit_in_bytes": 900,
                "memory/a/b/memory.usage_in_bytes": 700,
                "memory/a/b/memory.stat": "total_inactive_file 30\ntotal_active_file 20",
            },
        ),
    ],
)
def test_a_containers_limit_counts_and_its_cache_does_not(tmp_path, listing, files):
    for name, text in {"cgroup": listing, "a/b/memory.max": "max", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert room.left_in_cgroups(tmp_path, tmp_path / "cgroup") == [250]


def test_every_job_needs_room_for_its_copy(monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda: 10 * GB)
    room.check_room(3 * GB, {}, jobs=2)
    with pytest.raises(TooLargeError, match=r"4 copies .* 12\.0 GB, and 10\.0 GB"):
        room.check_room(3 * GB, {}, jobs=4)


def test_the_gpu_needs_room_for_the_jobs_that_share_it(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: True, mem_get_info=lambda _: (6 * GB, 80 * GB))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    room.check_room(0, {0: 4 * GB}, jobs=2)
    with pytest.raises(TooLargeError, match=r"on GPU 0, which has 6\.0 GB free"):
        room.check_room(0, {0: 4 * GB}, jobs=3)
