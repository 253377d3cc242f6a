import io

import numpy as np
import pytest
from PIL import Image, ImageColor
from prediction_helpers import make_part, make_prediction, write_dated_image

from partnet import PartnetError
from partnet.inference import prediction as prediction_module
from partnet.inference.drawing import crop_sample, encode_jpeg, get_part_color
from partnet.inference.heatmap import Evidence
from partnet.inference.writers import to_csv_row

GRAY = Image.new("RGB", (600, 400), "gray")
EVIDENCE = Evidence(np.array([(50, 50, 150, 150), (400, 200, 450, 250)]), np.array([2, -0.5]), np.array([-1, 3.0]))


def test_heatmap_puts_each_contribution_at_its_box():
    prediction = make_prediction(GRAY, size=GRAY.size, evidence=EVIDENCE)
    for heatmap, expected in ((prediction.heatmap, (2, -0.5)), (prediction.margin_heatmap, (-1, 3))):
        assert heatmap.shape == (400, 600) and heatmap.dtype == np.float32
        assert (heatmap[:, :300].sum(), heatmap[:, 300:].sum()) == pytest.approx(expected, abs=1e-3)
    assert np.unravel_index(prediction.heatmap.argmax(), (400, 600)) == pytest.approx((100, 100), abs=1)
    assert np.unravel_index(prediction.heatmap.argmin(), (400, 600)) == pytest.approx((225, 425), abs=1)


def test_heatmap_of_a_large_image_is_capped_and_keeps_tiny_and_outside_boxes():
    evidence = Evidence(np.array([(4000, 1000, 4001, 1001), (8190, 4000, 9000, 5000)]), np.array([3, 1]), np.zeros(2))
    heatmap = make_prediction(GRAY, size=(8192, 4096), evidence=evidence).heatmap
    assert heatmap.shape == (1024, 2048) and heatmap.sum() == pytest.approx(4)
    assert np.unravel_index(heatmap.argmax(), heatmap.shape) == (250, 1000)


def test_heatmap_without_evidence_raises():
    with pytest.raises(PartnetError, match="no heatmap"):
        make_prediction(GRAY).draw(heatmap=True)


def test_draw_tints_positive_evidence_red_and_negative_blue():
    image = make_prediction(GRAY, size=GRAY.size, evidence=EVIDENCE).draw(heatmap=True)
    (red, _, blue), (other_red, _, other_blue) = image.getpixel((100, 100)), image.getpixel((425, 225))
    assert red > blue + 100 and other_blue > other_red + 100 and image.getpixel((300, 380)) == (128, 128, 128)


@pytest.mark.parametrize(("present", "expected_fraction"), [(True, 1), (False, 0.2)])
def test_absent_part_is_dashed_and_marked_in_json_and_csv(present, expected_fraction):
    prediction = make_prediction(GRAY, size=GRAY.size, parts=[make_part(box=(100, 100, 400, 300), present=present)])
    top_edge = np.asarray(prediction.draw())[100:103, 150:390]
    fraction = (top_edge == ImageColor.getrgb(get_part_color(1))).all(axis=2).mean()
    assert fraction == pytest.approx(expected_fraction, abs=0.03)
    record = prediction.as_json()
    assert record["parts"][0]["present"] is to_csv_row(record)["part1_present"] is present


def test_legend_leads_with_unfamiliar_and_names_absent_parts(monkeypatch):
    monkeypatch.setattr(prediction_module, "add_legend", lambda _, heading, lines, caption: (heading, lines))
    heading, lines = make_prediction(GRAY, confidence=0.72, unfamiliar=True, parts=[make_part(present=False)]).draw()
    assert heading.startswith("Unfamiliar") and "72" not in heading and lines == {1: "absent"}


@pytest.mark.parametrize("label", ["two\nlines", "caf\udce9", "\x1b[31m", "x" * 100_000])
def test_draw_accepts_any_label(label):
    assert make_prediction(GRAY, label, parts=[make_part(label=label)]).draw().width < 2000


def test_drawings_and_crops_hold_no_metadata_of_the_source(tmp_path):
    prediction = make_prediction(
        write_dated_image(tmp_path / "a.jpg", "2026:05:01 12:00:00", comment="47N", xmp=b"47N")
    )
    for image in (prediction.draw(), crop_sample(prediction.sample, (0, 0, 50, 50), 64)):
        saved = Image.open(io.BytesIO(encode_jpeg(image)))
        assert not saved.getexif() and not {"comment", "xmp"} & saved.info.keys()


@pytest.mark.parametrize(
    ("fields", "is_deciding"),
    [
        ({}, True),
        ({"label": "third class"}, False),
        ({"share": 0.001}, False),
        ({"lead": 0.01}, False),
        ({"lead": -0.2}, False),
        ({"present": False}, False),
    ],
)
def test_deciding_part_favors_the_label_and_carries_the_margin(fields, is_deciding):
    part = make_part(**fields)
    assert make_prediction(GRAY, parts=[part], margin=0.5).deciding_part == (part if is_deciding else None)
