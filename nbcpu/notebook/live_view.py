"""The output that shows a profiled cell while it runs. Runs in the kernel.

It is put in place, empty, before the cell starts, and only updated from then on. An output that came later would cut
the cell's printing in two, and set off a pending `clear_output(wait=True)`.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any

from nbcpu.model.profile import Profile
from nbcpu.notebook.call import Call
from nbcpu.views.live import Frames, frame_html, waiting_html


class LiveView:
    """Any thread may show something. Once the view is closed, that does nothing."""

    def __init__(self, publisher: Any) -> None:
        self._publisher, self._parent = publisher, publisher.parent_header
        self._transient, self._pid = {"display_id": f"nbcpu-live-{uuid.uuid4().hex}"}, os.getpid()
        self._frames, self._is_open = Frames(), True
        publisher.publish({"text/html": waiting_html(), "text/plain": ""}, transient=self._transient)

    def show(self, profile: Profile) -> None:
        """The run so far, diagnosed, and perhaps merged from several hosts. Call it about once a second."""
        self.show_html(frame_html(self._frames.add(profile)))

    def show_html(self, html: str) -> None:
        self._update({"text/html": html, "text/plain": ""})

    def close(self) -> None:
        """Jupyter cannot take back one output, so an empty one stays."""
        self._update({"text/html": "", "text/plain": ""})
        self._is_open = False

    def _update(self, data: dict[str, str]) -> None:
        # Not through `publish`, which would flush the cell's streams, and may keep every frame in IPython's history.
        if self._is_open and os.getpid() == self._pid:
            publisher, content = self._publisher, {"data": data, "metadata": {}, "transient": self._transient}
            socket, topic = publisher.pub_socket, publisher.topic
            publisher.session.send(socket, "update_display_data", content, parent=self._parent, ident=topic)


@contextlib.contextmanager
def live_view(call: Call) -> Iterator[LiveView | None]:
    """Enter it just before the recording starts. None where nobody would see it, or it is not wanted."""
    view = None
    with contextlib.suppress(Exception):  # the cell and its report matter more
        view = LiveView(call.shell.display_pub) if _is_wanted(call) else None
    try:
        yield view
    finally:
        if view:
            with contextlib.suppress(Exception):
                view.close()


def _is_wanted(call: Call) -> bool:
    # A client that takes no input, as nbconvert and papermill, has nobody in front of it.
    is_attended = getattr(getattr(call.shell, "kernel", None), "_allow_stdin", False)
    is_captured = getattr(call.shell.display_pub, "session", None) is None
    is_static = os.environ.get("NBCPU_VIEW", "").strip().lower() == "static"
    return is_attended and call.running[0] is call and not (call.quiet or is_captured or is_static)
