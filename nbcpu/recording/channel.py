"""JSON messages, one a line, over a pair of pipes. Neither side can be made to wait for ever by the other."""

from __future__ import annotations

import json
import os
import queue
import select
import threading
from typing import Any

from nbcpu.recording.window import clock

Message = dict[str, Any]


class Channel:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._buffer = bytearray()
        self._chunks: queue.SimpleQueue[bytes] | None = None
        if os.name == "posix":
            os.set_blocking(outgoing, False)
        else:  # Windows cannot wait on a pipe with a time limit
            self._chunks = queue.SimpleQueue()
            threading.Thread(target=self._pump, args=(self._chunks,), name="nbcpu-channel", daemon=True).start()

    def send(self, message: Message, timeout_s: float = 30.0) -> None:
        """Raises OSError if the other side is gone, or takes nothing for that long."""
        data = memoryview(json.dumps(message).encode() + b"\n")
        while data:
            if self._chunks is None and not _ready(self._outgoing, select.POLLOUT, timeout_s):
                raise TimeoutError("the pipe is full")
            data = data[os.write(self._outgoing, data) :]

    def receive(self, timeout_s: float | None) -> Message | None:
        """None if nothing came in time. Raises EOFError once the other side is gone."""
        deadline = None if timeout_s is None else clock() + timeout_s
        while (end := self._buffer.find(b"\n")) < 0:
            chunk = self._read(None if deadline is None else max(deadline - clock(), 0.0))
            if chunk is None:
                return None
            if not chunk:
                raise EOFError
            self._buffer += chunk
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return dict(json.loads(line))

    def _read(self, timeout_s: float | None) -> bytes | None:
        if self._chunks is None:
            return os.read(self._incoming, 1 << 20) if _ready(self._incoming, select.POLLIN, timeout_s) else None
        try:
            return self._chunks.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _pump(self, chunks: queue.SimpleQueue[bytes]) -> None:
        try:
            while chunk := os.read(self._incoming, 1 << 20):
                chunks.put(chunk)
        except OSError:
            pass
        chunks.put(b"")


def _ready(descriptor: int, event: int, timeout_s: float | None) -> bool:
    if descriptor < 1024 and event == select.POLLIN:  # select's limit; poll counts only whole milliseconds
        return bool(select.select([descriptor], [], [], timeout_s)[0])
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))
