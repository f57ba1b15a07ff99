"""The sampler with many threads, and the ledger over long runs on many cores, as two Markdown tables.

    python benchmarks/scale.py

The first is real: processes whose threads mostly sleep, recorded under the usual limits on descriptors and locked
memory. The second feeds built windows to the ledger, each in a new process, then diagnoses and draws the result.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

SECONDS = 8
# Each process has one thread that wakes 20 times a second; the others wake once a second.
SLEEPER = """
import sys, threading, time
def doze(seconds):
    while True: time.sleep(seconds)
for index in range(1, int(sys.argv[1])):
    threading.Thread(target=doze, args=(0.05 if index == 1 else 1,), daemon=True).start()
print(flush=True)
sys.stdin.read()
"""


def many_threads(processes: int, each: int) -> str:
    from nbcpu.api.profiling import Cell, Recording

    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            command = [sys.executable, "-c", SLEEPER, str(each)]
            stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            ).stdout.readline()
        recording = Recording(cell=Cell(__file__, "", "many_threads"), kind="block")
        recording.start()
        sampler = psutil.Process(recording.recorder.sampler_pid)
        before, descriptors = sum(sampler.cpu_times()[:2]), 0
        for _ in range(SECONDS):
            time.sleep(1)
            descriptors = max(descriptors, sampler.num_fds())
        share = (sum(sampler.cpu_times()[:2]) - before) / SECONDS
        buffers = sum(mapping.size for mapping in sampler.memory_maps() if "perf_event" in mapping.path)
        profile = recording.stop()
    rate = profile.summary.samples / profile.summary.wall_s
    figures = f"{share:.1%} | {rate:.0f} | {descriptors} | {buffers // 1024}"
    return f"| {processes * each} in {processes} | {profile.sources} | {figures} |"


def long_run(cores: int, threads: int, seconds: int) -> list[float]:
    from nbcpu.diagnosis.diagnose import diagnose
    from nbcpu.model.codec import from_plain, to_plain
    from nbcpu.views.plots import profile_frame
    from tests.streams import simulate, team, two_sockets

    started = time.process_time()
    share = min(cores / threads, 1)
    record = simulate(two_sockets(cores), team(threads, range(cores), work=0.6 * share, spin=0.2 * share), seconds, 0.1)
    fed = time.process_time()
    record = from_plain(type(record), json.loads(json.dumps(to_plain(record))))  # as it travels to the kernel
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    handed = time.process_time()
    size = len(profile_frame(diagnose(record), inline=False).encode())
    return [(fed - started) / seconds, peak_mb, time.process_time() - handed, size / 1e6]


def main() -> None:
    if sys.argv[1:]:
        return print(json.dumps(long_run(*map(int, sys.argv[1:]))))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
    print(
        "| threads in processes | source | sampler, of one core | samples a second | descriptors | perf buffers, KiB |"
    )
    print("|---|---|---:|---:|---:|---:|")
    for os.environ["NBCPU_SOURCES"] in ("perf", "procfs"):
        for processes in (3, 32):
            print(many_threads(processes, 16), flush=True)
    print(
        "\n| cores | busy threads | run | ledger, of one core | peak memory, MB | diagnosis and drawing, s | view, MB |"
    )
    print("|---:|---:|---:|---:|---:|---:|---:|")
    for cores, threads, seconds in ((128, 128, 360), (128, 128, 3600), (128, 128, 36), (128, 1280, 36)):
        answer = subprocess.check_output([sys.executable, __file__, str(cores), str(threads), str(seconds)])
        share, peak_mb, drawn_s, view_mb = json.loads(answer)
        print(
            f"| {cores} | {threads} | {seconds} s | {share:.1%} | {peak_mb:.0f} | {drawn_s:.2f} | {view_mb:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
