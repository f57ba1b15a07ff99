"""Which modules are the notebook's tooling, which are libraries, and which are the user's own."""

import sys
from types import ModuleType

import pytest

from nbcpu.experiments.inputs import modules

INSTALLED = "/env/lib/python3/site-packages"


@pytest.mark.parametrize(
    ("name", "folder", "kind"),
    [
        ("coverage.control", INSTALLED, "tooling"),
        ("_pydevd_bundle", INSTALLED, "tooling"),
        ("parsons", INSTALLED, "library"),
        ("nbcpu_plugin", INSTALLED, "library"),
        ("coverage_cfg", "/project", "own"),
        ("jedi", "/project", "own"),
        ("run__main__", "/project", "own"),
        ("config", "/project/my-site-packages-notes", "own"),
    ],
)
def test_a_module_is_known_by_its_whole_name_and_its_place(monkeypatch, name, folder, kind):
    module = ModuleType(name)
    module.__file__ = f"{folder}/{name}.py"
    monkeypatch.setitem(sys.modules, name, module)
    assert (name in modules.installed_modules(), modules.is_users_own(name)) == (kind == "library", kind == "own")
