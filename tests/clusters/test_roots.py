"""One sampler records processes that are no relatives of its own process."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from nbcpu.recording.client.recorder import Recorder

# It leaves its parent, works for 0.3 s at once and at each line of input, and says its id when it has.
STRANGER = """
import os, sys, time
if os.fork(): os._exit(0)
while True:
    until = time.process_time() + 0.3
    while time.process_time() < until: pass
    print(os.getpid(), flush=True)
    if not sys.stdin.readline(): break
"""


@pytest.mark.live
@pytest.mark.parametrize("source", ["perf", "psutil"])
def test_strangers_count_from_when_they_are_followed(source, monkeypatch):
    monkeypatch.setenv("NBCPU_SOURCES", source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-S", "-c", STRANGER]
    with subprocess.Popen(command, **pipes) as early, subprocess.Popen(command, **pipes) as late:
        pids = [int(each.stdout.readline()) for each in (early, late)]
        assert os.getpid() not in [psutil.Process(pid).ppid() for pid in pids]
        recorder = Recorder(kind="block")
        recorder.follow((pids[0],))
        recorder.start()
        recorder.follow((pids[1],))
        time.sleep(0.2)
        early.stdin.write(b"\n")
        early.stdout.readline()
        profile = recorder.stop()
    used = [[thread.cpu_s for thread in profile.threads if thread.pid == pid] for pid in pids]
    assert used == [[pytest.approx(0.3, abs=0.08)], [pytest.approx(0.0, abs=0.03)]]
