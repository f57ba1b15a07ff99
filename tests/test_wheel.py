import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.live

USE = """
import sys, time
sys.path += sys.argv[1:]
import nbcpu
with nbcpu.profile() as profile:
    time.sleep(0.5)
assert profile.summary.samples > 0 and profile.save("page.html").stat().st_size > 300_000  # with BokehJS
print(nbcpu.__file__)
"""


def test_a_wheel_works_outside_the_checkout(tmp_path):
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        Path(__file__).parents[1],
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "nbcpu/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "installed")
    # Without `site`, the editable install is not on the path, and the dependencies are added by hand.
    command = [sys.executable, "-S", "-c", USE, tmp_path / "installed", sysconfig.get_path("purelib")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stderr, done.stdout.strip()) == ("", str(tmp_path / "installed/nbcpu/__init__.py"))
