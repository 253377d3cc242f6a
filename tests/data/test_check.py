import json
import shutil

from helpers import write_classes, write_image


def test_check_reports_each_kind_of_problem(tmp_path, cli):
    write_classes(tmp_path / "train", 5)
    write_image(tmp_path / "train" / "Red" / "single.png", seed=99)
    (tmp_path / "test" / "red").mkdir(parents=True)
    shutil.copy(tmp_path / "train/red/00.png", tmp_path / "test/red/leak.png")
    (tmp_path / "test/red/corrupt.jpg").write_text("?")

    result = cli("check", tmp_path, "--json")
    report = json.loads(result.out)
    assert result.code == 1
    assert (report["photos"], report["categories"], report["splits"]) == (18, 4, {"train": 16, "test": 2})
    assert report["classes"] == {"Red": 1, "blue": 5, "green": 5, "red": 7}
    assert len(report["unreadable"]) == 1 and "corrupt.jpg" in report["unreadable"][0]
    assert report["duplicates"][0] == {
        "paths": [str(tmp_path / "test/red/leak.png"), str(tmp_path / "train/red/00.png")],
        "exact": True,
        "labels": ["red"],
        "splits": ["test", "train"],
    }
    assert report["thin_categories"] == {"Red": 1}
    assert report["similar_names"] == [["Red", "red"]]
    text = cli("check", tmp_path).out
    assert "Identical files, across splits" in text
    assert "Classes: Red (1), blue (5), green (5), red (7)" in text


def test_check_takes_boxes_and_split_column_and_escapes_labels(tmp_path, cli):
    for seed in range(2):
        write_image(tmp_path / f"{seed}.png", seed=seed)
    (tmp_path / "m.csv").write_text("path,label,use\n0.png,\x1b[2Jfox,train\n1.png,hare,test\n")
    detections = [{"category": "1", "conf": 0.9, "bbox": [left, 0, 0.5, 1]} for left in (0, 0.5)]
    (tmp_path / "md.json").write_text(json.dumps({"images": [{"file": "0.png", "detections": detections}]}))
    result = cli("check", tmp_path / "m.csv", "--boxes", tmp_path / "md.json", "--split-column", "use")
    assert not result.code
    assert "fox (2), hare (1)\nSplits: train (2), test (1)" in result.out
    assert "\x1b" not in result.out


def test_check_reports_manifest_without_valid_rows(tmp_path, cli):
    write_image(tmp_path / "0.png")
    (tmp_path / "m.csv").write_text("path,label\n0.png,\n")
    result = cli("check", tmp_path / "m.csv")
    assert result.code == 1
    assert "row 2: the label is blank" in result.out
