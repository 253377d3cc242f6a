import csv
import io
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from partnet.serve.app import create_app

DISPATCH_TRANSFER = """([bytes, type]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "image.png"));
    const EventType = type === "drop" ? DragEvent : ClipboardEvent;
    document.dispatchEvent(new EventType(type, {dataTransfer: data, clipboardData: data}));
}"""


@pytest.fixture
def image_paths(markup_data):
    return sorted(markup_data.root.glob("train/*/*"))[::4]


@pytest.fixture
def page(page, server):
    page.goto(server.url)
    expect(page.get_by_role("button", name="All 3 classes")).to_be_visible()
    return page


def download_rows(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").press("Enter")
    return list(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))


def hold_requests_after(page, passed_count):
    """Let `passed_count` predictions through, and return the list that collects the later ones."""
    seen, held = [], []

    def handle(route):
        seen.append(route)
        route.continue_() if len(seen) <= passed_count else held.append(route)

    page.route("**/predict?*", handle)
    return held


def test_page_works_by_keyboard_and_escapes_names(page, server, markup_data):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("filechooser", lambda _: None)  # A key press does not wait for the listener, so it is added early.
    red, green = (next(markup_data.root.glob(f"train/{name}/*")).read_bytes() for name in ("red", "green"))
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    files = {"<b>y.png": red, "green.png": green, "=notes.txt": b"?"}
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()])

    expect(page.get_by_role("status")).to_have_text("2 of 3 classified, 1 failed")
    expect(page.locator(".tile-title")).to_have_text(["<b>x</b>", "=1+1", "Failed"])
    page.get_by_role("listbox").press("Enter")
    expect(page.get_by_text("Most similar in <b>x</b>").first).to_be_visible()
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    assert not {"x", "y.png"} & set(page.locator("b").all_inner_texts())
    page.keyboard.press("Escape")

    assert [(row["path"], row["label"], bool(row["error"])) for row in download_rows(page)] == [
        ("<b>y.png", "<b>x</b>", False),
        ("green.png", "'=1+1", False),
        ("'=notes.txt", "", True),
    ]
    page.get_by_role("button", name="All 3 classes").press("Enter")
    expect(page.locator("#class-options > * > :first-child")).to_contain_text(["<b>x</b>", "=1+1", "blue"])
    page.keyboard.type("1+\n")
    expect(page.locator(".tile-name")).to_have_text(["green.png"])
    assert all(url.startswith((server.url, "data:", "blob:")) for url in requested_urls)


def test_dropped_and_pasted_files_of_one_name_get_distinct_rows(page, markup_data):
    for count, (event_type, color) in enumerate([("drop", "blue"), ("paste", "red")], 1):
        content = next(markup_data.root.glob(f"train/{color}/*")).read_bytes()
        page.evaluate(DISPATCH_TRANSFER, [list(content), event_type])
        expect(page.get_by_role("status")).to_have_text(f"{count} of {count} classified")
    rows = download_rows(page)
    assert [(row["path"], row["label"]) for row in rows] == [("image.png", "blue"), ("image.png (2)", "<b>x</b>")]


def test_dropped_directory_yields_its_images(page, image_paths, tmp_path):
    for name in ("card/a/1.png", "card/b/1.png", "card/.hidden.png", "card/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(image_paths[0].read_bytes())
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path / "card")], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": event_type, "x": 100, "y": 400, "data": data})
    expect(page.get_by_role("status")).to_have_text("2 of 2 classified")
    expect(page.locator(".tile-name")).to_have_text(["card/a/1.png", "card/b/1.png"])
    expect(page.locator("#notice")).to_contain_text("1 file, such as card/notes.txt")


def test_server_stop_is_counted_and_retry_replaces_failed_rows(
    page, server, start_server, markup_explainer, image_paths
):
    held_routes = hold_requests_after(page, 2)
    page.set_input_files("#file-input", image_paths)
    expect(page.get_by_role("status")).to_have_text("2 of 6 classified, 4 waiting")
    server.stop()
    for route in held_routes:
        route.continue_()
    page.unroute_all()
    expect(page.get_by_role("status")).to_have_text("2 of 6 classified, 4 failed")
    expect(page.locator("#failures")).to_contain_text("The server cannot be reached.")

    start_server(create_app(markup_explainer), server.port)
    page.get_by_role("button", name="Retry failed images").click()
    expect(page.get_by_role("status")).to_have_text("6 of 6 classified")
    assert [row["label"] for row in download_rows(page)] == ["blue", "blue", "'=1+1", "'=1+1", "<b>x</b>", "<b>x</b>"]


def test_download_and_reload_during_a_batch_lose_nothing(page, image_paths):
    hold_requests_after(page, 2)
    page.set_input_files("#file-input", image_paths)
    expect(page.get_by_role("status")).to_have_text("2 of 6 classified, 4 waiting")
    assert [row["error"].startswith("Still waiting") for row in download_rows(page)] == [False] * 2 + [True] * 4

    page.route("**/predict?*", lambda route: route.continue_())  # Takes precedence for new requests.
    page.reload()
    expect(page.get_by_role("status")).to_have_text("6 of 6 classified")
    assert all(row["label"] for row in download_rows(page))


def test_plain_text_500_and_hung_server_are_named(page, image_paths):
    page.route("**/predict?*", lambda route: route.fulfill(status=500, body="Internal Server Error"))
    page.set_input_files("#file-input", image_paths[0])
    expect(page.locator("#failures")).to_contain_text("HTTP 500")

    page.clock.install()
    hold_requests_after(page, 0)
    with page.expect_request("**/predict?*"):
        page.get_by_role("button", name="Retry failed images").click()
    page.clock.fast_forward("02:01")
    expect(page.locator("#failures")).to_contain_text("did not respond within 120 seconds")


def test_unfamiliar_leads_in_the_grid_and_the_explanation(page, markup_data, image_paths):
    content = io.BytesIO()
    Image.new("RGB", (96, 72), "yellow").save(content, "PNG")
    assert markup_data.model.predict(content.getvalue()).unfamiliar
    page.set_input_files("#file-input", image_paths[0])
    expect(page.get_by_role("status")).to_have_text("1 of 1 classified")
    page.get_by_label("Sort order").select_option("Most confident first")
    page.set_input_files("#file-input", {"name": "a.png", "mimeType": "image/png", "buffer": content.getvalue()})
    expect(page.locator(".tile-title")).to_have_text(["blue", "Unfamiliar"])
    page.get_by_text("Nearest class").click()
    expect(page.locator("#details .dialog-body h2")).to_have_text("Unfamiliar")
