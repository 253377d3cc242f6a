import json

import pytest
from helpers import write_image

from partnet import PartnetError, Reading
from partnet.data import detections
from partnet.data.sources import read_dataset, read_inputs

BOX = (0.25, 0.25, 0.75, 0.5)


def make_detection(category="1", conf=0.9, bbox=(0.25, 0.25, 0.5, 0.25)):
    return {"category": category, "conf": conf, "bbox": bbox}


def write_detector_file(path, files, **content):
    path.parent.mkdir(exist_ok=True)
    images = [{"file": file, "detections": [make_detection()]} for file in files]
    path.write_text(json.dumps({"images": images} | content))
    return path


@pytest.fixture
def cameras(tmp_path):
    for name in ("camera1/1.png", "camera1/2.png", "camera2/1.png", "camera2/2.png"):
        write_image(tmp_path / name)
    return tmp_path


def list_boxed_cameras(inputs, **reading):
    return [sample.path.parent.name for sample in read_inputs(inputs, Reading(**reading)) if sample.box == BOX]


@pytest.mark.parametrize(
    ("entry", "content", "expected"),
    [
        ({"detections": [make_detection(), make_detection(conf=0.1), make_detection("2")]}, {}, [BOX]),
        ({"detections": [make_detection(1, bbox=[0.5, 0.5, 0.5004, 0.5])] * 2}, {}, [(0.5, 0.5, 1, 1)] * 2),
        ({"detections": [], "failure": None}, {}, ["blank"]),
        ({"detections": [make_detection("2"), make_detection(conf=0.1)]}, {}, ["person"]),
        ({"detections": [make_detection("7")]}, {}, ["blank"]),
        ({"detections": [make_detection("4")]}, {"detection_categories": {"1": "animal", "4": "boat"}}, ["boat"]),
        ({"detections": [make_detection("2")]}, {"detection_categories": {"1": "Person", "2": "bird"}}, [BOX]),
        ({"detections": None, "failure": "inference failure"}, {}, ["failed"]),
        ({}, {}, ["failed"]),
        ({"detections": [make_detection(conf=float("nan"))]}, {}, ["failed"]),
        ({"detections": [make_detection(), make_detection(conf=float("nan"))]}, {}, [BOX, "failed"]),
        ({"file": "a.MP4", "detections": [make_detection()] * 3}, {}, ["video"]),
        ({"detections": [make_detection(conf=0.5)]}, {"info": {"detector": "md_v4.1.0.pb"}}, ["blank"]),
        (
            {"detections": [make_detection(conf=0.1)]},
            {"info": {"detector_metadata": {"typical_detection_threshold": 0.05}}},
            [BOX],
        ),
    ],
)
def test_detector_entry_gives_boxes_or_skip_reason(tmp_path, entry, content, expected):
    path = write_detector_file(tmp_path / "md.json", [], images=[{"file": "a.png"} | entry], **content)
    assert [sample.skip_reason or sample.box for sample in read_inputs(path, Reading())] == expected


def test_speciesnet_predictions_are_read(cameras):
    predictions = [
        {"filepath": str(cameras / "camera1/1.png"), "detections": [make_detection() | {"label": "animal"}]},
        {"filepath": str(cameras / "camera1/2.png"), "detections": [make_detection("2") | {"label": "human"}]},
        {"filepath": str(cameras / "camera2/1.png"), "failures": ["DETECTOR"]},
    ]
    (cameras / "out.json").write_text(json.dumps({"predictions": predictions}))
    samples = list(read_inputs(cameras / "out.json", Reading()))
    assert [sample.skip_reason or sample.box for sample in samples] == [BOX, "person", "failed"]
    assert samples[0].path == cameras / "camera1/1.png"


@pytest.mark.parametrize(
    ("location", "prefix"),
    [
        ("camera1/md.json", ""),
        ("camera1/md.json", "E:\\renamed\\"),
        ("md.json", "camera1\\"),
        ("md.json", "E:\\survey\\camera1\\"),
        ("results/md.json", "camera1/"),
        ("results/md.json", "/mnt/survey/camera1/"),
    ],
)
def test_boxes_apply_only_to_their_camera(cameras, caplog, location, prefix):
    path = write_detector_file(cameras / location, [f"{prefix}1.png", f"{prefix}2.png"])
    assert list_boxed_cameras(cameras, boxes=path) == ["camera1", "camera1"]
    assert "2 images are not listed" in caplog.text
    assert list_boxed_cameras(cameras / "camera1", boxes=path) == ["camera1", "camera1"]
    assert all(sample.path.is_file() for sample in read_inputs(path, Reading()))
    with pytest.raises(PartnetError, match="lists none of these images"):
        list_boxed_cameras(cameras / "camera2", boxes=path)


def test_bare_file_names_need_one_candidate_directory(cameras):
    path = write_detector_file(cameras / "results/md.json", ["1.png", "2.png"])
    with pytest.raises(PartnetError, match=r"several directories.*--root"):
        list_boxed_cameras(cameras, boxes=path)
    assert list_boxed_cameras(cameras, boxes=path, root=cameras / "camera2") == ["camera2", "camera2"]
    assert list_boxed_cameras(cameras / "camera1", boxes=path) == ["camera1", "camera1"]


def test_memory_card_directories_do_not_identify_camera(tmp_path):
    write_image(tmp_path / "camera2/DCIM/100MEDIA/1.png")
    path = write_detector_file(tmp_path / "results/md.json", ["E:/camera1/DCIM/100MEDIA/1.png"])
    with pytest.raises(PartnetError, match="lists none of these images"):
        list_boxed_cameras(tmp_path / "camera2", boxes=path)


def test_detector_file_is_parsed_once_for_many_inputs(cameras, monkeypatch):
    path, parsed, parse = write_detector_file(cameras / "md.json", ["camera2/2.png"]), [], detections.read_text
    monkeypatch.setattr(detections, "read_text", lambda path: parsed.append(path) or parse(path))
    samples = read_inputs(sorted(cameras.glob("*/*.png")), Reading(boxes=path))
    assert [sample.box for sample in samples] == [None, None, None, BOX]
    assert parsed == [path]


def test_training_skips_images_without_animal(cameras):
    images = [{"file": "camera1/1.png", "detections": [make_detection()]}, {"file": "camera1/2.png", "detections": []}]
    images.append({"file": "camera2/1.png", "detections": [make_detection("2")]})
    dataset = read_dataset(cameras, Reading(boxes=write_detector_file(cameras / "md.json", [], images=images)))
    assert [(sample.label, sample.box) for sample in dataset.samples] == [("camera1", BOX), ("camera2", None)]
    assert "1 blank, 1 person" in dataset.warnings[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not MegaDetector or SpeciesNet output"),
        ('{"images": [{"file": ""}]}', "images.0.file"),
        ('{"images": []}', "lists no images"),
        (
            '{"images": [{"file": "a.png", "detections": [{"category": "1", "conf": 1, "bbox": [0, 0, 90, 90]}]}]}',
            "fractions",
        ),
        ('{"images": [], "info": {"detector_metadata": {"typical_detection_threshold": "high"}}}', "from 0 to 1"),
    ],
)
def test_invalid_detector_file_error_names_cause(tmp_path, content, message):
    (tmp_path / "md.json").write_text(content)
    with pytest.raises(PartnetError, match=f"md.json: .*{message}"):
        list(read_inputs(tmp_path / "md.json", Reading()))
