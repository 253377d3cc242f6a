import json
import sys

import pytest
from prediction_helpers import make_prediction, read_csv

from partnet import Failure, PartnetError
from partnet.data.samples import Sample
from partnet.delivery.tables import to_dataframe, write_predictions


def test_megadetector_json_follows_the_specification(tmp_path):
    results = [
        make_prediction(tmp_path / "north/a.jpg", confidence=0.75),
        make_prediction(Sample(tmp_path / "south/a.jpg", box=(24, 18, 72, 36), columns={"lat": "47.5"}), "hare", 0.75),
        make_prediction(Sample(tmp_path / "south/a.jpg", box=(0.5, 0.5, 1, 1)), unfamiliar=True),
        Failure(Sample(tmp_path / "south/b.jpg"), "truncated"),
    ]
    write_predictions(results, tmp_path / "out.json")
    actual = json.loads((tmp_path / "out.json").read_text())
    assert actual["info"]["format_version"] == "1.6" and actual["detection_categories"]["1"] == "animal"
    assert actual["classification_categories"] == {"0": "fox", "1": "other", "2": "hare", "3": "unfamiliar"}

    def make_detection(bbox, *classifications):
        return {"category": "1", "conf": 1.0, "bbox": bbox, "classifications": list(classifications)}

    assert actual["images"] == [
        {"file": "north/a.jpg", "detections": [make_detection([0, 0, 1, 1], ["0", 0.75], ["1", 0.25])]},
        {
            "file": "south/a.jpg",
            "detections": [
                make_detection([0.25, 0.25, 0.5, 0.25], ["2", 0.75], ["1", 0.25]),
                make_detection([0.5, 0.5, 0.5, 0.5], ["3", 1.0]),
            ],
        },
        {"file": "south/b.jpg", "detections": None, "failure": "Failure image access"},
    ]


def test_csv_keeps_predictions_out_of_a_manifests_label_column(tmp_path):
    results = [make_prediction("a.jpg"), make_prediction(Sample("b.jpg", columns={"path": "b.jpg", "label": "hare"}))]
    write_predictions(results, tmp_path / "out.csv")
    actual = [(row["label"], row["predicted_label"]) for row in read_csv(tmp_path / "out.csv")]
    assert actual == [("", "fox"), ("hare", "fox")]


def test_to_dataframe_has_typed_unescaped_columns():
    frame = to_dataframe(iter([make_prediction("a.jpg", "=fox", 0.75), Failure(Sample("b.jpg"), "truncated")]))
    assert frame["path"].tolist() == ["a.jpg", "b.jpg"] and frame["confidence"].dtype == float
    assert (frame["label"][0], frame["confidence"][0], frame["error"][1]) == ("=fox", 0.75, "truncated")


def test_to_dataframe_without_pandas_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(PartnetError, match="pip install pandas"):
        to_dataframe([])
