"""Telling a busy wait by its machine code."""

import random
import struct

import pytest

from nbcpu.recording.probes.machine_code import calls_directly, is_waiting


def x86(text, at):
    filler = b"\x48\x01\xc8" * 50
    return is_waiting(filler + bytes.fromhex(text) + filler, len(filler) + at, "x86_64")


@pytest.mark.parametrize(
    ("code", "at", "waits"),
    [
        ("f390 498b00 4839f8 76f6", 5, True),  # pause; load; compare; jump back
        ("9090909090909090 488b0e 4885c9 75f0", 8, True),  # a run of nop in a loop
        ("8b07 85c0 74fa", 2, True),  # while (!*flag);
        ("660faef7 5d c3", 4, True),  # tpause; pop; ret: its caller has the loop
        ("488b00 4885c0 75f8", 3, False),  # walking a list
        ("8b07 4883c704 85c0 75f6", 2, False),  # searching an array
        ("90909090 4801c8 48ffca 75f8", 4, False),  # padding before a loop
        ("4801c8 48ffca 75f8 c3 90909090", 0, False),  # padding after it
        ("b8f3900000 4801c8", 5, False),  # the bytes of pause inside a constant
        ("f390 4801c8 48ffca 75f8 ebf4", 5, False),  # work inside a loop that also waits
    ],
)
def test_x86_code(code, at, waits):
    assert x86(code, at) is waits


@pytest.mark.parametrize(
    ("words", "at", "waits"),
    [
        ([0xD503203F, 0xB9400001, 0x34FFFFC1], 2, True),  # yield; ldr w1, [x0]; cbz back
        ([0xD5033FDF, 0xB9400001, 0x34FFFFC1], 1, True),  # isb
        ([0xB9400001, 0x6B02003F, 0x54000081, 0x91000463, 0xEB04007F, 0x54FFFF61], 3, True),  # libgomp's counted poll
        ([0xF9400000, 0xB5FFFFE0], 0, False),  # ldr x0, [x0]; cbnz: walking a list
        ([0xB8404401, 0x0B010042, 0xEB03001F, 0x54FFFFA1], 1, False),  # summing an array
        ([0xD2800F88, 0xD4000001, 0xD65F03C0], 2, True),  # sched_yield
    ],
)
def test_arm_code(words, at, waits):
    filler = [0x8B010000] * 32
    code = struct.pack(f"<{len(words) + 64}I", *filler, *words, *filler)
    assert is_waiting(code, 4 * (32 + at), "aarch64") is waits


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_chance_bytes_are_almost_never_waiting(architecture):
    generator = random.Random(1)
    assert sum(is_waiting(generator.randbytes(256), 128, architecture) for _ in range(5000)) <= 10


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_code_that_could_not_be_read_is_work(architecture):
    assert not is_waiting(b"", 128, architecture)


def test_direct_and_indirect_calls():
    assert calls_directly(bytes.fromhex("4c89f7e8882a0000"), "x86_64") is True
    assert calls_directly(bytes.fromhex("00004c89e741ffd5"), "x86_64") is False
    assert calls_directly(bytes(8), "x86_64") is None
    assert calls_directly(struct.pack("<II", 0, 0x94000010), "aarch64") is True
    assert calls_directly(struct.pack("<II", 0, 0xD63F0260), "aarch64") is False
