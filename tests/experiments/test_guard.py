"""A re-run leaves the user's files as they were, whatever writes to them. Linux holds the guard here."""

import errno
import fcntl
import importlib.util
import os
import re
import shutil
import sqlite3
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest

from tests.experiments.notebook import DRIVER, Notebook, contents, eventually

pytestmark = pytest.mark.live

SETUP = """import ctypes, fcntl, multiprocessing, os, pathlib, shutil, socket, sqlite3, subprocess, tarfile, tempfile
path = 'runs/model.pt'"""
SYSCALL = "ctypes.CDLL(None, use_errno=True).syscall"


def plant(folder):
    (folder / "runs").mkdir()
    (folder / "runs/model.pt").write_text("weights")
    (folder / "runs/empty").mkdir()
    (folder / "latest").symlink_to("runs/model.pt")
    database = sqlite3.connect(folder / "runs/log.db")
    database.executescript("create table log(n); insert into log values (7)")
    database.close()
    return contents(folder)


@pytest.fixture
def files(notebook, tmp_path):
    notebook.run(SETUP)
    return plant(tmp_path)


def assert_stopped(answer, name):
    assert answer.error == "WriteRefusedError", answer
    assert name in answer.message
    assert "--allow-writes" in answer.message


CHANGES = [
    "open(path, 'w')",
    "open('latest', 'a')",
    "open('runs/../runs/./model.pt', 'r+')",
    "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "os.open('model.pt', os.O_WRONLY, dir_fd=os.open('runs', os.O_RDONLY))",
    "open(f'/proc/self/fd/{os.open(path, os.O_RDONLY)}', 'w')",
    "open(f'/dev/fd/{os.open(path, os.O_RDONLY)}', 'w')",
    "os.chdir('runs')\nopen('/proc/self/cwd/model.pt', 'w')",
    "os.symlink(path, 'mine')\nopen('mine', 'w')",
    "os.truncate(path, 0)",
    "os.remove(path)",
    "os.rmdir('runs/empty')",
    "os.rename(path, 'moved')",
    "os.rename('runs', 'moved')",
    "open('draft', 'w').close()\nos.replace('draft', path)",
    "open('draft', 'w').close()\nctypes.CDLL(None).renameat2(-100, b'draft', -100, path.encode(), 2)",
    "os.link(path, 'hard')",
    "os.chmod('latest', 0o600)",
    "os.fchmod(os.open(path, os.O_RDONLY), 0o600)",
    "os.chown(path, -1, os.getgid() + 1)",
    "os.fchown(os.open(path, os.O_RDONLY), os.getuid() + 1, -1)",
    "os.chmod('model.pt', 0o600, dir_fd=os.open('runs', os.O_RDONLY))",
    "os.chown('model.pt', -1, os.getgid() + 1, dir_fd=os.open('runs', os.O_RDONLY))",
    "os.utime(path, (0, 0))",
    "os.utime(os.open(path, os.O_RDONLY))",
    "os.setxattr(path, 'user.note', b'1')",
    "fcntl.ioctl(os.open(path, os.O_RDONLY), 0x40086602, bytes(8))",
    "shutil.rmtree('runs', ignore_errors=True)",
    "try: open(path, 'w')\nexcept BaseException: pass",
    "with sqlite3.connect('runs/log.db') as db: db.execute('insert into log values (1)')",
    "with tarfile.open('runs.tar', 'w') as tar: tar.add('runs')\n!rm -r runs",
    "!sed -i s/w/W/ runs/model.pt",
    "subprocess.run('setsid sh -c \"echo >> runs/model.pt\"', shell=True)",
    "def save(): open(path, 'w')\nchild = multiprocessing.get_context('fork').Process(target=save)\n"
    "child.start()\nchild.join()",
]


def test_a_change_is_stopped_and_the_file_named(notebook, files, tmp_path):
    """Each is a row of one search, whose trials share a supervisor and a server."""
    notebook.run("change = None")
    cell = "\n".join(f"if change == {n}:\n{textwrap.indent(code, '    ')}" for n, code in enumerate(CHANGES))
    values = ",".join(map(str, range(len(CHANGES))))
    _, *rows = notebook.tune(cell, params=[f"change={values}"], budget=250, once=True).trials
    for code, row in zip(CHANGES, rows, strict=True):
        assert re.match(f"Stopped .* {re.escape(str(tmp_path))}/runs.*--allow-writes", str(row["reason"])), code
    assert contents(tmp_path) == files


