"""Notice a click on one button while the main thread is busy. Runs in the kernel.

Unless the front end uses subshells, a widget's messages queue behind the running cell. So the messages are looked at
as they come off the socket. None is taken or changed: each is handled later, as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

_LONGEST_CLICK = 400  # bytes of a message's content


class ClickWatch:
    """`on_click` may be called on any thread. In a kernel that is built differently, it is never called."""

    def __init__(self, kernel: Any, widget_id: str, on_click: Callable[[], None]) -> None:
        self._stream = getattr(kernel, "shell_stream", None)
        self._receive = getattr(self._stream, "_recv_callback", None)  # pyzmq has no public way to add a second
        self._words, self._on_click = (widget_id.encode(), b'"click"'), on_click
        self._is_read_by_main = getattr(self._stream, "io_loop", None) is kernel.io_loop
        if self._stream and self._receive:
            self._stream._recv_callback = self._look

    def poll(self) -> None:
        """On the main thread. In ipykernel 6 no other reads the socket."""
        if self._stream and self._receive and self._is_read_by_main:
            self._stream.flush()

    def close(self) -> None:
        if self._stream and self._receive and self._stream._recv_callback == self._look:
            self._stream._recv_callback = self._receive

    def _look(self, frames: Sequence[Any]) -> Any:
        content = bytes(frames[-1]) if len(frames[-1]) <= _LONGEST_CLICK else b""
        if all(word in content for word in self._words):
            self._on_click()
        return self._receive and self._receive(frames)
