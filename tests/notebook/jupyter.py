"""A real Jupyter server on loopback, and notebooks open on it in a Chromium that can reach nothing else."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.kernel import without_thread_variables

PATIENCE_MS = 90_000
_KERNEL_IS_READY = """() => {
    const session = window.jupyterapp?.shell.currentWidget?.sessionContext
    return session?.isReady && session.kernelDisplayStatus == "idle" && !document.getElementById("jupyterlab-splash")
}"""
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def serve(folder, classic=None):
    """Serves JupyterLab and Notebook 7 alike, or Notebook 6 from the Python `classic`. It writes only in `folder`."""
    homes = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "JUPYTERLAB_SETTINGS_DIR"]
    env = without_thread_variables() | {name: str(folder / name) for name in homes}
    for plugin, values in _SETTINGS.items():
        path = folder / "JUPYTERLAB_SETTINGS_DIR" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--ServerApp.root_dir={folder}",
        f"--IdentityProvider.token={secrets.token_hex()}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command = [classic, "-m", "nbclassic"] if classic else [sys.executable, "-m", "jupyterlab"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen([*command, *options], env=env, stdout=log, stderr=log)
    try:
        with sync_playwright() as playwright:
            chromium = shutil.which("chromium") or shutil.which("chromium-browser")
            offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            with playwright.chromium.launch(executable_path=chromium, args=[offline, "--no-proxy-server"]) as browser:
                expect.set_options(timeout=PATIENCE_MS)
                yield Server(folder, _address(process, folder), browser)
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def _address(process, folder):
    while process.poll() is None:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((folder / "JUPYTER_RUNTIME_DIR" / f"jpserver-{process.pid}.json").read_text())
        time.sleep(0.1)
    raise RuntimeError((folder / "server.log").read_text())


class Server:
    def __init__(self, folder, address, browser):
        self.folder, self.browser = folder, browser
        self.url, self.token = f"http://127.0.0.1:{address['port']}", address["token"]

    @contextlib.contextmanager
    def open(self, cells, *, front_end="lab", name=None, **looks):
        """A new notebook with these cells, or with None the saved one of this name."""
        name = name or f"{secrets.token_hex(4)}.ipynb"
        if cells is not None:
            kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
            notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
            notebook.metadata.kernelspec = kernelspec
            nbformat.write(notebook, self.folder / name)
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if front_end == "lab" else "notebooks"
        try:
            with self.browser.new_context(**{"viewport": {"width": 1400, "height": 1500}} | looks) as context:
                kind = ClassicNotebook if front_end == "classic" else Notebook
                yield kind(context.new_page(), self, f"{self.url}/{route}/{name}?token={self.token}", name)
        finally:
            for session in self._ask("GET", "sessions"):
                self._ask("DELETE", f"sessions/{session['id']}")

    def _ask(self, method, path):
        request = urllib.request.Request(f"{self.url}/api/{path}?token={self.token}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return json.loads(answer.read() or "null")


class Notebook:
    """`errors` and `outside` collect console errors, and requests beyond the server, from the first cell on."""

    is_ready, cells, editor, prompt = _KERNEL_IS_READY, ".jp-Notebook .jp-CodeCell", ".cm-content", ".jp-InputPrompt"

    def __init__(self, page, server, url, name):
        self.page, self.path = page, server.folder / name
        self.errors, self.outside = [], []
        page.set_default_timeout(PATIENCE_MS)
        page.goto(url)
        page.wait_for_function(self.is_ready)
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        local = (server.url, "data:", "blob:", "about:")
        page.on("request", lambda request: request.url.startswith(local) or self.outside.append(request.url))

    def cell(self, index):
        return self.page.locator(self.cells).nth(index)

    def run(self, index, *, wait=True):
        cell = self.cell(index)
        cell.locator(self.editor).click()
        self.page.keyboard.press("Control+Enter")
        if wait:
            expect(cell.locator(self.prompt)).to_have_text(re.compile(r"\[\d+\]"))
        return cell

    def save(self):
        before = self.path.stat().st_size
        self.page.keyboard.press("Control+s")
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while self.path.stat().st_size <= before and time.monotonic() < deadline:
            self.page.wait_for_timeout(100)
        self.page.wait_for_timeout(500)


class ClassicNotebook(Notebook):
    is_ready = "() => window.Jupyter?.notebook?.kernel?.info_reply?.status == 'ok' && Jupyter.WidgetManager"
    cells, editor, prompt = ".code_cell", ".CodeMirror", ".input_prompt"


def press(cell, name):
    cell.get_by_role("button", name=name, exact=True).first.click()


def expect_plots(cell):
    """BokehJS has drawn, in place of the still picture."""
    body = cell.locator("iframe").first.content_frame.locator("body")
    expect(body).to_have_attribute("data-drawn", "true")
    expect(body.locator("canvas").first).to_be_attached()


def expect_dead(cell):
    """The controls say that their kernel has gone, and take no click."""
    says = "(row) => getComputedStyle(row, '::before').content.includes('no longer work')"
    cell.page.wait_for_function(says, arg=cell.locator(".nbcpu-controls").first.element_handle())
    expect(cell.locator(".nbcpu-panel .jupyter-button").first).to_have_css("pointer-events", "none")


def slide_to_one(cell):
    cell.locator(".noUi-handle").press("Home")
