"""Whatever psutil refuses to tell of one process, the others are still found and read."""

import os
from unittest import mock

import psutil
import pytest

from nbcpu.system.portable.process import PsutilFinder

READS = ["name", "status", "ppid", "cpu_times", "num_threads", "threads", "cmdline", "environ", "is_running"]


@pytest.mark.parametrize("error", [psutil.AccessDenied(), psutil.NoSuchProcess(1), OSError(87, ""), RuntimeError()])
@pytest.mark.parametrize("read", READS)
def test_one_refusal_ends_nothing(read, error, monkeypatch):
    real = psutil.Process()
    refusing, readable = (mock.MagicMock(wraps=real, pid=pid, oneshot=real.oneshot) for pid in (-1, -2))
    refusing.ppid.return_value = readable.ppid.return_value = os.getpid()
    getattr(refusing, read).side_effect = error
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [refusing, readable])
    found = PsutilFinder(os.getpid(), ()).find_new(())
    for reader in found:
        reader.cpu_time(), reader.command(), reader.environment(), reader.read_status()
        assert all(reader.thread(tid).info(False) for tid in reader.thread_ids(()))
    assert (found[-1].pid, found[-1].cpu_time() > 0) == (-2, True)
