"""numexpr's pool. Asked at import for more than its maximum, it starts one thread. Runs in any process."""

from __future__ import annotations

from collections.abc import Mapping

from nbcpu.model.threads import Ignored, Origin, Reason, Source
from nbcpu.runtimes.environment import count_in
from nbcpu.runtimes.runtime import Imported

_MAXIMUM, _USUAL_MAXIMUM = "NUMEXPR_MAX_THREADS", 64


class Numexpr(Imported):
    library = module_name = "numexpr"
    files = works_in = "interpreter"
    size_variables, other_variables = ("NUMEXPR_NUM_THREADS", "OMP_NUM_THREADS"), (_MAXIMUM,)
    resize_code, survives_fork = "numexpr.set_num_threads({})", True

    @classmethod
    def to_allow(cls, threads: int, env: Mapping[str, str]) -> dict[str, str]:
        return {_MAXIMUM: str(threads)} if threads > (count_in(env.get(_MAXIMUM)) or _USUAL_MAXIMUM) else {}

    def size(self) -> int | None:
        return int(self.module.get_num_threads())

    def size_at_load(self) -> int:
        return int(self.module.nthreads)  # what it was asked for, even in vain

    def most_threads(self) -> int:
        return int(self.module.MAX_THREADS)

    def resize(self, threads: int) -> None:
        self.module.set_num_threads(min(threads, self.most_threads()))

    def explain_size(self, size: int | None) -> tuple[Source, list[Ignored]]:
        asked, most = self.size_at_load(), self.most_threads()
        if size != 1 or asked <= most:
            return super().explain_size(size)
        name = (super().explain_size(asked)[0]).variable
        source = Source(Origin.OTHER, f"it refused {asked} threads, as {_MAXIMUM} is {most}")
        return source, [Ignored(name, str(asked), "1", Reason.INVALID)] if name else []
