"""Messages on a pipe: a kind, and a pickled value. Both ends are always nbcpu's own processes."""

from __future__ import annotations

import pickle
import struct
import threading
from typing import IO, Any

_LENGTH = struct.Struct("<Q")

Message = tuple[str, Any]


class Sender:
    """Any thread may send. The pipe must be unbuffered."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        """Nothing happens if the other end is gone: the reading side hears of that."""
        body = pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL)
        data = memoryview(_LENGTH.pack(len(body)) + body)
        with self._lock:
            try:
                while data:
                    data = data[self._pipe.write(data) :]
            except (OSError, ValueError):
                return


def receive(pipe: IO[bytes]) -> Message | None:
    """The next message, or None if the other end is gone. It never reads ahead: forks share the pipe."""
    try:
        (length,) = _LENGTH.unpack(_read(pipe, _LENGTH.size))
        kind, value = pickle.loads(_read(pipe, length))
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        return None
    return kind, value


def _read(pipe: IO[bytes], size: int) -> bytes:
    parts = []
    while size:
        if not (part := pipe.read(min(size, 1 << 20))):
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
