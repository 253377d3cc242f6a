import pytest
from helpers import write_image
from prediction_helpers import make_prediction, write_dated_image

from partnet import Failure, PartnetError
from partnet.data.samples import Sample
from partnet.delivery.counts import count_predictions


def count_as_tuples(*arguments, **options):
    return [tuple(row.values()) for row in count_predictions(*arguments, **options)]


def test_counts_merge_a_burst_within_one_camera_and_class(tmp_path):
    images = [
        ("north/DCIM/101RECNX", "02 00:00:01", "fox"),  # The same burst, after midnight and in a new directory.
        ("north/DCIM/100RECNX", "01 23:59:58", "fox"),
        ("north/DCIM/100RECNX", "01 23:59:59", "fox"),
        ("south", "01 23:59:59", "fox"),
        ("south", "02 00:10:00", "hare"),
        ("south", "02 00:30:00", "fox"),
    ]
    predictions = [
        make_prediction(write_dated_image(tmp_path / directory / f"{index}.jpg", f"2026:05:{time}"), label)
        for index, (directory, time, label) in enumerate(images)
    ]
    assert count_as_tuples(predictions, "date") == [
        ("2026-05-01", "fox", 3, 2, 0, 0),
        ("2026-05-02", "fox", 2, 1, 0, 0),
        ("2026-05-02", "hare", 1, 1, 0, 0),
    ]
    assert count_as_tuples(predictions, event_gap=60) == [("fox", 5, 2, 0, 0), ("hare", 1, 1, 0, 0)]
    assert count_as_tuples(predictions[3:5], "directory,hour")[0] == (str(tmp_path / "south"), "00", "hare", 1, 1, 0, 0)


def test_counts_keep_boxes_unfamiliar_and_unreadable_images_apart(tmp_path, caplog):
    path = write_image(tmp_path / "a.png")
    results = [
        make_prediction(Sample(path, box=(0, 0, 9, 9)), needs_review=True),
        make_prediction(Sample(path, box=(9, 9, 20, 20))),
        make_prediction(tmp_path / "b.png", needs_review=True),
        make_prediction(tmp_path / "c.png", unfamiliar=True),
        Failure(Sample(tmp_path / "d.png"), "truncated"),
    ]
    assert count_as_tuples(results) == [("(unfamiliar)", 1, 1, 1, 1), ("(unreadable)", 1, 1, 1, 1), ("fox", 2, 2, 1, 2)]
    assert "4 images have no capture time" in caplog.text


def test_counts_use_manifest_times_columns_and_reviewed_labels():
    rows = [("A", "", "12:00"), ("A", "", "12:01"), ("B", "", "12:01"), ("B", "wolf", "12:02")]
    predictions = [
        make_prediction(
            Sample(
                f"{index}.jpg",
                columns={"Plot": plot, "label": label, "review_status": "", "date": f"2026-05-01 {time}"},
            ),
            needs_review=True,
        )
        for index, (plot, label, time) in enumerate(rows)
    ]
    assert count_as_tuples(predictions, ["plot", "date"]) == [
        ("A", "2026-05-01", "fox", 2, 1, 2, 0),
        ("B", "2026-05-01", "fox", 1, 1, 1, 0),
        ("B", "2026-05-01", "wolf", 1, 1, 0, 0),
    ]
    with pytest.raises(PartnetError, match="no 'site' to count by"):
        count_predictions(predictions, "site")
