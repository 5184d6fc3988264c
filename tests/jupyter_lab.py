"""Real JupyterLab in Chromium. Import the fixtures `server` and `lab` into a test file.

Screenshots go to the folder that GPULAB_SCREENSHOTS names, if it is set.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

TIMEOUT_MS = int(os.environ.get("GPULAB_BROWSER_TIMEOUT_MS", 60_000))
# ipywidgets logs this for each widget of a kernel that is gone.
DEAD_WIDGET = "widget model not found"

WINDOW = {"width": 1100, "height": 1800}
# No other host can be reached. Playwright's routes could refuse them too, but turn the cache off.
FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FLAGS += ["--process-per-site"]


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The browser tests need {what}.")


@dataclass
class Server:
    url: str
    token: str
    folder: Path
    profile: object  # the browser's: its pages share a process, which compiles JupyterLab once


@pytest.fixture(scope="module")
def server(tmp_path_factory, request):
    """Started as a user would start it, with `gpulab lab`.

    A test file that sets EXTENSION = False gets a JupyterLab without gpulab's extension, and one
    that sets CHROMIUM_FLAGS gets a browser with those too.
    """
    if not chromium():
        missing("Chromium on PATH, or GPULAB_CHROMIUM")
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = (
        os.environ | {name: str(home / name) for name in folders} | {"GPULAB_DEVICE": "cpu"}
    )
    settings = home / "JUPYTER_CONFIG_DIR" / "labconfig" / "page_config.json"
    settings.parent.mkdir(parents=True)
    disabled = {
        "gpulab": not getattr(request.module, "EXTENSION", True),
        "@jupyterlab/apputils-extension:announcements": True,
    }
    settings.write_text(json.dumps({"disabledExtensions": disabled, "buildCheck": False}))
    options = [
        "--no-browser", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}",
        "--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
    ]  # fmt: skip
    start = "import sys; from gpulab.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", start, "lab", home / "work", *options]
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stderr=log) as process,
    ):
        url = f"http://127.0.0.1:{port}"
        try:
            for _ in range(600):
                assert process.poll() is None, (home / "log").read_text()
                try:
                    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                        f"{url}/api"
                    ).close()
                    break
                except OSError:
                    time.sleep(0.1)
            with open_browser(*getattr(request.module, "CHROMIUM_FLAGS", ())) as browser:
                profile = browser.new_context(viewport=WINDOW, reduced_motion="reduce")
                profile.new_page().goto(f"{url}/api")  # keeps the pages' one process alive
                yield Server(url, token, home / "work", profile)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:  # the server can wait for good on a busy kernel
                process.kill()


def chromium():
    first = os.environ.get("GPULAB_CHROMIUM", "chromium-headless-shell")
    names = first, "chromium", "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


class Lab:
    """`problems` collects console errors, and requests to anywhere but the server."""

    def __init__(self, server, page):
        self.server, self.page, self.problems = server, page, []
        self.allowed = []
        self.workspace = secrets.token_hex(4)
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on(
            "console",
            lambda m: m.type == "error" and self.problems.append(f"{m.text} {m.location}"),
        )
        page.on("request", self._note)

    def _note(self, request):
        if not request.url.startswith((self.server.url, "blob:", "data:")):
            self.problems.append(f"A request to {request.url}")

    def open(self, *cells):
        """Writes a new notebook with these code cells, and opens it."""
        blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        notebook = {
            "cells": [blank | {"id": f"c{i}", "source": source} for i, source in enumerate(cells)],
            "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
        self.open_text(json.dumps(notebook))

    def open_text(self, text):
        name = f"{self.workspace}.ipynb"
        self.path = self.server.folder / name
        self.path.write_text(text)
        self.page.goto(
            f"{self.server.url}/lab/workspaces/{self.workspace}/tree/{name}?token={self.server.token}"
        )
        self.wait_until_idle()
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def wait_until_idle(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'",
            polling=100,  # the default has the browser draw every frame
        )

    def command(self, name, **arguments):
        self.page.evaluate(
            """([name, args, limit]) => new Promise((resolve, reject) => {
                jupyterapp.commands.execute(name, args).then(() => resolve(), reject);
                setTimeout(() => reject(new Error(`${name} didn't end`)), limit);
            })""",
            [name, arguments, TIMEOUT_MS],
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def edit(self, index, source):
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(source)

    def run(self, index, source=None, wait=True):
        """Runs a cell, after typing `source` over it if that is given. Returns the cell."""
        self.page.evaluate(
            "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        if source is not None:
            self.edit(index, source)
        if wait:
            self.command("notebook:run-cell")
        else:
            self.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
        return self.cell(index)

    def save(self):
        self.command("docmanager:save")
        return self.path.stat().st_size

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_until_idle()

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_until_idle()

    def reopen(self):
        """As on another day: the notebook is saved, and opened with a new kernel."""
        self.save()
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.reload()
        self.wait_until_idle()

    def kernel_list(self):
        """Opens the side panel, and returns its rows."""
        self.page.evaluate("jupyterapp.shell.activateById('gpulab-kernels')")
        return self.page.locator(".gpulab-kernels button")

    def allow(self, *texts):
        """Console errors that hold one of these are no problem in this test."""
        self.allowed += texts

    def theme(self, name):
        """Light or Dark."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(
            f"body[data-jp-theme-name='JupyterLab {name}']", state="attached"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def screenshot(self, name, locator):
        if folder := os.environ.get("GPULAB_SCREENSHOTS"):
            self.page.wait_for_timeout(800)
            locator.screenshot(path=Path(folder, f"{name}.png"))


def open_tab(cell, title):
    cell.locator(".gpulab-tabs .lm-TabBar-tab", has_text=title).click()


def plot(cell, title):
    return cell.locator(f'[aria-label*="{title}"] canvas').first


@contextmanager
def open_browser(*flags):
    if not chromium():
        missing("Chromium on PATH, or GPULAB_CHROMIUM")
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        missing("Playwright")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=[*FLAGS, *flags])
        yield browser
        browser.close()


@pytest.fixture
def lab(server):
    with server.profile.new_page() as page:
        lab = Lab(server, page)
        yield lab
        lab.screenshot("last", lab.page.locator("#main"))
    problems = [each for each in lab.problems if not any(text in each for text in lab.allowed)]
    assert not problems, "\n".join(problems)
