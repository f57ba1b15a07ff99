"""Recognise a long wait loop on x86-64 by its call to a function that only pauses. Runs in the sampler.

ONNX Runtime's loop looks through its queues between pauses, so a fifth of its samples show no hint nearby.
"""

from __future__ import annotations

import re
from collections.abc import Callable

_BEFORE, _AFTER = 2048, 320  # bytes around the sample: the loop's rarer branches lie well after the call
_CALL = re.compile(rb"\xe8(?=(...[\x00\xff]))", re.DOTALL)
_FUNCTION_BYTES = 96
_PAUSE_AND_RETURN = re.compile(rb"\xf3\x90(?:\x41?[\x58-\x5f]|\x48\x83\xc4.)*\xc3", re.DOTALL)


def is_near_pause_call(read: Callable[[int, int], bytes], address: int) -> bool:
    """`read` takes an address and a size, and gives nothing outside the library's code."""
    first = address - _BEFORE
    calls = _CALL.finditer(read(first, _BEFORE + _AFTER))
    targets = (first + call.end(1) + int.from_bytes(call[1], "little", signed=True) for call in calls)
    return any(_PAUSE_AND_RETURN.search(read(target, _FUNCTION_BYTES)) for target in targets)
