import sys
from types import SimpleNamespace

import pytest

from nbcpu.experiments.errors import TooLargeError
from nbcpu.experiments.inputs import room
from nbcpu.system import current_system

GB = 10**9


def test_every_job_needs_room_for_its_copy(monkeypatch):
    monkeypatch.setattr(current_system(), "free_memory", lambda: 10 * GB)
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


def test_gpus_after_an_invalid_entry_are_not_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,-1,1")
    assert room.visible_gpus() == ["0"]
