"""Key latency and memory of the review page with many images, on synthetic features. Needs Linux and Chromium."""

import argparse
import os
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.common import print_result
from partnet.data.sources import Reading, read_inputs
from partnet.serve.review.app import create_review_app
from partnet.serve.review.inputs import collect_items
from partnet.serve.review.labels_file import Decision, LabelsFile
from partnet.serve.review.session import Change, ReviewSession
from partnet.serve.server import create_listener, create_server, get_url

CLASS_COUNT, FEATURE_DIM = 50, 384
KEYS = ("Enter", ",", ".", "ArrowDown", "Enter", "Backspace", "PageDown", "Enter")
# For each key: the time in its handlers and layout, and the time until the next frame has been produced.
RECORD_LATENCY = """() => {
    window.latencies = [];
    let start;
    addEventListener("keydown", () => (start = performance.now()), true);
    addEventListener("keydown", (event) => {
        document.body.offsetHeight;
        const handlerMs = performance.now() - start;
        requestAnimationFrame(() => setTimeout(() => latencies.push([handlerMs, performance.now() - event.timeStamp])));
    });
}"""


def create_session(directory: Path, image_count: int) -> ReviewSession:
    random = np.random.default_rng(0)
    Image.fromarray(random.integers(0, 255, (12, 16, 3), np.uint8)).resize((640, 480)).save(directory / "source.jpg")
    (directory / "images").mkdir()
    for index in range(image_count):
        os.link(directory / "source.jpg", directory / "images" / f"{index}.jpg")
    labels = np.arange(image_count) % CLASS_COUNT
    features = random.normal(size=(CLASS_COUNT, FEATURE_DIM))[labels] + 3 * random.normal(
        size=(image_count, FEATURE_DIM)
    )
    items = collect_items(read_inputs(directory / "images", Reading()), Reading(), ())
    session = ReviewSession(LabelsFile(directory / "labels.csv"), items, features.astype(np.float32), None)
    session.apply_changes([Change(items[index].id, Decision(f"class {labels[index]}"), "") for index in range(200)])
    return session


def measure_keys(page: Page, key_count: int) -> dict:
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    for index in range(key_count):
        page.keyboard.press(KEYS[index % len(KEYS)])
        page.wait_for_timeout(100)
    expect(page.locator("#save-status")).to_contain_text("Saved", timeout=60_000)
    handler_ms, frame_ms = np.array(page.evaluate("latencies.splice(0)")).T
    metrics = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
    devtools.send("HeapProfiler.collectGarbage")
    return {
        "handler_ms": np.percentile(handler_ms, [50, 95, 100]).round(1).tolist(),
        "frame_ms": np.percentile(frame_ms, [50, 95, 100]).round(1).tolist(),
        "page_cpu_ms_per_key": round(1000 * metrics["TaskDuration"] / key_count, 1),
        "page_heap_mb": round(devtools.send("Runtime.getHeapUsage")["usedSize"] / 1e6, 1),
        "dom_elements": page.locator("*").count(),
        "server_mb": int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024,
    }


def measure_cpu_ms(function) -> int:
    start = time.process_time()
    function()
    return round(1000 * (time.process_time() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--keys", type=int, default=100, help="Key presses in each of three rounds.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        session = create_session(Path(directory), options.images)
        cpu_ms = {
            "next_query": measure_cpu_ms(lambda: session.get_next_query(as_group=False)),
            "save": measure_cpu_ms(lambda: session.apply_changes([])),
        }
        print_result("server CPU ms", **cpu_ms)
        listener = create_listener("127.0.0.1", 0)
        server = create_server(create_review_app(session, None), listener)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(get_url(listener))
        page.locator(".cell").first.wait_for()
        page.get_by_role("button", name="All images").click()
        expect(page.locator("#hint")).to_contain_text("shown", timeout=60_000)
        page.evaluate(RECORD_LATENCY)
        for _ in range(3):
            print_result("keys", **measure_keys(page, options.keys))
        browser.close()
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    main()
