import os

import psutil
from hypothesis import given
from hypothesis import strategies as st

from nbcpu.system.linux import procfs
from nbcpu.system.linux.memory import parse_mappings

counts = st.integers(0, 2**63)


@given(st.binary(max_size=15), st.lists(counts, min_size=50, max_size=50))
def test_stat_is_read_whatever_the_name_holds(name, numbers):
    stat = procfs.parse_stat(b"7 (%s) S %s\n" % (name, " ".join(map(str, numbers)).encode()))
    field = dict(enumerate(numbers, start=4))  # numbered as in proc_pid_stat(5)
    assert stat.name == name.decode("utf-8", "backslashreplace")
    assert (stat.state, stat.parent, stat.page_faults) == ("S", field[4], field[10] + field[12])
    assert (stat.user_ticks, stat.sys_ticks, stat.child_user_ticks, stat.child_sys_ticks) == tuple(numbers[10:14])
    assert (stat.threads, stat.start_ticks, stat.resident_pages, stat.cpu) == tuple(field[n] for n in (20, 22, 24, 39))


@given(st.binary() | st.text("cpu0123 ()\n:-").map(str.encode))
def test_garbage_is_unknown_and_never_an_error(data):
    assert procfs.parse_stat(data[:60]) is None
    assert procfs.parse_schedstat(data) is None or len(data.split()) == 3
    assert all(idle <= total for idle, total in procfs.parse_cpu_times(data).values())
    assert all(value >= 0 for value in procfs.parse_counters(data).values())
    assert all("x" in mapping.permissions for mapping in parse_mappings(data, b"x"))


@given(st.dictionaries(st.integers(0, 511), st.lists(counts, min_size=10, max_size=10)))
def test_cpus_keep_their_numbers_when_some_are_offline(cpus):
    lines = ["cpu  1 2 3 4 5 6 7 8 9 10", *(f"cpu{cpu} {' '.join(map(str, ticks))}" for cpu, ticks in cpus.items())]
    times = procfs.parse_cpu_times("\n".join([*lines, "intr 1 2 3 4 5 6 7 8"]).encode())
    assert times == {cpu: (ticks[3] + ticks[4] + ticks[7], sum(ticks[:8])) for cpu, ticks in cpus.items()}


def test_mapped_paths_may_hold_spaces_and_be_deleted():
    (mapping,) = parse_mappings(b"10-20 r-xp 0a 08:01 3   /my dir/lib\xff.so (deleted)\n20-30 rw-p 0 0:0 0\n", b"x")
    assert (mapping.start, mapping.end, mapping.offset, os.fsencode(mapping.path)) == (
        16,
        32,
        10,
        b"/my dir/lib\xff.so",
    )


def test_the_real_stat_agrees_with_psutil():
    stat, process = procfs.parse_stat(procfs.read("/proc/self/stat")), psutil.Process()
    assert (stat.parent, stat.forked) == (process.ppid(), False)
    assert abs(stat.user_ticks * procfs.TICK_S - process.cpu_times().user) < 0.1
