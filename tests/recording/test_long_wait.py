"""The loop of ONNX Runtime 1.32, cut down to its call and the function that it calls."""

import pytest

from nbcpu.recording.probes.long_wait import is_near_pause_call

PAUSES, WORKS = bytes.fromhex("f30f1efa 4156 55 53 f390 5b 5d 415e c3"), bytes.fromhex("f30f1efa 53 f390 0f58c1 5b c3")


@pytest.mark.parametrize(
    ("function", "address", "expected"),
    [(PAUSES, 3744, True), (PAUSES, 5700, True), (PAUSES, 3500, False), (PAUSES, 6100, False), (WORKS, 3744, False)],
)
def test_only_code_near_the_call_counts(function, address, expected):
    code = function.ljust(4000, b"\0") + b"\xe8" + (-4005).to_bytes(4, "little", signed=True) + bytes(3000)
    assert is_near_pause_call(lambda start, size: code[start : start + size], address) is expected
