"""ONNX Runtime, which has a pool for each session and no setting for them all. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Runtime


class OnnxRuntime(Runtime):
    library, title, files, fork_join = "onnxruntime", "ONNX Runtime", r"(lib)?onnxruntime\w*", True
    spin_cure = 'Make the session with `options.add_session_config_entry("session.intra_op.allow_spinning", "0")`.'
