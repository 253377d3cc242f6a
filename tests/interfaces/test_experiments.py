import json
import logging

import numpy as np
import pytest
from helpers import COLORS, TINY, TINY_PAPER, to_set_options, write_image
from scipy.io import savemat

import partnet
from partnet.experiments.results import compare_arms

PARTNET_SETTINGS = {key: value for key, value in TINY_PAPER.items() if not key.startswith("parts.")} | {
    "network.dilated": False,
    "network.cells": 1,
    "image.epochs": 1,
    "partnet.epochs": 2,
    "descent.batch": 16,
}
FULL_SETTINGS = TINY_PAPER | PARTNET_SETTINGS | {"parts.epochs": 1}


def run_study(table, data, output_directory, settings=PARTNET_SETTINGS, **options):
    partnet.reproduce(table, data, output_directory, recipe="paper-resnet34", settings=settings, **options)
    (json_path,) = output_directory.glob("*.json")
    assert json_path.with_suffix(".md").is_file()
    return json.loads(json_path.read_text())


@pytest.mark.parametrize(
    ("table", "section", "key", "expected"),
    [
        ("II", "network", "degenerate", [False, True, False]),
        ("III", "network", "detectors", [1, 3, 5, 10]),
        ("IV", "network", "boxes", [3, 7, 14, 28]),
        ("V", "network", "proposer", ["selective-search", "filtered-selective-search", "dpp"]),
        ("VI", "network", "dilated", [False, True] * 4),
        ("VII", "partnet", "svb", [False, True]),
    ],
)
def test_table_varies_its_key_regardless_of_settings(discs, tmp_path, table, section, key, expected):
    # Table VI's pretrained arms need a backbone that has published weights.
    overrides = {"network.backbone": "resnet18.a1_in1k", "network.frozen": True} if table == "VI" else {}
    result = run_study(table, discs, tmp_path, PARTNET_SETTINGS | overrides)
    assert [recipe[section][key] for recipe in result["recipes"].values()] == expected
    assert [len(row["by_seed"]) for row in result["results"][0]["rows"]] == [1] * len(expected)


def test_arms_share_cached_stages_and_second_run_trains_nothing(discs, tmp_path, empty_cache, caplog):
    caplog.set_level(logging.INFO, "partnet")
    first = run_study("VII", discs, tmp_path, seeds=2)
    assert caplog.text.count("Image-level model: epoch 1/") == 2
    caplog.clear()
    assert run_study("VII", discs, tmp_path, seeds=2) == first
    assert ": epoch" not in caplog.text


def test_table_viii_compares_members_and_combinations(discs, tmp_path):
    rows = run_study("VIII", discs, tmp_path, FULL_SETTINGS)["results"][0]["rows"]
    assert [(row["arm"], row["versus"]) for row in rows] == [
        ("partnet", "image"),
        ("image", None),
        ("part model 1", "image"),
        ("part model 2", "image"),
        ("part models", "image"),
        ("image + part models", "image"),
        ("PartNet-Full", "image"),
        ("PartNet-Full", "image + part models"),
    ]


def test_tables_ix_to_xi_train_on_official_splits(tmp_path, caplog):
    caplog.set_level(logging.INFO, "partnet")
    colors = list(COLORS.values())
    for index in range(12):
        for name in (
            f"flowers/jpg/image_{index + 1:05d}.jpg",
            f"pets/images/{'ab'[index % 2]}_{index}.jpg",
            f"cub/images/{index}.jpg",
        ):
            write_image(tmp_path / name, colors[index % 2], index, format="GIF" if "pets" in name else "JPEG")
    savemat(tmp_path / "flowers/imagelabels.mat", {"labels": [[1, 2] * 6]})
    savemat(
        tmp_path / "flowers/setid.mat", {"trnid": [[1, 2, 3, 4]], "valid": [[5, 6, 7, 8]], "tstid": [[9, 10, 11, 12]]}
    )
    (tmp_path / "pets/annotations").mkdir()
    annotation_files = {
        "pets/annotations/trainval": [f"{'ab'[n % 2]}_{n} 1 1 1" for n in range(8)],
        "pets/annotations/test": [f"{'ab'[n % 2]}_{n} 1 1 1" for n in range(8, 12)],
        "cub/images": [f"{n} {n}.jpg" for n in range(12)],
        "cub/classes": ["0 a", "1 b"],
        "cub/image_class_labels": [f"{n} {n % 2}" for n in range(12)],
        "cub/train_test_split": [f"{n} {int(n < 8)}" for n in range(12)],
    }
    for name, lines in annotation_files.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    for table, name in (("IX", "cub"), ("X", "flowers"), ("XI", "pets")):
        (result,) = run_study(table, tmp_path / name, tmp_path / table, FULL_SETTINGS)["results"]
        assert (result["training_photos"], result["test_photos"], result["categories"]) == (8, 4, 2)
    assert caplog.text.count("Gradient steps use 8 images") == 3


@pytest.mark.parametrize("figure", ["6", "Figure 7"])
def test_figure_is_written(discs, tmp_path, figure):
    assert run_study(figure, discs, tmp_path)["results"][0]["photos"]
    assert len(list(tmp_path.glob("figure-?-1.jpg"))) == 1


def test_reproduce_keeps_edited_results_without_overwrite(discs, tmp_path):
    (tmp_path / "table-vii.md").write_text("My notes")
    with pytest.raises(partnet.PartnetError, match=r"table-vii\.md.*--overwrite"):
        run_study("VII", discs, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["My notes"]
    run_study("VII", discs, tmp_path, overwrite=True)
    assert (tmp_path / "table-vii.md").read_text().startswith("# Table VII")


def test_reproduce_rejects_setting_that_no_arm_reads(discs, tmp_path):
    with pytest.raises(partnet.PartnetError, match=r"No arm of Table III reads the key 'parts\.epochs'"):
        run_study("III", discs, tmp_path, {"parts": {"epochs": 2}})


def test_command_prints_cost_first_and_accepts_another_recipe(discs, tmp_path, cli):
    arguments = ["reproduce", "III", discs, "-o", tmp_path, "--recipe=default"]
    arguments += to_set_options({key: value for key, value in TINY.items() if "closer" not in key})
    assert "takes roughly" in cli(*arguments, "--estimate").out and not list(tmp_path.iterdir())
    result = cli(*arguments)
    assert result.err.startswith("Table III takes roughly") and "\n| P = 10 |" in result.out


def test_verdict_follows_interval_and_is_withheld_near_chance():
    correct_counts = {"baseline": 140, "higher": 170, "similar": 141, "lower": 110, "chance": 25}
    correct = {arm: (np.arange(200) < count)[None] for arm, count in correct_counts.items()}
    comparisons = [(arm, None if arm == "baseline" else "baseline") for arm in correct]
    rows = compare_arms(correct, comparisons, np.arange(200), class_count=10)
    assert [row.verdict for row in rows] == ["", "better", "within noise", "worse", "near chance: no verdict"]
