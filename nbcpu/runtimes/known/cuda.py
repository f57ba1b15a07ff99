"""CUDA: its driver, in which a thread that waits for the GPU spins, and the GPUs that it shows. Runs in any process."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbcpu.runtimes.files import is_named
from nbcpu.runtimes.runtime import Runtime

_VISIBLE, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


class Cuda(Runtime):
    library, files, thread_names = "cuda", r"libcuda\w*", ("cuda",)
    other_variables = (_VISIBLE, _ORDER)


class Device(NamedTuple):
    """A GPU as NVML lists it, which is in the order of the PCI bus and takes no notice of CUDA's variables."""

    number: int
    name: str
    uuid: str = ""
    is_split: bool = False  # into MIG instances


def is_gpu_driver(library: str) -> bool:
    """For a path, or a library's name in a profile."""
    return is_named("libcuda", library)


def usable_gpus(devices: Sequence[Device], env: Mapping[str, str]) -> set[Device]:
    """Of the GPUs that a process may open, those that its variables leave it. In doubt, all that they could mean."""
    if _VISIBLE not in env:
        return set(devices)
    # By default CUDA counts the fastest first, and how it counts MIG instances depends on the driver.
    is_in_order = env.get(_ORDER) == "PCI_BUS_ID" or len({device.name for device in devices}) == 1
    is_in_order &= not any(device.is_split for device in devices)
    usable: set[Device] = set()
    for word in map(str.strip, env[_VISIBLE].split(",")):
        if number := re.match(r"\+?[0-9]{1,9}", word):
            meant = devices[int(number[0]) :][:1] if is_in_order else devices
        elif word.startswith("MIG-"):
            meant = [device for device in devices if device.is_split]
        else:
            meant = [device for device in devices if word.startswith("GPU-") and device.uuid.startswith(word)]
        if not meant:  # CUDA stops at the first that names no GPU
            break
        usable.update(meant)
    return usable
