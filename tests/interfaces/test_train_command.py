import csv
import json
import os
import shutil
import sys

import pytest
from helpers import COLORS, TINY, TINY_PAPER, to_set_options, write_classes, write_image

import partnet
from partnet.config.loading import load_recipe
from partnet.training import pipeline


@pytest.fixture
def run_train(cli, tmp_path, monkeypatch):
    """Run `partnet train -o model` with the tiny recipe, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("train", "-o", "model", *to_set_options(TINY), *arguments)


def test_train_command_matches_the_python_api_and_reports_its_data(model, discs, run_train):
    result = run_train(discs)
    assert result.code == 0 and partnet.load("model").id == model.id
    assert "Classes: blue (10), green (10), red (10)" in result.err
    assert "The 12 images of the test split are not read" in result.err
    assert "Top-1 on held-out training images" in result.out and "Balanced accuracy" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: there is no such"),
        (["one_class"], "only one class, 'red'"),
        (["unreadable"], "bad.jpg"),
        (["valid", "--set", "network.sise=3"], "Did you mean network.size"),
        (["valid", "--set", "image.epochs=50"], "image.epochs has no effect"),
        (["valid", "--batch-size", "8"], "--batch-size has no effect"),
        (["valid", "--recipe", "best"], "best: there is no such recipe"),
        (["valid", "--set", "network.backbone=wren"], "no backbone named 'wren'"),
        (["valid", "--device", "abacus"], "abacus"),
        (["valid", "--group", "site"], "'site'"),
        (["valid", "--suspects", "model/suspects.csv"], "Write the suspects outside it"),
        (["valid", "--suspects", "notes.csv"], "notes.csv: this file already exists"),
        (["valid", "--suspects", "notes.csv/suspects.csv"], "notes.csv"),
        (["valid", "--taxonomy", "missing.csv"], "missing.csv"),
        (["valid", "--keep-examples", "--set", "network.members=[image]"], "no part detectors"),
    ],
)
def test_invalid_input_is_rejected_before_training(tmp_path, monkeypatch, run_train, arguments, message):
    monkeypatch.setattr(pipeline, "_run_trainer", lambda *_: pytest.fail("training started"))
    write_image(tmp_path / "one_class" / "red" / "0.png")
    write_classes(tmp_path / "valid", 1)
    (write_classes(tmp_path / "unreadable", 1) / "red" / "bad.jpg").write_text("?")
    (tmp_path / "notes.csv").write_text("my,notes\n")
    result = run_train(*arguments)
    assert result.code == 1 and message in result.err
    assert not (tmp_path / "model").exists() and (tmp_path / "notes.csv").read_text() == "my,notes\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such a name")
def test_latin1_class_directory_works_or_is_rejected_before_training(tmp_path, monkeypatch, run_train):
    write_classes(tmp_path / "data", 2).joinpath("red").rename(tmp_path / "data" / os.fsdecode(b"rouill\xe9"))
    monkeypatch.setattr(pipeline, "_run_trainer", lambda *_: pytest.fail("training started"))
    result = run_train("data")
    assert result.code == 1 and "UTF-8" in result.err


def test_settings_with_a_recipe_object_are_rejected(discs):
    with pytest.raises(partnet.PartnetError, match=r"network\.detectors, epochs would have no effect"):
        partnet.train(discs, recipe=load_recipe("default", TINY), settings={"network.detectors": 2}, epochs=3)


def test_skip_unreadable_lists_and_skips_the_image(discs, tmp_path, run_train):
    (shutil.copytree(discs / "train", tmp_path / "data") / "red" / "bad.jpg").write_text("?")
    result = run_train("data", "--skip-unreadable", "--keep-examples")
    assert result.code == 0 and "bad.jpg" in result.err and "Training on 30 images" in result.err


def test_split_column_and_taxonomy_are_used(discs, tmp_path, run_train):
    splits = ["train"] * 6 + ["validation"] * 3 + ["test"]
    rows = [
        f"{discs}/train/{name}/{index:02d}.png,{name},{split}" for name in COLORS for index, split in enumerate(splits)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,subset_2", *rows]))
    (tmp_path / "taxa.csv").write_text("color,temperature\nblue,cool\ngreen,cool\nred,warm\n")
    result = run_train("labels.csv", "--split-column", "subset_2", "--taxonomy", "taxa.csv")
    assert "The 9 images of the validation split are trained on too" in result.err
    assert "The 3 images of the test split are not read" in result.err
    assert partnet.load("model").taxonomy.ancestors["red"] == ("warm",)


def test_suspects_file_ranks_a_mislabelled_image_first(discs, tmp_path, run_train):
    write_image(shutil.copytree(discs / "train", tmp_path / "data") / "red" / "wrong.png", COLORS["blue"], seed=99)
    result = run_train("data", "--suspects", "suspects.csv")
    rows = list(csv.DictReader((tmp_path / "suspects.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 31 and rows[0]["path"].endswith("wrong.png")
    assert (rows[0]["label"], rows[0]["looks_like"], rows[0]["suspect"]) == ("red", "blue", "true")
    assert "wrong.png: labelled red, looks like blue" in result.err


def test_shorthand_flags_set_the_recorded_recipe_and_the_history(discs, tmp_path, cli):
    settings = {key: value for key, value in TINY_PAPER.items() if not key.endswith(("epochs", "batch", ".size"))}
    settings = {key: value for key, value in settings.items() if key != "network.backbone"}
    flags = ["--backbone=test_resnet", "--image-size=64", "--epochs=2", "--learning-rate=0.05", "--batch-size=16"]
    result = cli("train", discs, "-o", tmp_path, "--recipe=paper-resnet34", *to_set_options(settings), *flags)
    assert result.code == 0, result.err
    metadata = json.loads((tmp_path / "partnet.json").read_text())
    recipe = metadata["record"]["recipe"]
    assert (recipe["image"]["rate"], recipe["descent"]["batch"], metadata["architecture"]["size"]) == (0.05, 16, 64)
    assert "solving" not in recipe
    history = list(csv.DictReader((tmp_path / "history.csv").read_text().splitlines()))
    assert [row["epoch"] for row in history if row["stage"] == "image"] == ["1", "2"]
