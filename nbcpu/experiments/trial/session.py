"""The life of one trial: take on the settings, then load and run as often as the kernel asks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from typing import IO

from nbcpu.experiments.copying.modules import installed_modules
from nbcpu.experiments.errors import RerunError
from nbcpu.experiments.messages import Order, Report
from nbcpu.experiments.processes.wire import Sender, receive
from nbcpu.experiments.trial import clocks
from nbcpu.experiments.trial.cell import CellRunner
from nbcpu.experiments.trial.command import CommandRunner
from nbcpu.experiments.trial.guard import Guard
from nbcpu.experiments.trial.live import apply_live_settings, replace_environment
from nbcpu.runtimes.survey import describe_pools, settings_in_force
from nbcpu.runtimes.variables import thread_variables


class Session:
    def __init__(self, order: Order, incoming: IO[bytes], kernel: Sender, notes: int) -> None:
        self._order, self._incoming, self._kernel = order, incoming, kernel
        kernel.send("began", os.getpid())
        _arrange_output(order.shows_output)
        apply_live_settings(order.live)
        self._runner = CommandRunner(order.work) if order.work.argv else CellRunner(order, self._fetch)
        Guard(notes, order.since, order.allow_writes).install()
        self._before = settings_in_force(describe_pools())

    def serve(self) -> None:
        while (message := receive(self._incoming)) and message[0] != "leave":
            try:
                if message[0] == "load":
                    self._load()
                    self._kernel.send("loaded")
                elif message[0] == "start-sampler":
                    self._runner.start_sampler()
                    self._kernel.send("sampler-started")
                else:
                    self._kernel.send("ran", self._run(message[1]))
            except RerunError as error:
                self._kernel.send("failed", error)
        self._runner.unload()
        _flush()

    def _load(self) -> None:
        self._runner.unload()
        replace_environment(self._order.live.environ)
        if self._order.live.cwd:
            os.chdir(self._order.live.cwd)
        self._runner.load()
        clocks.wait_until_quiet()

    def _run(self, interval_s: float | None) -> Report:
        """With an interval the run is profiled, and its times are not for comparing."""
        pid, runner, modules = os.getpid(), self._runner, set(sys.modules)
        variables = thread_variables(os.environ)
        clocks.synchronise_gpus()
        descendants_s, busy_s = clocks.descendants_cpu_s(), clocks.machine_busy_s(self._order.allowed)
        with runner.profiled(interval_s) if interval_s else contextlib.nullcontext():
            own_s, start_s = clocks.own_cpu_s(), time.perf_counter()
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            runner.run()
            signal.signal(signal.SIGINT, previous)
            if os.getpid() != pid:  # the cell forked, and its child has run to the end
                _flush()
                os._exit(0)
            clocks.synchronise_gpus()
            end_s, own_s = time.perf_counter(), clocks.own_cpu_s() - own_s
        busy_after_s = clocks.machine_busy_s(self._order.allowed)
        cpu_s = own_s + clocks.descendants_cpu_s() - descendants_s
        runner.show()
        _flush()
        pools = describe_pools()
        imported = tuple(name for name in installed_modules() if name not in modules)
        return Report(
            start_s,
            end_s,
            cpu_s=max(0.0, cpu_s),
            machine_busy_s=None if busy_s is None or busy_after_s is None else busy_after_s - busy_s,
            before=self._before,
            after=settings_in_force(pools),
            pool_sizes={pool.library: pool.threads for pool in pools if pool.threads and pool.settable},
            error=runner.error,
            interrupted=runner.interrupted,
            fingerprint={} if interval_s else runner.fingerprint(),
            imported=imported if thread_variables(os.environ) == variables else (),
            profile=runner.profile if interval_s else None,
        )

    def _fetch(self, offset: int, size: int) -> bytes:
        self._kernel.send("read", (offset, size))
        message = receive(self._incoming)
        return message[1] if message and message[0] == "part" else b""


def _arrange_output(shown: bool) -> None:
    if not shown:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=shown)


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush() if stream else None
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
