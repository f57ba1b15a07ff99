"""XLA's pool for JAX, and for what TensorFlow compiles. It is sized at the first computation. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Imported


class Xla(Imported):
    library, module_name, title = "xla", "jax", "XLA"
    files = works_in = r"libjax_common|xla_extension"
    thread_names, worker_names = ("tf_XLA", "tf_pjrt"), "tf_XLAEigen.*"
    size_variables = ("PJRT_NPROC", "NPROC")

    def size(self) -> int | None:
        return self.named_workers() or None
