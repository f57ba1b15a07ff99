"""Hugging Face's tokenizers, whose Rayon pool reads its size at first use. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.files import is_named
from nbcpu.runtimes.runtime import Imported
from nbcpu.system import current_system


class Tokenizers(Imported):
    library = module_name = files = works_in = "tokenizers"
    size_variables, other_variables = ("RAYON_NUM_THREADS",), ("TOKENIZERS_PARALLELISM",)
    counts_quota = True

    def size(self) -> int | None:
        """No call tells it, so the workers are counted. Those of its asynchronous calls are Tokio's."""
        own = [each for each in current_system().threads(libraries=True) if is_named(self.files, each.library or "")]
        return sum(not thread.name.startswith("tokio-") for thread in own) or None
