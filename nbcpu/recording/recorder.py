from nbcpu.recording.client.recorder import Cell as Cell, Recorder as Recorder  # noqa: I001  # MOVED
