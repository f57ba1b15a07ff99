"""The `WriteGuard` of Linux. Runs in the supervisor of trials."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nbcpu.system.linux.guard.caller import Caller, UnreadableError
from nbcpu.system.linux.guard.ownership import Ownership
from nbcpu.system.linux.guard.rules import Answer, RefusedError
from nbcpu.system.linux.guard.seccomp import Call, Listener
from nbcpu.system.write_guard import Change, Policy, Refusal, WriteGuard

T = TypeVar("T")

_SELF_TEST = [sys.executable, "-I", "-S", "-c", "open('/dev/null', 'w')"]


class SeccompGuard(WriteGuard):
    """Raises OSError where it cannot work. If the supervisor dies, guarded calls fail: they never go through."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._own, self._lock = policy, Ownership(), threading.Lock()
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        # A filter belongs to a thread and to what it starts, so one thread is set aside for launching.
        self._launcher = ThreadPoolExecutor(max_workers=1)
        self._listener = self.launch(Listener)
        threading.Thread(target=self._serve, daemon=True).start()
        if self.launch(lambda: subprocess.call(_SELF_TEST, stdout=sys.stderr)):
            raise OSError("the calls of a child cannot be read, as under Yama's stricter levels")

    def launch(self, start: Callable[[], T]) -> T:
        return self._launcher.submit(start).result()

    def created(self) -> dict[str, bool]:
        with self._lock:
            return self._own.existing()

    def disown(self, paths: Iterable[str]) -> None:
        with self._lock:
            self._own.disown(paths)

    def _serve(self) -> None:
        poller = select.poll()
        for descriptor in (self._listener.fileno(), self._own.events):
            if descriptor >= 0:
                poller.register(descriptor, select.POLLIN)
        while True:
            ready = dict(poller.poll())
            with self._lock, contextlib.suppress(OSError):  # the caller was killed or interrupted meanwhile
                if self._own.events in ready:
                    self._own.read_events()
                if self._listener.fileno() in ready:
                    start = time.perf_counter()
                    self._answer(self._listener.receive())
                    self.busy_s += time.perf_counter() - start

    def _answer(self, call: Call) -> None:
        try:
            with contextlib.closing(Caller(call.tid)) as caller:
                Answer(call, caller, self._listener, self._own, self._policy).give()
        except RefusedError as error:
            self._refuse(call, error.refusal)
        except UnreadableError:
            self._refuse(call, Refusal(Change.WRITE, None))
        except OSError as error:
            self._listener.fail(call, error.errno or errno.EIO)
        except Exception:  # a fault of ours must neither let the call through nor leave it waiting
            traceback.print_exc()
            self._listener.fail(call, errno.EIO)
        finally:
            os.umask(self._umask)  # an answer may have taken on the caller's

    def _refuse(self, call: Call, refusal: Refusal) -> None:
        if not self._policy.stop(refusal):
            self._listener.fail(call, errno.EROFS)
