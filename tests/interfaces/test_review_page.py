import csv
import re

import httpx
import pytest
import timm
import torch
from helpers import COLORS, TINY, write_image
from playwright.sync_api import expect

import partnet
from partnet.serve import server


@pytest.fixture
def create_review_app(cli, monkeypatch):
    """Return a function that runs `partnet review` in this process, and returns its application unserved."""

    def create(*arguments):
        applications = []
        monkeypatch.setattr(server, "run_server", lambda application, *_: applications.append(application))
        result = cli("review", *arguments, "--port=0", "--float32")
        assert result.code == 0, result.err
        return applications[0]

    return create


@pytest.fixture
def review_url(markup_data, create_review_app, start_server, tmp_path):
    """A review of ten labelled test images with a model. `<b>y.png` is red, and labelled blue."""
    lines = markup_data.manifest.read_text().splitlines()
    (tmp_path / "test.csv").write_text("\n".join(line for line in lines if not line.endswith(",train")))
    options = "--model", markup_data.root / "model", "--examples", markup_data.manifest
    return start_server(create_review_app(tmp_path / "test.csv", "-o", tmp_path / "labels.csv", *options)).url


def read_saved_rows(page, path):
    expect(page.locator("#save-status")).to_contain_text("Saved")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_saved_decisions(page, path):
    rows = read_saved_rows(page, path)
    return {row["path"]: row["label"] or row["review_status"] for row in rows if row["review_status"] != "unreviewed"}


def get_current_color(page):
    return page.locator(".current .tile-name").inner_text().partition("-")[0]


def test_whole_loop_from_no_labels_survives_a_kill(page, create_review_app, start_process_without_torch, tmp_path):
    for index in range(60):
        name, color = list(COLORS.items())[index % 3]
        write_image(tmp_path / "card" / f"{name}-{index}.png", color, index)
    image_contents = {path: path.read_bytes() for path in (tmp_path / "card").iterdir()}
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), tmp_path / "backbone")
    labels_path = tmp_path / "labels.csv"
    arguments = tmp_path / "card", "-o", labels_path, f"--backbone=local-dir:{tmp_path / 'backbone'}"
    create_review_app(*arguments)  # Fills the feature cache.
    process, url = start_process_without_torch("review", *arguments, "--port=0")
    page.goto(url)

    labelled_count = 0
    while labelled_count < 24:
        expect(page.locator(".cell[aria-selected=true]")).to_have_count(6)
        colors = [name.partition("-")[0] for name in page.locator(".tile-name").all_inner_texts()]
        for color in colors:
            if color != colors[0]:
                page.keyboard.press("Space")
            page.keyboard.press("ArrowRight")
        page.keyboard.type(f"{colors[0]}\n")
        labelled_count += colors.count(colors[0])
        expect(page.get_by_role("status")).to_have_text(f"{labelled_count} of 60 labelled")
    expect(page.locator("#hint")).to_contain_text("improves the proposals")
    assert len(read_saved_decisions(page, labels_path)) == labelled_count

    process.kill()
    process.wait()
    for _ in range(3):
        page.keyboard.type(f"{get_current_color(page)}\n")
    expect(page.locator("#save-error")).to_contain_text("3 decisions not saved yet")
    start_process_without_torch("review", *arguments, f"--port={url.rpartition(':')[2]}")
    expect(page.locator("#save-error")).to_be_hidden()
    page.reload()
    expect(page.get_by_role("status")).to_have_text(f"{labelled_count + 3} of 60 labelled")

    decisions = read_saved_decisions(page, labels_path)
    assert len(decisions) == labelled_count + 3
    assert all(path.startswith(f"card/{label}-") for path, label in decisions.items())
    model = partnet.train(labels_path, settings=TINY)
    assert model.categories == list(COLORS) and len(model.training_record.digests) == len(decisions)
    assert image_contents == {path: path.read_bytes() for path in (tmp_path / "card").iterdir()}


