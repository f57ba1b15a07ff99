"""State that lives in libraries, such as random generators. Read in the kernel, and restored in a trial."""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from typing import Any

# For each: the module, the function that reads it, and the one that sets it.
_STATES = (
    ("random", "getstate", "setstate"),
    ("numpy.random", "get_state", "set_state"),
    ("sys", "getrecursionlimit", "setrecursionlimit"),
    ("sys", "getswitchinterval", "setswitchinterval"),
    ("torch", "get_rng_state", "set_rng_state"),
    ("torch", "get_default_dtype", "set_default_dtype"),
    ("torch", "get_default_device", "set_default_device"),
    ("torch", "is_grad_enabled", "set_grad_enabled"),
    ("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    ("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    ("torch", "are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
    ("torch", "_C._get_mkldnn_enabled", "_C._set_mkldnn_enabled"),
    ("torch", "_C._get_cudnn_benchmark", "_C._set_cudnn_benchmark"),
    ("torch", "get_num_interop_threads", "set_num_interop_threads"),
    ("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
)
_CUDA_STATES = (
    ("torch", "cuda.current_device", "cuda.set_device"),  # first: the generator is the current device's
    ("torch", "cuda.get_rng_state", "cuda.set_rng_state"),
)

Ambient = list[tuple[str, str, str, Any]]


def read_ambient() -> Ambient:
    torch = sys.modules.get("torch")
    states = []
    for module, getter, setter in _STATES + (_CUDA_STATES if torch and torch.cuda.is_initialized() else ()):
        with contextlib.suppress(Exception):  # not imported, or a version without it
            states.append((module, getter, setter, operator.attrgetter(getter)(sys.modules[module])()))
    if "multiprocessing" in sys.modules:
        method = sys.modules["multiprocessing"].get_start_method(allow_none=True)
        states.append(("multiprocessing", "", "", method))
    return states


def restore_ambient(states: Ambient) -> None:
    for name, getter, setter, value in states:
        with contextlib.suppress(Exception):
            module = importlib.import_module(name)
            if name == "multiprocessing":
                module.set_start_method(value, force=True)
            # A needless call is not harmless: some can be made only once, and some import for a second.
            elif getter.endswith("state") or operator.attrgetter(getter)(module)() != value:
                operator.attrgetter(setter)(module)(value)