WRITERS = {
    "pandas": "pandas.DataFrame({'a': [1]}).to_parquet(old)",
    "pandas ": "pandas.DataFrame({'a': [1]}).to_feather(old)",
    "polars": "polars.DataFrame({'a': [1]}).write_parquet(old)",
    "h5py": "h5py.File(old, 'w')",
    "cv2": "cv2.imwrite(old, numpy.zeros((1, 1), 'u1'))",
    "lightgbm": "lightgbm.train({'verbose': -1}, lightgbm.Dataset(numpy.eye(3), [0, 1, 0]), 1).save_model(old)",
    "joblib": "joblib.Parallel(2)(joblib.delayed(lambda: open(old, 'a').write('.'))() for _ in range(2))",
}


@pytest.mark.parametrize("library", WRITERS)
def test_native_writers_and_spawned_workers_are_stopped(notebook, tmp_path, library):
    (tmp_path / "old.png").write_text("old")
    before = contents(tmp_path)
    assert_stopped(notebook.rerun(f"import numpy, {library}\nold = 'old.png'\n{WRITERS[library]}"), "old.png")
    assert contents(tmp_path) == before


def test_calls_that_the_guard_cannot_follow_fail_as_on_an_older_linux(notebook, files, tmp_path):
    cell = f"""how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_TRUNC, 0, 0)
for arguments in [(437, -100, path.encode(), how, 24), (425, 1, ctypes.create_string_buffer(120)), (463, 0, 0)]:
    print({SYSCALL}(*arguments), os.strerror(ctypes.get_errno()))"""
    assert notebook.printed(cell).splitlines() == ["-1 Function not implemented"] * 3
    assert contents(tmp_path) == files


def test_calls_that_would_fail_anyway_fail_as_usual(notebook, files, tmp_path):
    cell = """for attempt in ("open(path, 'x')", "os.mkdir('runs')", "os.remove('no')", "os.remove('')",
        "os.rmdir('runs')",
        "open('no/file', 'w')", "open(path + '/file', 'w')", "open('runs', 'w')", "os.open('no', os.O_WRONLY)",
        "os.symlink('loop', 'loop') or open('loop', 'w')", "os.fchmod(999, 0)", "open('n' * 300, 'w')"):
    try: eval(attempt)
    except OSError as error: print(error.errno)"""
    guarded = notebook.printed(cell)
    (tmp_path / "loop").unlink()
    assert contents(tmp_path) == files
    assert guarded == notebook.run(cell).stdout.strip()
    assert len(guarded.split()) == 12


def test_a_trial_may_do_anything_to_what_it_made_and_all_of_it_goes(notebook, files, tmp_path):
    cell = """open(os.devnull, 'w').write(open(path).read())
os.makedirs('runs/new/deep', exist_ok=True)
os.umask(0o027)
with open('runs/new/a', 'w') as file: file.write('#!/bin/sh\\necho ran')
print(oct(os.stat('runs/new/a').st_mode), os.get_inheritable(os.open('runs/new/b', os.O_CREAT | os.O_WRONLY, 0o444)))
os.chmod('runs/new/a', 0o700), os.utime('runs/new/a'), os.link('runs/new/a', 'runs/new/hard')
os.rename('runs/new', 'runs/renamed')
os.mkfifo('fifo'), os.symlink('runs/renamed/a', 'soft'), socket.socket(socket.AF_UNIX).bind('socket')
shutil.copytree('runs/renamed', 'copied'), shutil.copy2(path, 'copied/a'), os.replace('copied/a', 'copied/b')
unnamed = os.open('.', os.O_TMPFILE | os.O_WRONLY)
ctypes.CDLL(None).linkat(-100, b'/proc/self/fd/%d' % unnamed, -100, b'named', 0x400)
os.close(unnamed), open('named', 'a').close()
with sqlite3.connect('new.db') as db: db.executescript('pragma journal_mode=wal; create table t(n)')
with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(), tempfile.TemporaryFile():
    subprocess.run(f'./soft; tar -C runs -cf {folder}/t renamed && tar -xf {folder}/t && rm -r renamed', shell=True)
multiprocessing.Lock(), multiprocessing.RawArray('i', 9)
open('/dev/stdout', 'w').write('fine');"""
    answer = notebook.rerun(cell)
    assert (answer.stdout.split(), answer.stderr) == (["0o100640", "False", "ran", "fine"], "")
    assert "Kept" not in str(answer.profile["notices"])
    result = notebook.assert_tunes()
    assert any("Removed what the trials created" in notice for notice in result.notices)
    assert contents(tmp_path) == files


