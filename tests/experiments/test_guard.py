"""A re-run leaves the user's files as they were."""

import importlib.util

import pytest


def contents(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def files(notebook, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/model.pt").write_text("weights")
    (tmp_path / "latest").symlink_to("runs/model.pt")
    notebook.run("import multiprocessing, os, pathlib, shutil, tempfile\npath = 'runs/model.pt'")
    return contents(tmp_path)


@pytest.mark.parametrize(
    "cell",
    [
        "open(path, 'w')",
        "open('latest', 'a')",
        "pathlib.Path(path).write_bytes(b'')",
        "os.open(path, os.O_RDWR)",
        "os.truncate(path, 0)",
        "os.remove(path)",
        "os.remove('model.pt', dir_fd=os.open('runs', os.O_RDONLY))",
        "os.rename(path, 'moved')",
        "open('draft', 'w').close()\nos.replace('draft', path)",
        "shutil.copy('/etc/passwd', path)",
        "shutil.rmtree('runs', ignore_errors=True)",
        "try: open(path, 'w')\nexcept BaseException: pass",
        "def save(): open(path, 'w')\nchild = multiprocessing.get_context('fork').Process(target=save)\n"
        "child.start()\nchild.join()",
    ],
)
def test_a_change_is_stopped_and_the_file_named(notebook, files, tmp_path, cell):
    answer = notebook.rerun(cell)
    assert answer.error == "WriteRefusedError"
    assert f"{tmp_path}/runs" in answer.message
    assert "--allow-writes" in answer.message
    assert contents(tmp_path) == files


def test_allow_writes_lets_it(notebook, files, tmp_path):
    notebook.copy("open(path, 'a').write('!')\nopen('log', 'a').write('.');", allow_writes=True)
    assert notebook.printed() == notebook.printed() == ""
    assert contents(tmp_path) == files | {"runs/model.pt": b"weights!!", "latest": b"weights!!", "log": b".."}


def test_reading_devices_and_its_own_files_are_free(notebook, files, tmp_path):
    cell = """open(os.devnull, 'w').write(open(path).read())
os.makedirs('runs', exist_ok=True)
with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(), tempfile.TemporaryFile():
    os.system(f'touch {folder}/native')
    open(f'{folder}/native', 'w').close()
open('/dev/stdout', 'w').write('fine');"""
    assert notebook.printed(cell) == "fine"
    assert contents(tmp_path) == files


def test_new_files_neither_fail_the_next_run_nor_pile_up(notebook, files, tmp_path):
    notebook.copy("os.mkdir('out')\nopen(f'out/{os.getpid()}', 'x').write('a')\nopen('new', 'a').write('b');")
    for _ in range(2):
        answer = notebook.rerun()
        assert f"{tmp_path}/new, {tmp_path}/out." in answer.profile["notices"][0]
        assert ((tmp_path / "new").read_text(), len(list((tmp_path / "out").iterdir()))) == ("b", 1)
    result = notebook.tune(threads="1", budget=5)
    assert {trial["status"] for trial in result.trials} == {"ok"}
    assert any("Removed what the trials created" in notice for notice in result.notices)
    assert contents(tmp_path) == files


def test_a_new_file_that_the_user_then_changed_is_the_users(notebook, tmp_path):
    notebook.printed("open('new', 'w').write('a')")
    (tmp_path / "new").write_text("edited")
    assert notebook.rerun().error == "WriteRefusedError"
    assert (tmp_path / "new").read_text() == "edited"


def test_a_search_does_not_start_on_a_cell_that_overwrites(notebook, files):
    assert notebook.tune("open(path, 'w')").error == "WriteRefusedError"


def test_torch_save_is_covered(torch_kernel, tmp_path):
    torch_kernel.run(f"from torch import save\nold, new = {str(tmp_path / 'old.pt')!r}, {str(tmp_path / 'new.pt')!r}")
    torch_kernel.run("save(1, old)")
    before = contents(tmp_path)
    answer = torch_kernel.rerun("save(2, new)\nsave(3, new)\nprint(torch.load(new))\nsave(4, old)")
    assert (answer.error, answer.stdout) == ("WriteRefusedError", "3\n")
    assert "old.pt" in answer.message
    assert contents(tmp_path)["old.pt"] == before["old.pt"]


def test_torch_save_is_covered_where_the_cell_imports_torch(torch_kernel, notebook, files, tmp_path):
    assert notebook.rerun("import torch\ntorch.save(1, path)").error == "WriteRefusedError"
    assert contents(tmp_path) == files


@pytest.mark.parametrize(
    ("library", "call"),
    [
        ("cv2", "cv2.imwrite('old.png', __import__('numpy').zeros((1, 1), 'u1'))"),
        ("pyarrow.parquet", "pyarrow.parquet.write_table(pyarrow.table({'a': [1]}), 'old.png')"),
        ("torch", "torch.jit.save(torch.jit.script(torch.nn.ReLU()), 'old.png')"),
        ("safetensors.torch", "safetensors.torch.save_file({}, 'old.png')"),
    ],
)
def test_other_native_writers_are_covered(notebook, tmp_path, library, call):
    if not all(importlib.util.find_spec(name) for name in library.split(".") if name != "parquet"):
        pytest.skip(f"needs {library}")
    (tmp_path / "old.png").write_text("old")
    assert notebook.rerun(f"import {library}\n{call}").error == "WriteRefusedError"
    assert (tmp_path / "old.png").read_text() == "old"
