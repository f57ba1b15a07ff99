import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbcpu.api.files import check_writable, load_profile, save_profile
from nbcpu.model.errors import NbcpuError
from tests import built

RECORD = built.profile()


def test_the_suffix_chooses_the_format(tmp_path):
    assert load_profile(save_profile(RECORD, tmp_path / "a b.nbcpu")) == RECORD
    assert save_profile(RECORD, tmp_path / "a.HTML").read_bytes().startswith(b"<!doctype html>")
    assert json.loads(save_profile(RECORD, tmp_path / "a.json").read_bytes())["traceEvents"]
    assert len(os.listdir(tmp_path)) == 3


def test_a_tilde_is_the_home_folder_and_checking_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert check_writable("~/run.nbcpu") == tmp_path / "run.nbcpu"
    assert not os.listdir(tmp_path)
    save_profile(RECORD, "~/run.nbcpu")
    assert load_profile("~/run.nbcpu") == RECORD


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("run.txt", "must end in .nbcpu or .html or .json"),
        ("missing/run.nbcpu", "folder does not exist"),
        ("folder.nbcpu", "is a folder"),
        ("pipe.nbcpu", "not a regular file"),
        ("x" * 300 + ".nbcpu", "too long"),
        ("a\0.nbcpu", "null"),
    ],
)
def test_a_path_that_cannot_be_written_is_refused_with_the_reason(tmp_path, name, reason):
    (tmp_path / "folder.nbcpu").mkdir()
    os.mkfifo(tmp_path / "pipe.nbcpu")
    with pytest.raises(NbcpuError, match=reason):
        check_writable(tmp_path / name)


def test_saving_keeps_a_link_and_the_file_s_mode(tmp_path):
    real, link = tmp_path / "real.nbcpu", tmp_path / "link.nbcpu"
    real.touch(0o600)
    link.symlink_to(real)
    save_profile(RECORD, link)
    assert link.is_symlink()
    assert (load_profile(real), real.stat().st_mode & 0o777) == (RECORD, 0o600)


@pytest.mark.live
def test_a_write_that_fails_midway_leaves_the_old_file_and_no_other(tmp_path):
    target = tmp_path / "run.nbcpu"
    target.write_text("old")
    script = f"""
import resource
from nbcpu.api.files import save_profile
from tests import built
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
save_profile(built.profile(), {str(target)!r})
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.stderr.endswith("run.nbcpu': File too large\n")
    assert (os.listdir(tmp_path), target.read_text()) == (["run.nbcpu"], "old")


@pytest.mark.parametrize(("name", "reason"), [("missing.nbcpu", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, reason):
    with pytest.raises(NbcpuError, match=f"cannot read .*{reason}"):
        load_profile(tmp_path / name)
