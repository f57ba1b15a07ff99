import pytest

from nbcpu.model.merge import merge, start_offsets
from tests import built

START = built.profile().started_at


def test_one_profile_is_left_as_it_is():
    record = built.profile()
    assert merge([record]) is record


def test_totals_are_summed_and_wall_time_spans_the_hosts():
    first, second = built.profile(host="a"), built.profile(4, 4, host="b", started_at=START + 0.5)
    merged = merge([first, second])
    assert merged.summary.cpu_s == first.summary.cpu_s + second.summary.cpu_s
    assert merged.summary.wall_s == pytest.approx(0.5 + second.summary.wall_s)
    assert [core.host for core in merged.cores] == ["a"] * 2 + ["b"] * 4
    assert [finding.evidence["host"] for finding in merged.findings] == ["b", "a"]
    assert merged.findings[0].message.startswith("On b: ")


def test_hosts_of_one_name_stay_apart_also_when_merged_again():
    merged = merge([merge([built.profile(), built.profile()]), built.profile(), built.profile()])
    hosts = ["node#1", "node#2", "node#3", "node#4"]
    assert [part.machine.host for part in merged.parts] == hosts
    for table in (merged.cores, merged.threads, merged.pools, merged.processes):
        assert sorted({row.host for row in table}) == hosts


def test_a_total_that_one_host_lacks_is_unknown_and_one_estimate_makes_all_estimates():
    record = built.profile()
    assert merge([record, built.with_summary(record, spin_s=None, spin_method=None)]).summary.spin_s is None
    summary = merge([record, built.with_summary(record, spin_method="estimated", outcome="error")]).summary
    assert (summary.spin_method, summary.outcome) == ("estimated", "error")


def test_recordings_that_do_not_overlap_start_together_and_say_so():
    merged = merge([built.profile(), built.profile(started_at=START + 3600)])
    assert start_offsets(merged.parts) == [0, 0]
    assert "do not overlap" in merged.notices[0]


def test_a_recording_or_a_host_name_given_twice_is_pointed_out():
    assert "more than once" in merge([built.profile(), built.profile()]).notices[1]
    assert "same name" in merge([built.profile(), built.profile(4)]).notices[1]
    assert len(merge([built.profile(host="a"), built.profile(host="b")]).notices) == 1
