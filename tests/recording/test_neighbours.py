"""Other busy processes are named, and the machine's processes are listed only when some are busy."""

import dataclasses
import os

from nbcpu.diagnosis.diagnose import diagnose
from nbcpu.model.profile import Neighbour
from nbcpu.recording.events import Window
from nbcpu.recording.probes.neighbours import NeighbourProbe
from nbcpu.system import current_system
from tests.diagnosis.steady import simulate
from tests.streams import team, two_sockets


class Machine:
    """Process 1 is the workload, 3 is confined to another CPU, and 4 sleeps."""

    now, listings = 0.0, 0

    def process_times(self):
        self.listings += 1
        return {(1, "python"): self.now, (2, "ffmpeg"): 50 + self.now, (3, "far"): self.now, (4, "idle"): 9.0}

    def affinity(self, pid):
        return (7,) if pid == 3 else None


def watch(load, windows=10):
    machine, events = Machine(), []
    probe = NeighbourProbe(machine, (0, 1), events.append)
    for index in range(windows):
        machine.now = (index + 1) / 4
        probe.read(Window(index / 4, machine.now, [], {0: load / 4, 7: 0.25}), {1}, last=index == windows - 1)
    return machine.listings, events


def test_only_a_busy_stranger_on_our_cpus_is_named_even_in_a_short_run():
    assert watch(1.0, windows=2)[1][-1].busiest == (Neighbour(2, "ffmpeg", 0.25),)


def test_a_quiet_machine_is_never_listed_and_a_busy_one_seldom():
    assert watch(0.1) == (0, [])
    assert 2 <= watch(1.0, windows=400)[0] < 30


def test_this_process_is_among_the_real_ones():
    assert [cpu_s > 0 for (pid, _), cpu_s in current_system().process_times().items() if pid == os.getpid()] == [True]


def test_the_finding_names_those_that_explain_the_load_and_no_bystander():
    def message(*neighbours):
        record = simulate(two_sockets(8), team(8, range(8), work=0.5, wait=0.5), others=0.5)
        return diagnose(dataclasses.replace(record, neighbours=neighbours)).findings[0].message

    assert message(Neighbour(7, "ffmpeg", 6.0), Neighbour(8, "sshd", 0.1)).endswith("was `ffmpeg` (pid 7).")
    assert "could not be named" in message(Neighbour(8, "sshd", 0.1))
