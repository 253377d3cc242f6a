import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import partnet
from partnet.data.samples import Sample
from partnet.inference.heatmap import Evidence
from partnet.reports.charts import create_axis, create_history_charts
from partnet.serialization.history import EpochRecord


def test_report_opens_offline_and_escapes_names(page, markup_data, tmp_path, cli):
    assert cli("evaluate", markup_data.root / "model", markup_data.manifest, "--report", tmp_path / "r.html").code == 0
    page.context.set_offline(True)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator(".figures")).to_contain_text("90.0%")
    expect(page.get_by_role("heading", name="blue taken for <b>x</b>: 1 of 4 images")).to_be_visible()
    expect(page.locator("#errors figcaption").first).to_contain_text("<b>y.png")
    assert page.locator("svg").count() == 2
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(all => all.length)")
    assert not {"x", "y.png"} & set(page.locator("b").all_inner_texts())


def test_report_names_model_data_and_warnings_and_omits_classes_without_images(page, markup_data, tmp_path):
    paths = sorted(markup_data.root.glob("test/blue/*"))
    rows = [f"{path},{label}" for path, label in zip(paths, ["blue", "blue", "bleu"], strict=True)]
    (tmp_path / "subset.csv").write_text("\n".join(["path,label", *rows]))
    partnet.write_report(markup_data.model.evaluate(tmp_path / "subset.csv"), tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator("main > p")).to_contain_text(re.compile(f"{markup_data.model.id}.*subset.csv", re.DOTALL))
    expect(page.locator(".warning")).to_contain_text("bleu")
    expect(page.get_by_role("heading", name="bleu taken for blue: 1 of 1 image")).to_be_visible()
    expect(page.locator(".scroll td:first-child")).to_have_text(["bleu", "blue"])
    expect(page.get_by_text("for lack of images: 2 classes")).to_be_visible()
    assert page.locator("figure:not(:has(img))").count() == 0


def test_report_plots_training_history(model, discs, tmp_path, monkeypatch):
    metrics = {"learning_rate": 1, "loss": 1, "train_accuracy": 50, "gradient_norm": 1}
    history = [EpochRecord(stage=stage, epoch=1, **metrics) for stage in ("image", "partnet")]
    monkeypatch.setitem(vars(model), "history", history)
    partnet.write_report(model.evaluate(discs), tmp_path / "r.html")
    section = (tmp_path / "r.html").read_text().partition('id="history"')[2].partition("</section>")[0]
    assert re.findall(r"Stage: (.*)</h3>", section) == ["image", "partnet"]
    assert section.count("<svg") == 4


def test_history_charts_have_one_series_for_each_split():
    shared = {"stage": "image", "learning_rate": 1, "gradient_norm": 1}
    history = [
        EpochRecord(epoch=1, loss=2, train_accuracy=30, validation_accuracy=25, **shared),
        EpochRecord(epoch=2, loss=float("nan"), train_accuracy=60, validation_accuracy=45, **shared),
    ]
    loss, accuracy = create_history_charts(history)["image"]
    assert loss.series == {"training": [(1, 2)]}
    assert accuracy.series == {"training": [(1, 30), (2, 60)], "validation": [(1, 25), (2, 45)]}


@pytest.mark.parametrize(
    ("values", "expected"), [([0, 100], [0, 20, 40, 60, 80, 100]), ([87, 99], [85, 90, 95, 100]), ([100], [99, 100])]
)
def test_axis_ticks_are_round_and_cover_the_values(values, expected):
    assert create_axis("", values, min_step=1).ticks == expected


def test_explanation_shows_absent_parts_and_both_heatmaps(model):
    prediction = model.predict(Sample(Image.new("RGB", (400, 100), "gray"), box=(200, 0, 400, 100)))
    # The left half of the crop box supports the label, and the right half supports it less than the runner-up.
    evidence = Evidence(np.array([[200, 0, 300, 100], [300, 0, 400, 100.0]]), np.array([1, 0.0]), np.array([0, -1.0]))
    parts = [replace(part, present=part.number != 2, lead=0) for part in prediction.parts]
    html = partnet.Explainer(model).explain(replace(prediction, evidence=evidence, parts=parts)).render_fragment()

    assert re.findall(r"Part (\d) <span[^>]*>is absent", html) == ["2"]
    assert "Part 2, zoomed" not in html and "Part 1, zoomed" in html and "deciding part" not in html
    label_map, margin_map = (
        Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]*)" alt="Heatmap', html)
    )
    assert label_map.size == (200, 100)
    (red, _, blue), (margin_red, _, margin_blue) = label_map.getpixel((50, 50)), margin_map.getpixel((150, 50))
    assert red > blue + 100 and margin_blue > margin_red + 100


def test_explanation_save_refuses_an_edited_file(model, discs, tmp_path):
    explanation, path = partnet.Explainer(model).explain(discs / "test/red/00.png"), tmp_path / "why.html"
    explanation.save(path)
    explanation.save(path)
    path.write_text(path.read_text() + "<p>My note</p>")
    with pytest.raises(partnet.PartnetError, match="overwrite"):
        explanation.save(path)
    explanation.save(path, overwrite=True)
    assert "My note" not in path.read_text()