def test_keys_accept_correct_skip_select_and_undo(page, review_url, markup_data, tmp_path):
    predictions = markup_data.model.predict_many([markup_data.root / "test", markup_data.root / "<b>y.png"])
    ranked = sorted(predictions, key=lambda prediction: round(prediction.confidence, 4) - prediction.unfamiliar)
    page.goto(review_url)
    expect(page.locator(".current .tile-name")).to_have_text(str(ranked[0].sample.path.relative_to(markup_data.root)))
    page.get_by_label("Sort order").select_option("By file name")  # <b>y.png, then three blue, green and red images.
    for key in ("Enter", "Enter", ",", "."):
        page.keyboard.press(key)
    page.keyboard.type("/<i>new</i>\n")
    page.keyboard.press("Shift+ArrowRight")
    page.keyboard.type("Bl\n")
    page.keyboard.press("Enter")
    page.keyboard.press("Backspace")

    runner_up = markup_data.model.predict(markup_data.root / "test/blue/01.png").runner_up.replace("=", "'=")
    decisions = read_saved_decisions(page, tmp_path / "labels.csv")
    assert {path.partition(markup_data.root.name)[2]: label for path, label in decisions.items()} == {
        "/<b>y.png": "<b>x</b>",
        "/test/blue/00.png": "blue",
        "/test/blue/01.png": runner_up,
        "/test/blue/02.png": "skipped",
        "/test/green/00.png": "<i>new</i>",
        "/test/green/01.png": "blue",
        "/test/green/02.png": "blue",
    }
    expect(page.locator(".current .tile-name")).to_have_text("test/red/00.png")
    assert page.locator("b, i").count() == 0


def test_filters_and_large_view(page, review_url, tmp_path):
    page.goto(review_url)
    page.get_by_role("button", name="All classes").press("Enter")
    page.keyboard.type("1+1\n")
    expect(page.locator(".tile-name")).to_have_text([re.compile("green")] * 3)
    page.locator("#class-filter").click()
    page.keyboard.press("Enter")
    page.get_by_label("Show", exact=True).select_option("Suspect labels")
    expect(page.locator(".tile-name")).to_have_text(["<b>y.png"])

    page.keyboard.press("?")
    expect(page.get_by_text("Most similar in <b>x</b>").first).to_be_visible()
    expect(page.get_by_text("Most similar images labelled blue")).to_be_visible()
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    page.keyboard.press(",")  # Keeps the original label.
    page.keyboard.press("?")
    expect(page.locator("#large-view")).to_be_hidden()
    assert list(read_saved_decisions(page, tmp_path / "labels.csv").values()) == ["blue"]


def test_second_tab_and_reload_lose_nothing(page, review_url, tmp_path):
    other_page = page.context.new_page()
    other_page.route("**/api/changes/*", lambda _: None)  # It never learns of the first tab's decisions by polling.
    for tab in (page, other_page):
        tab.goto(review_url)
        expect(tab.locator(".current")).to_be_visible()
    page.keyboard.type("first\n")
    read_saved_rows(page, tmp_path / "labels.csv")
    other_page.keyboard.type("second\n")
    expect(other_page.locator("#notice")).to_contain_text("is now first")
    other_page.keyboard.type("third\n")
    expect(page.get_by_role("status")).to_have_text("2 of 10 labelled")

    page.route("**/api/decisions", lambda _: None)  # The reload interrupts this request.
    page.keyboard.press("End")
    with page.expect_request("**/api/decisions"):
        page.keyboard.type("fourth\n")
    page.route("**/api/decisions", lambda route: route.continue_())
    page.reload()
    expect(page.get_by_role("status")).to_have_text("3 of 10 labelled")
    assert sorted(read_saved_decisions(page, tmp_path / "labels.csv").values()) == ["first", "fourth", "third"]


def test_api_refuses_other_origins_and_unknown_images(review_url, markup_data, tmp_path):
    content = (tmp_path / "labels.csv").read_bytes()
    with httpx.Client(base_url=f"{review_url}/api", timeout=60, trust_env=False) as client:
        state = client.get("state").json()
        change = {"id": state["items"][0]["id"], "label": "wren", "skipped": False, "previousLabel": ""}
        body = {"fileId": state["fileId"], "changes": [change]}
        for headers, expected_status in [
            ({"origin": "http://elsewhere.example"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"sec-fetch-site": "same-site"}, 403),
            ({"host": "elsewhere.example"}, 400),
            ({"content-type": "text/plain"}, 415),
        ]:
            assert client.post("decisions", json=body, headers=headers).status_code == expected_status
        assert client.post("decisions", json=body | {"fileId": "other"}).status_code == 409
        assert client.post("decisions", json=body | {"changes": [{"label": 1}]}).status_code == 422
        assert (tmp_path / "labels.csv").read_bytes() == content

        assert client.get(f"items/{change['id']}/image").headers["content-type"] == "image/jpeg"
        assert client.get(f"items/{markup_data.root}/train/red/00.png/image").status_code == 404
        assert client.post("decisions", json=body, headers={"origin": review_url}).status_code == 200
