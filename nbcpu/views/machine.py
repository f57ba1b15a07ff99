"""The machine, and the conditions of a run on it, as pairs of a name and a text. Runs in any process."""

from __future__ import annotations

from nbcpu.model.cpus import format_cpus
from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.model.threads import ThreadReport
from nbcpu.views.words import UNKNOWN, count, known, seconds, settings_label


def run_facts(profile: Profile) -> list[tuple[str, str]]:
    summary = profile.summary
    sampling = f"{profile.sources}, {count(summary.samples, 'sample')} of {seconds(profile.interval_s)}"
    return [
        *_machine_facts(profile.machine),
        ("Settings in force", settings_label(profile.settings, UNKNOWN)),
        ("Sampling", f"{sampling}, longest gap {seconds(summary.max_gap_s)}"),
        ("Capabilities", ", ".join(f"{name} {level}" for name, level in vars(profile.capabilities).items())),
    ]


def report_facts(report: ThreadReport) -> list[tuple[str, str]]:
    variables = " ".join(f"{name}={value}" for name, value in report.env.items()) or "none set"
    return [*_machine_facts(report.machine), ("Variables", variables)]


def _machine_facts(machine: Machine) -> list[tuple[str, str]]:
    layout = [(machine.sockets, "socket"), (machine.numa_nodes, "NUMA node"), (machine.physical_cores, "physical core")]
    sizes = [f"{noun}s unknown" if amount is None else count(amount, noun) for amount, noun in layout]
    quota = "none found" if machine.quota is None else f"{count(machine.quota, 'CPU')} ({known(machine.quota_source)})"
    facts = [
        ("Host", ", ".join(filter(None, [machine.host, machine.model, machine.platform]))),
        ("Topology", ", ".join([*sizes, count(len(machine.cpus), "logical CPU")])),
        ("Allowed CPUs", f"{format_cpus(machine.allowed)} ({len(machine.allowed)} of {len(machine.cpus)})"),
        ("cgroup quota", quota),
    ]
    if (machine.numa_nodes or 0) > 1:
        for node in sorted({place.node for place in machine.cpus if place.node is not None}):
            facts.append((f"Node {node}", format_cpus(place.cpu for place in machine.cpus if place.node == node)))
    if machine.versions:
        facts.append(("Versions", ", ".join(f"{name} {version}" for name, version in machine.versions.items())))
    return facts
