"""The causes that a failed `%threads --check` names."""

import os
from dataclasses import replace

import pytest

from nbcpu.api.check import name_causes
from nbcpu.model.findings import Finding, Fix
from nbcpu.system.describe import describe_machine
from tests import built
from tests.kernel import Kernel


def finding(code, cause, headline):
    return Finding(code, cause, "problem", headline, {}, None, Fix("")).followed_by("More words.")


def causes(found, *, threads, in_report=()):
    report = built.thread_report(findings=in_report)
    pools = (replace(report.pools[0], library="torch", threads=threads),)
    return " ".join(name_causes(replace(report, pools=pools), found, "torch", 8))


def test_every_cause_is_named_once():
    pool, mask = finding("single-core", "pool-size", "One thread."), finding("affinity-narrowed", None, "Confined.")
    assert causes([pool], threads=1, in_report=[mask]) == "One thread. Confined."
    assert causes([mask, finding("busy-machine", None, "Busy.")], threads=8, in_report=[mask]) == "Confined. Busy."
    assert causes([mask], threads=4).startswith("Confined. The pool of torch has only 4")
    assert causes([], threads=8) == "The cause is not clear."


@pytest.mark.live
@pytest.mark.skipif(len(describe_machine().allowed_physical) < 2, reason="needs two cores")
def test_a_small_pool_does_not_hide_a_narrow_mask():
    with Kernel() as kernel:
        kernel.run(f"import numpy\n%threads 1 --affinity {min(os.sched_getaffinity(0))} --check --quiet -o report")
        message = kernel.value("report.check.message")
    assert ("confined to CPU" in message, "pool of openblas" in message) == (True, True), message
