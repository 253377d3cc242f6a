import csv
import os

import numpy as np
import pytest
from helpers import write_classes, write_image

import partnet
from partnet.data.sources import Reading, read_dataset, read_inputs
from partnet.inference.prediction import Failure
from partnet.serve.review import features
from partnet.serve.review.inputs import collect_items
from partnet.serve.review.labels_file import Decision, LabelsFile
from partnet.serve.review.session import Change, ReviewSession

HEADER = "path,label,review_status,proposed_label,proposed_confidence"


@pytest.fixture
def labels_path(tmp_path):
    """Beside it, `images` has two files in each of blue, green and red."""
    write_classes(tmp_path / "images", 2)
    return tmp_path / "labels.csv"


def start_session(labels_path, *inputs, class_names=()):
    samples = read_inputs(inputs or labels_path.parent / "images", Reading())
    items = collect_items(samples, Reading(), class_names)
    return ReviewSession(LabelsFile(labels_path), items, np.eye(3)[np.arange(len(items)) // 2 % 3], None)


def set_label(session, index, label, previous_label=""):
    return session.apply_changes([Change(session.items[index].id, Decision(label), previous_label)])


def get_labels(session):
    return [item["label"] for item in session.get_state()["items"]]


def read_rows(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


def edit_text(path, old, new):
    text = path.read_text("utf-8-sig")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")


def test_training_reads_only_the_labels_that_a_person_chose(labels_path):
    session = start_session(labels_path)
    for index, label in enumerate(["=1+1", "", 'a/b, "c"', "", "鷦鷯"]):
        set_label(session, index, label)
    session.apply_changes([Change(session.items[5].id, Decision(skipped=True), "")])
    assert session.close() == 3
    assert [list(row.values())[:4] for row in read_rows(labels_path)] == [
        ["images/blue/00.png", "'=1+1", "reviewed", ""],
        ["images/blue/01.png", "", "unreviewed", "'=1+1"],
        ["images/green/00.png", 'a/b, "c"', "reviewed", ""],
        ["images/green/01.png", "", "unreviewed", 'a/b, "c"'],
        ["images/red/00.png", "鷦鷯", "reviewed", ""],
        ["images/red/01.png", "", "skipped", "鷦鷯"],
    ]
    assert [sample.label for sample in read_dataset(labels_path, Reading()).samples] == ["=1+1", 'a/b, "c"', "鷦鷯"]
    assert get_labels(start_session(labels_path)) == ["=1+1", "", 'a/b, "c"', "", "鷦鷯", ""]


def test_spreadsheet_edits_between_runs_are_kept(labels_path):
    labels_path.write_text(
        "Spring survey\n"
        "Notes;Path;Label;Review status;proposed_label;proposed_confidence\n"
        "- typed;images\\red\\01.png; wren ;unreviewed;robin;0,5\n"
        "accepted;images/red/00.png;;Reviewed;robin;0,9\n"
        "cleared;images/green/00.png;;reviewed;;\n"
        "own status;images/green/01.png;;ask Ana;;\n"
        "another card;elsewhere/1.png;jay;reviewed;;\n"
        "total: 5;;;;;\n"
    )
    session = start_session(labels_path)
    assert get_labels(session) == ["", "", "", "", "robin", "wren"]
    assert "jay" in session.get_state()["classNames"]
    set_label(session, 0, "tit")
    assert [line.split(";")[:4] for line in labels_path.read_text("utf-8-sig").splitlines()] == [
        ["Spring survey"],
        ["Notes", "Path", "Label", "Review status"],
        ["- typed", "images\\red\\01.png", "wren", "reviewed"],
        ["accepted", "images/red/00.png", "robin", "reviewed"],
        ["cleared", "images/green/00.png", "", "unreviewed"],
        ["own status", "images/green/01.png", "", "ask Ana"],
        ["another card", "elsewhere/1.png", "jay", "reviewed"],
        ["total: 5", "", "", ""],
        ["", "images/blue/00.png", "tit", "reviewed"],
        ["", "images/blue/01.png", "", "unreviewed"],
    ]


def test_stale_spreadsheet_saved_during_a_run_loses_neither_side(labels_path):
    session = start_session(labels_path)
    set_label(session, 2, "jay")
    stale_content = labels_path.read_bytes()
    set_label(session, 0, "wren")
    labels_path.write_bytes(stale_content)
    edit_text(labels_path, "blue/01.png,,", "blue/01.png,robin,")
    edit_text(labels_path, "jay,reviewed", ",reviewed")
    assert get_labels(session)[:3] == ["wren", "robin", ""]
    assert [row["label"] for row in read_rows(labels_path)][:3] == ["wren", "robin", ""]


def test_change_from_a_stale_tab_is_reported_and_not_applied(labels_path):
    session = start_session(labels_path)
    set_label(session, 0, "wren")
    assert [item["label"] for item in set_label(session, 0, "robin")["conflicts"]] == ["wren"]
    assert not set_label(session, 0, "wren")["conflicts"]  # A retry of a saved change.
    assert not set_label(session, 0, "robin", previous_label="wren")["conflicts"]
    assert read_rows(labels_path)[0]["label"] == "robin"


def test_invalid_label_is_reported_and_the_other_changes_are_saved(labels_path):
    session = start_session(labels_path)
    labels = "#N/A", "\u200b", " wren "
    result = session.apply_changes([Change(session.items[i].id, Decision(label), "") for i, label in enumerate(labels)])
    assert [item["name"] for item in result["invalid"]] == ["blue/00.png", "blue/01.png"]
    assert [row["label"] for row in read_rows(labels_path)][:3] == ["", "", "wren"]


@pytest.mark.parametrize("remove_content", [os.remove, lambda path: path.write_text("")], ids=["deleted", "truncated"])
def test_file_that_vanishes_during_a_run_loses_no_label(labels_path, remove_content):
    set_label(start_session(labels_path), 0, "wren")
    session = start_session(labels_path)
    remove_content(labels_path)
    set_label(session, 1, "jay")
    assert [row["label"] for row in read_rows(labels_path)][:2] == ["wren", "jay"]


def test_failed_save_leaves_file_and_session_unchanged(labels_path, monkeypatch):
    session = start_session(labels_path)
    content = labels_path.read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(partnet.PartnetError, match="No space left"):
        set_label(session, 0, "wren")
    assert labels_path.read_bytes() == content and not any(get_labels(session))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nimages/red/00.png,wren\n", "review_status"),
        (f"{HEADER}\nimages/red/00.png,wren,,,\n./images/red/00.png,jay,,,\n", "row 3.*two labels"),
        (f"{HEADER}\nimages/red/00.png,#N/A,,,\n", "row 2"),
    ],
)
def test_foreign_or_ambiguous_file_is_refused_and_untouched(labels_path, content, message):
    labels_path.write_text(content)
    with pytest.raises(partnet.PartnetError, match=message):
        start_session(labels_path)
    assert labels_path.read_text() == content


def test_manifest_labels_stay_unconfirmed_and_boxes_and_columns_carry_over(labels_path):
    manifest = labels_path.with_name("manifest.csv")
    rows = ["images/red/00.png,wren,pond,0,0,30,20", "images/red/00.png,jay,=wood,10,10,30,20"]
    manifest.write_text("\n".join(["path,label,site,x,y,width,height", *rows]))
    set_label(start_session(labels_path, manifest), 1, "tit")
    assert [(row["label"], row["original_label"], row["site"]) for row in read_rows(labels_path)] == [
        ("", "wren", "pond"),
        ("tit", "jay", "'=wood"),
    ]
    assert [sample.box for sample in read_dataset(labels_path, Reading()).samples] == [(10, 10, 40, 30)]
    assert get_labels(start_session(labels_path, manifest)) == ["", "tit"]
    assert get_labels(start_session(labels_path, labels_path)) == ["", "tit"]


def test_original_labels_come_from_known_directories_but_not_from_predictions(labels_path):
    predictions = labels_path.with_name("predictions.csv")
    predictions.write_text("path,label,confidence,runner_up_confidence\nimages/red/00.png,red,0.9,0.1\n")
    assert start_session(labels_path, predictions, class_names=["red"]).items[0].original_label == ""
    items = start_session(labels_path, class_names=["red", "wren"]).items
    assert [item.original_label for item in items] == [""] * 4 + ["red"] * 2


def test_unusual_file_names_round_trip(tmp_path):
    paths = [write_image(tmp_path / name) for name in ("-1.png", "=a.png", " b.png", "c,d;e.png", "e\u0301.png")]
    session = start_session(tmp_path / "labels.csv", *paths)
    for index in range(len(paths)):
        set_label(session, index, "wren")
    assert get_labels(start_session(tmp_path / "labels.csv", *paths)) == ["wren"] * len(paths)
    assert [sample.path.resolve() for sample in read_dataset(tmp_path / "labels.csv", Reading()).samples] == paths


def test_feature_cache_extracts_only_changed_unreadable_and_corrupt_entries(labels_path, empty_cache, caplog):
    cache_directory, extracted_names = empty_cache(), []
    items = collect_items(read_inputs(labels_path.parent / "images", Reading()), Reading(), ())

    def extract_rows(samples):
        extracted_names.append([sample.path.parent.name for sample in samples])
        return (
            Failure(s, "unreadable") if s is items[0].sample else np.full(2, s.path.stat().st_size) for s in samples
        )

    def load_sizes():
        return features.load_rows(items, features.Extractor("test", extract_rows))[1][:, 0].tolist()

    load_sizes()
    (first_chunk,) = cache_directory.rglob("*.npz")
    write_image(items[5].sample.path, seed=99)
    expected = [item.sample.path.stat().st_size for item in items[1:]]
    assert load_sizes() == expected and extracted_names[1] == ["blue", "red"]
    assert "Left out 1 of 6 files" in caplog.text

    content = bytearray(first_chunk.read_bytes())
    content[content.index(np.float32(expected[0]).tobytes())] ^= 1
    first_chunk.write_bytes(content)
    assert load_sizes() == expected and extracted_names[2] == ["blue", "blue", "green", "green", "red"]
