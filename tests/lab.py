"""Driving a real JupyterLab in Chromium, for tests, benchmarks and pictures."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000
expect.set_options(timeout=PATIENCE_MS)

_OPEN = "async path => { await window.jupyterapp.commands.execute('docmanager:open', {path}) }"
# Unlike closing, disposing does not ask whether to save.
_CLOSE = """() => {
    const shell = window.jupyterapp.shell;
    shell.currentWidget.dispose();
    shell.expandLeft();
}"""


def find_chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


class Lab:
    """A server started by `jaxviz lab`, and a browser. All its state stays under `home`."""

    def __init__(self, home, browser, url, token):
        self.home, self.browser, self.url, self.token = home, browser, url, token
        self.folder = home / "notebooks"
        self._idle_page = None

    def api(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}api/{path}", headers=headers, method=method)
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    @contextlib.contextmanager
    def notebook(self, *cells, name=None, dark=False, fresh=False, width=1280, height=1100):
        """Open a notebook of these cells, or the file `name`, and run all of it in a new kernel.

        Loading JupyterLab costs more than most tests, so notebooks take turns in one page. A dark
        one gets a page of its own, and so does a `fresh` one, which a test that reloads needs.
        """
        if name is None:
            name = f"{secrets.token_hex(4)}.ipynb"
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            code = list(map(nbformat.v4.new_code_cell, cells))
            nbformat.write(
                nbformat.v4.new_notebook(cells=code, metadata=kernel), self.folder / name
            )
        viewport = {"width": width, "height": height}
        is_shared = not (fresh or dark)
        if is_shared and self._idle_page:
            page, self._idle_page = self._idle_page, None
            page.set_viewport_size(viewport)
            page.evaluate(_OPEN, name)
        else:
            page = self._load(name, viewport, dark)
        try:
            notebook = Notebook(self, page)
            notebook.wait_for_kernel()
            notebook.command("notebook:run-all-cells")
            yield notebook
            if is_shared:  # Not reached after a failure, which may leave the page in any state.
                page.evaluate(_CLOSE)
                self._idle_page = page
        finally:
            if page is not self._idle_page:
                page.context.close()
            for session in self.api("sessions"):
                self.api(f"sessions/{session['id']}", "DELETE")

    def _load(self, name, viewport, dark):
        context = self.browser.new_context(
            viewport=viewport,
            color_scheme="dark" if dark else "light",
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        workspace = secrets.token_hex(4)
        page.goto(f"{self.url}lab/workspaces/{workspace}/tree/{name}?token={self.token}")
        return page


class Notebook:
    def __init__(self, lab, page):
        self.lab, self.page = lab, page

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle'")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name):
        self.page.evaluate("name => window.jupyterapp.commands.execute(name)", name)

    def restart(self):
        """Restart the kernel, and run all cells again."""
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()
        self.command("notebook:clear-all-cell-outputs")
        expect(self.page.locator(".jp-OutputArea-output")).to_have_count(0)
        self.command("notebook:run-all-cells")

    def value(self, expression):
        """The JSON value of an expression in the notebook's own kernel."""
        [session] = self.lab.api("sessions")
        client = BlockingKernelClient()
        runtime = self.lab.home / "runtime"
        client.load_connection_file(str(runtime / f"kernel-{session['kernel']['id']}.json"))
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            asked = {"value": f"__import__('json').dumps({expression}).encode().hex()"}
            reply = client.execute("", silent=True, user_expressions=asked, reply=True, timeout=90)
        finally:
            client.stop_channels()
        answer = reply["content"]["user_expressions"]["value"]
        assert answer["status"] == "ok", answer["evalue"]
        return json.loads(bytes.fromhex(answer["data"]["text/plain"].strip("'")))

    def explorer(self, index=0):
        explorer = ExplorerPage(self.page.locator(".jv-explorer").nth(index))
        explorer.root.scroll_into_view_if_needed()
        expect(explorer.root).to_have_class(re.compile("jv-live"))
        expect(explorer.root.locator(".gtitle:visible").first).to_be_visible()
        return explorer


class ExplorerPage:
    def __init__(self, root):
        self.root = root
        self.message = root.locator(".jv-message")
        self.selected = root.locator(".jv-title")
        self.layout_title = root.locator(".jv-side .gtitle")

    def part(self, name, index=0):
        return self.root.locator(f".jv-{name}:visible").nth(index)

    def field(self, name, index=0):
        return self.part(name, index).locator("input")

    def type(self, name, text, index=0):
        self.field(name, index).fill(text)
        self.field(name, index).press("Enter")

    def choose(self, name, label, index=0):
        self.part(name, index).locator("select").select_option(label=label)

    def press(self, label):
        self.root.get_by_role("button", name=label, exact=True).click()

    def row(self, label):
        named = self.root.page.locator("label").get_by_text(label, exact=True)
        return self.root.locator("[data-row]").filter(has=named)

    def click_row(self, label):
        self.row(label).click()


_SETTINGS = {
    "apputils-extension/themes": {"adaptive-theme": True},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def running_lab(home: Path):
    for name, settings in _SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(home / folder) for name, folder in folders.items()}
    command = [
        *(sys.executable, "-c", "from jaxviz.cli import main; main()", "lab", home / "notebooks"),
        *("--no-browser", "--ip=127.0.0.1", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
    ]
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        # The server logs this only after it has written the file that is read below.
        while "To access the server" not in (text := (home / "server.log").read_text()):
            assert server.poll() is None, text
            assert time.monotonic() < deadline, text
            time.sleep(0.1)
        info = json.loads((home / "runtime" / f"jpserver-{server.pid}.json").read_text())
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=find_chromium())
            yield Lab(home, browser, info["url"], info["token"])
            browser.close()
    finally:
        server.terminate()
        server.wait(60)