def test_a_database_can_be_queried(notebook, files, tmp_path):
    answer = notebook.rerun("print(*sqlite3.connect('runs/log.db').execute('select n from log'))")
    assert (answer.error, answer.stdout) == (None, "(7,)\n")
    assert any("log.db could be read, but not written" in notice for notice in answer.profile["notices"])
    assert notebook.rerun("sqlite3.connect('runs/log.db')\n1 / 0").error == "CellFailedError"
    assert contents(tmp_path) == files


def test_a_database_with_a_write_ahead_log_can_be_queried_while_the_kernel_has_it_open(notebook, files, tmp_path):
    notebook.run("held = sqlite3.connect('runs/log.db')")
    notebook.run("held.executescript('pragma journal_mode=wal; insert into log values (8)')")
    before = contents(tmp_path)
    assert notebook.printed("print(*sqlite3.connect('runs/log.db').execute('select n from log'))") == "(7,) (8,)"
    assert_stopped(notebook.rerun("sqlite3.connect('runs/log.db').executescript('delete from log')"), "log.db")
    assert contents(tmp_path) == before
    notebook.run("held.close()")


def test_lmdbs_lock_file_is_as_on_a_read_only_disk_where_a_reader_does_without(notebook, files, tmp_path):
    (tmp_path / "lock.mdb").write_bytes(bytes.fromhex("dec0efbe") + bytes(60))
    before, opening = contents(tmp_path), "os.open('lock.mdb', os.O_RDWR | os.O_CREAT)"
    assert notebook.printed(f"try: {opening}\nexcept OSError as error: print(error.errno)") == str(errno.EROFS)
    assert_stopped(notebook.rerun(opening), "lock.mdb")
    assert contents(tmp_path) == before


