import json
import shutil
from types import SimpleNamespace

import pytest
from helpers import COLORS, write_image
from prediction_helpers import list_files, parse_csv, read_csv, write_dated_image

from partnet.inference.drawing import encode_jpeg
from partnet.inference.journal import Journal


@pytest.fixture
def predict(model, cli, tmp_path, monkeypatch):
    """Run `partnet predict` with the shared model, in the test's own directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("predict", model.path, *arguments, "--float32")


def test_unreadable_image_gets_an_error_row_and_the_others_predictions(predict, tmp_path):
    write_image(tmp_path / "in" / "a.png")
    (tmp_path / "in" / "b.jpg").write_text("?")
    write_image(tmp_path / "in" / "c.png", COLORS["blue"])
    result = predict("in")
    assert result.code == 1 and "b.jpg" in result.err
    actual = [(row["label"], bool(row["error"])) for row in parse_csv(result.out)]
    assert actual == [("red", False), ("", True), ("blue", False)]


def test_manifest_keeps_its_columns_and_formulas_stay_text(predict, tmp_path):
    write_image(tmp_path / "=1+1.png")
    write_image(tmp_path / "b.png", seed=1)
    (tmp_path / "m.csv").write_text("Path;Label;visit;lat\n=1+1.png;@x;007;-3,5\nb.png;;007;-2+3\n")
    assert predict("m.csv", "-o", "out.csv").code == 0
    first, second = read_csv(tmp_path / "out.csv")
    assert list(first.values())[:5] == ["'=1+1.png", "'@x", "007", "-3,5", "red"]
    assert (second["lat"], second["predicted_label"]) == ("'-2+3", "red")

    (row,) = parse_csv(predict("m.csv", "--per", "visit").out)
    assert (row["visit"], row["photos"], row["label"], row["calibrated"]) == ("007", "2", "red", "false")
    assert "would replace this input" in predict("m.csv", "-o", "m.csv", "--overwrite").err


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["predict", "-o"], "out.csv"),
        (["predict", "-o"], "out.jsonl"),
        (["predict", "-o"], "out.json"),
        (["predict", "--counts"], "out.csv"),
        (["embed", "-o"], "out.npz"),
        (["evaluate", "-o"], "out.csv"),
        (["evaluate", "--report"], "out.html"),
    ],
)
def test_every_output_is_replaced_only_while_unedited(model, discs, tmp_path, cli, arguments, name):
    path = tmp_path / name
    command = [arguments[0], model.path, discs / "test", "--float32", arguments[1], path]
    assert [cli(*command).code for _ in range(2)] == [0, 0]
    edited = path.read_bytes().replace(b"e", b"a", 1)
    path.write_bytes(edited)
    assert "--overwrite" in cli(*command).err and path.read_bytes() == edited
    assert cli(*command, "--overwrite").code == 0 and path.read_bytes() != edited


def test_earlier_output_survives_a_run_without_predictions(predict, tmp_path):
    write_image(tmp_path / "a.png")
    predict("a.png", "-o", "out.csv")
    expected = (tmp_path / "out.csv").read_bytes()
    assert "no such directory" in predict("a.png", "inbx", "-o", "out.csv").err
    assert "is unchanged" in predict("b.png", "-o", "out.csv").err
    assert (tmp_path / "out.csv").read_bytes() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--heatmap"], "without --draw"),
        (["--by", "date"], "without --counts"),
        (["--min-confidence", "80"], "number from 0 to 1"),
        (["-o", "x.csv", "--counts", "x.csv"], "two outputs"),
        (["--counts", "x.csv", "--by", "site"], "no 'site' to count by"),
        (["--per", "site"], "one column named 'site'"),
        (["--sort", "in/sorted"], "inside the input"),
        (["--draw", "in/a.png/drawn"], "not a directory"),
    ],
)
def test_invalid_options_fail_before_any_prediction(predict, tmp_path, monkeypatch, arguments, message):
    write_image(tmp_path / "in" / "a.png")
    monkeypatch.delattr("partnet.inference.model.Model.predict_many")
    result = predict("in", *arguments)
    assert result.code == 1 and message in result.err and list_files(tmp_path) == ["in/a.png"]


def test_drawings_beside_their_images_are_not_inputs(predict, tmp_path):
    write_image(tmp_path / "a.png")
    first, second = (predict(".", "--draw", ".") for _ in range(2))
    assert first.out == second.out and list_files(tmp_path) == ["a.parts.jpg", "a.png"]


def test_each_image_gets_its_own_drawing_and_page(predict, tmp_path):
    for name in ("x/a.png", "x/a.jpg", "y/a.png"):
        write_image(tmp_path / "in" / name)
    predict("in", "--draw", "out", "--explain", "out")
    expected = [f"{name}.{suffix}" for name in ("x/a-2", "x/a", "y/a") for suffix in ("html", "parts.jpg")]
    assert list_files(tmp_path / "out") == expected


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_second_card_at_the_same_path_keeps_the_first_cards_drawing(predict, tmp_path, options):
    contents = []
    for color in ("red", "blue", "red", "blue"):
        write_image(tmp_path / "card" / "IMG_1.png", COLORS[color])
        assert predict("card", "--draw", "out", *options).code == 0
        contents.append((tmp_path / "out" / "IMG_1.parts.jpg").read_bytes())
    assert len(set(contents)) == 1 and list_files(tmp_path / "out") == ["IMG_1-2.parts.jpg", "IMG_1.parts.jpg"]


def test_heatmap_option_draws_the_predictions_heatmap(predict, model, tmp_path):
    prediction = model.predict(write_image(tmp_path / "a.png"))
    assert predict("a.png", "--draw", "out", "--heatmap").code == 0 and prediction.heatmap.any()
    assert (tmp_path / "out" / "a.parts.jpg").read_bytes() == encode_jpeg(prediction.draw(heatmap=True))


def test_edited_drawing_is_refused(predict, tmp_path):
    write_image(tmp_path / "a.png")
    predict("a.png", "--draw", "out")
    (tmp_path / "out" / "a.parts.jpg").write_text("annotated")
    assert "--overwrite" in predict("a.png", "--draw", "out").err
    assert (tmp_path / "out" / "a.parts.jpg").read_text() == "annotated"


def interrupt_after(monkeypatch, count):
    """Make the next run stop, in the middle of a journal line, after `count` predictions."""
    append, remaining = Journal.append, iter(range(count - 1, -1, -1))

    def append_then_interrupt(journal, key, record):
        append(journal, key, record)
        if next(remaining, None) == 0:
            with journal.path.open("ab") as file:
                file.write(b'0123 {"label": "trunc')
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", append_then_interrupt)


def test_interrupted_run_resumes_except_for_a_changed_image(predict, discs, tmp_path, monkeypatch):
    shutil.copytree(discs / "test", tmp_path / "in")
    interrupt_after(monkeypatch, 7)
    assert predict("in", "-o", "out.csv").code != 0 and not (tmp_path / "out.csv").exists()
    write_image(tmp_path / "in" / "blue" / "00.png", COLORS["red"])
    assert "Resuming: 6 of the next 12" in predict("in", "-o", "out.csv").err
    assert [row["label"] for row in read_csv(tmp_path / "out.csv")] == [
        "red",
        *["blue"] * 3,
        *["green"] * 4,
        *["red"] * 4,
    ]


def test_resumed_run_does_not_give_an_image_the_drawing_of_a_removed_one(predict, tmp_path, monkeypatch):
    write_image(tmp_path / "in" / "a.jpg", COLORS["blue"])
    write_image(tmp_path / "in" / "a.png")
    interrupt_after(monkeypatch, 2)
    predict("in", "--draw", "out")
    (tmp_path / "in" / "a.jpg").unlink()
    (tmp_path / "out" / "a-2.parts.jpg").unlink()
    predict("in", "--draw", "out")
    predict("in", "--draw", "fresh")
    assert (tmp_path / "out" / "a-2.parts.jpg").read_bytes() == (tmp_path / "fresh" / "a.parts.jpg").read_bytes()


@pytest.mark.parametrize("state", ["unwritable", "nearly full"])
def test_predict_works_without_a_usable_cache(predict, tmp_path, monkeypatch, state):
    path = write_image(tmp_path / "a.png")
    if state == "unwritable":
        monkeypatch.setenv("PARTNET_CACHE", str(path / "cache"))
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    result = predict("a.png", "-o", "out.csv", "--draw", "out")
    assert result.code == 0 and "cannot resume" in result.err and read_csv(tmp_path / "out.csv")[0]["label"] == "red"


def test_long_manifest_is_predicted_before_it_is_read_to_the_end(predict, tmp_path, monkeypatch):
    write_image(tmp_path / "a.png")
    (tmp_path / "m.csv").write_text("path,visit\n" + "a.png,1\n" * 30_000 + "a.png,1,extra cell\n")
    interrupt_after(monkeypatch, 1)
    assert predict("m.csv", "-o", "out.csv").code == 130


@pytest.fixture
def detections(tmp_path):
    animal = {"category": "1", "conf": 0.9, "bbox": [0.01, 0.02, 0.98, 0.97]}
    entries = {
        "animal.png": {"detections": [animal, animal | {"conf": 0.01}], "latitude": 47.125},
        "blank.png": {"detections": []},
        "person.png": {"detections": [animal | {"category": "2"}]},
        "failed.png": {"failure": "Failure inference", "detections": None},
    }
    for seed, name in enumerate(entries):
        write_image(tmp_path / "in" / name, seed=seed)
    images = [{"file": name, **entry} for name, entry in entries.items()]
    (tmp_path / "in" / "md.json").write_text(json.dumps({"images": images}))
    return images


def test_detector_entries_without_an_animal_get_a_reason_and_no_class(predict, detections, tmp_path):
    (tmp_path / "m.csv").write_text("\n".join(["path", *(f"in/{image['file']}" for image in detections)]))
    for inputs in (["in/md.json"], ["m.csv", "--boxes", "in/md.json"]):
        result = predict(*inputs)
        assert result.code == 0
        assert [(row["label"], row["box"], row["skipped"]) for row in parse_csv(result.out)] == [
            ("red", "0.01 0.02 0.99 0.99", ""),
            *(("", "", reason) for reason in ("blank", "person", "failed")),
        ]


def test_json_output_adds_classifications_to_the_detector_file_and_drops_gps(predict, detections, tmp_path):
    assert predict("in/md.json", "-o", "out.json").code == 0
    actual = json.loads((tmp_path / "out.json").read_text())
    class_id, _ = actual["images"][0]["detections"][0].pop("classifications")[0]
    del detections[0]["latitude"]
    assert actual["images"] == detections and actual["classification_categories"][class_id] == "red"


def test_decisions_reach_every_output(predict, tmp_path):
    for name, color in (("a", "red"), ("b", "green")):
        write_dated_image(tmp_path / "in" / f"{name}.jpg", "2026:05:01 12:00:00", quality=100, subsampling=0)
        write_image(tmp_path / "colors" / f"{name}.png", COLORS[color])
    (tmp_path / "classes.txt").write_text("Red\nblue\n")
    (tmp_path / "taxonomy.csv").write_text("color,tone\nred,warm\nblue,cold\n")
    options = "--classes", "classes.txt", "--taxonomy", "taxonomy.csv", "--min-confidence", "60%"
    red, green = parse_csv(predict("colors", *options).out)
    assert [red[name] for name in ("label", "runner_up", "taxon", "needs_review")] == ["red", "blue", "red", "false"]
    assert "green" not in green.values() and (green["needs_review"], green["taxon"]) == ("true", "")

    options = "--sort", "out", "--xmp", "--counts", "counts.csv", "--by", "date", "--min-confidence", "0.5"
    assert predict("in", *options).code == 0
    assert list_files(tmp_path / "out") == ["red/a.jpg", "red/b.jpg"]
    assert ">red<" in (tmp_path / "in" / "a.jpg.xmp").read_text()
    assert list(read_csv(tmp_path / "counts.csv")[0].values()) == ["2026-05-01", "red", "2", "1", "0", "0"]
