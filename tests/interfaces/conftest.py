import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from helpers import COLORS, TINY, write_classes, write_image
from playwright.sync_api import expect, sync_playwright

import partnet
from partnet.serve.app import create_app
from partnet.serve.server import create_listener, create_server, get_url

BROWSER_TIMEOUT_MS = 60_000
MAIN_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from partnet.cli.app import main; main()"


@pytest.fixture(scope="session")
def markup_data(tmp_path_factory):
    """A manifest and its model, with names that would be markup or a formula if they were not escaped."""
    root = tmp_path_factory.mktemp("markup")
    class_names = {"red": "<b>x</b>", "green": "=1+1", "blue": "blue"}
    rows = [
        f"{path},{class_names[path.parent.name]},{split}"
        for split, count, seed in (("train", 8, 0), ("test", 3, 1))
        for path in sorted(write_classes(root / split, count, seed).glob("*/*"))
    ]
    rows.append(f"{write_image(root / '<b>y.png', COLORS['red'], 50)},blue,test")
    manifest = root / "images.csv"
    manifest.write_text("\n".join(["path,label,split", *rows]))
    return SimpleNamespace(root=root, manifest=manifest, model=partnet.train(manifest, root / "model", settings=TINY))


@pytest.fixture
def start_server():
    """Return a function that serves an application on a loopback port, in a thread, until the test ends."""

    def start(app, port=0):
        listener = create_listener("127.0.0.1", port)
        server = create_server(app, listener)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)

        def stop():
            server.should_exit = server.force_exit = True
            thread.join()

        handle = SimpleNamespace(url=get_url(listener), port=listener.getsockname()[1], stop=stop)
        thread.start()
        cleanup.callback(stop)
        return handle

    with ExitStack() as cleanup:
        yield start


@pytest.fixture
def start_process_without_torch():
    """Return a function that starts a serving subcommand where torch cannot be imported, and returns its URL too."""

    def start(*arguments):
        command = [sys.executable, "-c", MAIN_WITHOUT_TORCH, *map(str, arguments)]
        process, log = cleanup.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True)), ""
        cleanup.callback(process.kill)
        for line in process.stderr:
            if match := re.search(r"Ready at (\S+)", log := log + line):
                return process, match[1]
        pytest.fail(log)

    with ExitStack() as cleanup:
        yield start


@pytest.fixture(scope="session")
def markup_explainer(markup_data):
    return partnet.Explainer(markup_data.model, markup_data.manifest)


@pytest.fixture
def server(start_server, markup_explainer):
    return start_server(create_app(markup_explainer))


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install Chromium, or set CHROMIUM to its path.")
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A page 390 pixels wide. A script error, a blocked resource or horizontal overflow fails the test."""
    context, errors = browser.new_context(viewport={"width": 390, "height": 844}), []
    context.set_default_timeout(BROWSER_TIMEOUT_MS)
    context.on("weberror", lambda error: errors.append(error.error.message))
    context.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page = context.new_page()
    yield page
    overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    context.close()
    assert not errors
    assert overflow <= 0