def test_an_empty_lock_file_can_be_locked_but_not_written(notebook, files, tmp_path):
    (tmp_path / "data.lock").touch()
    (tmp_path / "uv.lock").write_text("versions")
    before = contents(tmp_path)
    opening = "lock = os.open('data.lock', os.O_RDWR | os.O_CREAT | os.O_TRUNC)\n"
    locking = opening + "fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)\nprint('held')"
    with (tmp_path / "data.lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert notebook.rerun(locking).message.startswith("BlockingIOError")
    assert notebook.printed(locking) == "held"
    assert_stopped(notebook.rerun(opening + "os.write(lock, b'1')"), "data.lock")
    assert_stopped(notebook.rerun("open('uv.lock', 'w+')"), "uv.lock")
    assert contents(tmp_path) == before


def test_setting_the_mode_or_the_owner_that_a_file_has_is_no_change(notebook, files, tmp_path):
    cell = "status = os.stat(path)\nos.chmod(path, status.st_mode)\nos.chown(path, status.st_uid, -1)"
    assert notebook.printed(cell) == ""
    assert contents(tmp_path) == files


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_can_tell_its_status(notebook, files, tmp_path):
    notebook.run("!git init -q . && git add runs/model.pt\nos.utime(path, (0, 0))")  # the index is now out of date
    before = contents(tmp_path)
    assert notebook.printed("os.system('git status --short --untracked-files=no');") == "A  runs/model.pt"
    assert contents(tmp_path) == before


def test_caches_stay_writable_but_no_folder_that_only_looks_like_one(notebook, tmp_path):
    for name in ("hf/hub/index", "hf/results", "__pycache__/a.pyc", "my__pycache__/a", "torchinductor_mine/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("old")
        answer = notebook.rerun(f"open({name!r}, 'w').write('new')", env={"HF_HOME": str(tmp_path / "hf")})
        is_cache = name in ("hf/hub/index", "__pycache__/a.pyc")
        assert (answer.error is None, (tmp_path / name).read_text()) == (is_cache, "new" if is_cache else "old")
    assert_stopped(notebook.rerun("open('hf/results', 'w')", env={"XDG_CACHE_HOME": str(tmp_path)}), "results")


def test_allow_writes_lets_it_and_removes_nothing(notebook, files, tmp_path):
    notebook.copy("open(path, 'a').write('!')\nopen('log', 'a').write('.');", allow_writes=True)
    assert notebook.printed() == notebook.printed() == ""
    assert [(tmp_path / name).read_text() for name in ("runs/model.pt", "log")] == ["weights!!", ".."]


def test_a_re_run_keeps_its_files_until_the_next_unless_the_user_changes_them(notebook, tmp_path):
    notebook.copy(
        "import os\nos.mkdir('out')\nopen(f'out/{os.getpid()}', 'x').write('a')\nopen('new', 'a').write('b');"
    )
    for _ in range(2):
        assert f"created {tmp_path}/new, {tmp_path}/out." in notebook.rerun().profile["notices"][0]
        assert ((tmp_path / "new").read_text(), len(list((tmp_path / "out").iterdir()))) == ("b", 1)
    (tmp_path / "new").chmod(0o600)
    assert_stopped(notebook.rerun(), "new")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_a_file_that_a_variable_holds_open_is_gone_in_the_next_run(notebook, tmp_path):
    result = notebook.assert_tunes("log = open('log', 'x')")
    assert not any("warm-up" in notice for notice in result.notices)
    assert contents(tmp_path) == {}


class Meanwhile:
    """Runs a cell that stops at `pause()`, acts as the user, and lets the cell go on."""

    def __init__(self, notebook, folder):
        self.notebook, self.fifo = notebook, folder.with_suffix(".fifo")
        os.mkfifo(self.fifo)
        notebook.run(f"import os\ndef pause(): open({str(self.fifo)!r}).read()")

    def __call__(self, cell, act):
        def user():
            with open(self.fifo, "w"):
                act()

        thread = threading.Thread(target=user, daemon=True)
        thread.start()
        return self.notebook.rerun(cell)


@pytest.fixture
def meanwhile(notebook, tmp_path):
    return Meanwhile(notebook, tmp_path)


@pytest.mark.parametrize(
    "then", ["for name in os.listdir('in'): os.rename(f'in/{name}', f'in/{name}.done')", "os.rename('in', 'done')"]
)
def test_a_file_that_the_user_saves_in_mid_run_is_the_users(meanwhile, tmp_path, then):
    answer = meanwhile(f"os.mkdir('in')\npause()\n{then}", lambda: (tmp_path / "in/notes").write_text("mine"))
    assert_stopped(answer, "in/notes")
    assert f"Kept {tmp_path}/in" in answer.message
    assert (tmp_path / "in/notes").read_text() == "mine"


def append(path):
    with path.open("a") as file:
        file.write("mine")


def save_over(path):
    path.with_name("draft").write_text("mine")
    path.with_name("draft").replace(path)


def remake(path):
    path.unlink()  # the new file tends to get the same inode number
    path.write_text("mine")


@pytest.mark.parametrize("touch", [append, save_over, remake, lambda path: path.chmod(0o600)])
@pytest.mark.parametrize("then", ["os.remove('log')", "os.abort()"], ids=["cell", "clean-up"])
def test_a_new_file_that_the_user_touches_in_mid_run_is_never_removed(meanwhile, tmp_path, touch, then):
    cell = f"import resource\nresource.setrlimit(4, (0, 0))\nlog = open('log', 'w')\npause()\nlog.close()\n{then}"
    answer = meanwhile(cell, lambda: touch(tmp_path / "log"))
    assert answer.error == ("CrashError" if "abort" in then else "WriteRefusedError")
    assert (tmp_path / "log").exists()


def test_a_new_file_that_the_user_has_open_is_kept_and_named(meanwhile, tmp_path):
    opened = []
    answer = meanwhile(
        "open('log', 'w').close()\npause()\nos._exit(1)", lambda: opened.append((tmp_path / "log").open("a"))
    )
    opened[0].close()
    assert f"Kept {tmp_path}/log" in answer.message
    assert (tmp_path / "log").exists()


def test_a_search_does_not_start_on_a_cell_that_inserts(notebook, files, tmp_path):
    cell = "with sqlite3.connect('runs/log.db') as db: db.execute('insert into log values (1)')"
    assert_stopped(notebook.tune(cell), "log.db")
    assert contents(tmp_path) == files


def test_the_jobs_of_a_trial_share_their_files(notebook, tmp_path):
    notebook.assert_tunes("import os\nos.makedirs('out', exist_ok=True)\nopen('out/log', 'a')", jobs=2)
    assert contents(tmp_path) == {}


def test_a_search_says_first_how_often_it_may_run_and_keeps_to_it(notebook, tmp_path):
    os.mkfifo(tmp_path / "count")
    counter = os.open(tmp_path / "count", os.O_RDWR)
    notebook.copy("open('count', 'w').write('.')")
    first_lines = notebook.run(f"{DRIVER}.tune(budget=5)").stdout.partition("Trying")[0]
    assert "Network services are not" in first_lines
    assert 4 <= len(os.read(counter, 9999)) <= int(re.search(r"will run at most (\d+) times", first_lines)[1])
    os.close(counter)


def test_a_dead_supervisor_lets_nothing_through(meanwhile, notebook, files, tmp_path):
    daemon = "setsid sh -c 'while kill -0 {}; do sleep 0.05; done; rm runs/model.pt' > /dev/null &"
    cell = f"""supervisor = __import__('psutil').Process().parent().ppid()
os.system({daemon!r}.format(supervisor))
__import__('time').sleep(0.2)
os.kill(supervisor, 9)"""
    assert notebook.rerun(cell).error == "CrashError"
    assert not eventually(lambda: contents(tmp_path) != files, 1)


def test_a_user_without_root_is_guarded_too(tmp_path):
    """Root stays the owner of the interpreter's files, but loses every capability."""
    prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    (tmp_path / "read-only").touch(0o444)
    files = plant(tmp_path)
    with Notebook(cwd=tmp_path, prefix=prefix) as kernel:
        kernel.run(SETUP)
        for cell in CHANGES[-5:]:
            assert_stopped(kernel.rerun(cell), f"{tmp_path}/runs")
        cell = (
            "os.mkdir('out')\nos.write(os.open('out/a', os.O_CREAT | os.O_WRONLY, 0o400), b'a')\nos.chmod('out', 0o500)"
        )
        assert kernel.rerun(cell + "\nos._exit(1)").error == "CrashError"
        assert kernel.rerun("open('read-only', 'a')").message.startswith("PermissionError")
    assert contents(tmp_path) == files


@pytest.fixture
def temporary():
    """A short path. A loader's workers bind sockets in it, and past 107 bytes the loader waits for them for ever."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs transformers and accelerate")
def test_a_hugging_face_trainer_with_workers_and_checkpoints_is_tuned(tmp_path, temporary):
    cell = """config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
arguments = TrainingArguments('out', max_steps=4, save_steps=1, save_total_limit=2, dataloader_num_workers=2)
data = [{'input_ids': torch.ones(4, dtype=int), 'labels': 1}] * 32
Trainer(BertForSequenceClassification(config), arguments, train_dataset=data).train()
assert sorted(os.listdir('out')) == ['checkpoint-3', 'checkpoint-4']"""
    (work := tmp_path / "work").mkdir()
    with Notebook({"TMPDIR": str(temporary), "HF_HUB_OFFLINE": "1"}, cwd=work) as kernel:
        kernel.run("import os, torch\nfrom transformers import BertConfig, BertForSequenceClassification")
        kernel.run("from transformers import Trainer, TrainingArguments")
        before = set(temporary.iterdir())
        result = kernel.assert_tunes(cell)
        assert not any("Kept" in notice or "warm-up" in notice for notice in result.notices)
        assert (contents(work), set(temporary.iterdir())) == ({}, before)
