"""The default recipe with its real weights, which the first run downloads."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COLORS, draw_disc, run_command

import partnet
from partnet.data.demo import CLASS_COLORS, HEIGHT, WIDTH, draw_creature
from partnet.evaluation.metrics import compute_calibration_error
from partnet.evaluation.part_metrics import make_fixed_boxes


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    result = run_command("demo", "-o", directory)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="module")
def new_creatures(demo_directory):
    generator, labels = np.random.default_rng(99), list(CLASS_COLORS) * 10
    creatures = [draw_creature(label, generator) for label in labels]
    predictions = list(partnet.load(demo_directory / "model").predict_many(one.image for one in creatures))
    drawn_boxes = np.array([creature.parts for creature in creatures])
    return SimpleNamespace(
        labels=labels,
        predictions=predictions,
        part_centers=(drawn_boxes[..., :2] + drawn_boxes[..., 2:]) / 2,
        boxes=np.array([[part.box for part in one.parts] for one in predictions]),
    )


def test_demo_writes_drawings(demo_directory):
    assert (demo_directory / "parts.png").is_file() and len(list(demo_directory.glob("parts/*.jpg"))) == 12


def test_demo_model_is_accurate_and_calibrated(new_creatures):
    correct = np.array([one.label for one in new_creatures.predictions]) == new_creatures.labels
    assert correct.mean() >= 0.85
    assert compute_calibration_error(np.array([one.confidence for one in new_creatures.predictions]), correct) < 12


def test_demo_parts_are_found_where_they_were_drawn(new_creatures):
    centers, boxes = new_creatures.part_centers[:, :, None], new_creatures.boxes

    def compute_hit_rate(boxes):
        return ((centers >= boxes[:, None, :, :2]) & (centers <= boxes[:, None, :, 2:])).all(3).any(2).mean()

    sizes = boxes[..., 2:] - boxes[..., :2]
    corners = np.random.default_rng(0).uniform(0, (WIDTH, HEIGHT) - sizes)
    fixed = make_fixed_boxes(np.tile((WIDTH, HEIGHT), (len(boxes), 1))).reshape(-1, 3, 2, 2).mean(axis=2)
    assert compute_hit_rate(boxes) > 2 * compute_hit_rate(np.concatenate([corners, corners + sizes], axis=2))
    assert compute_hit_rate(boxes) > 2 * compute_hit_rate(
        np.concatenate([fixed - sizes / 2, fixed + sizes / 2], axis=2)
    )


def test_demo_parts_keep_their_numbers_in_both_directions(new_creatures):
    centers, boxes = new_creatures.part_centers, new_creatures.boxes
    offsets = (boxes[:, :, None, :2] + boxes[:, :, None, 2:]) / 2 - centers[:, None]
    nearest_parts = np.linalg.norm(offsets, axis=3).argmin(axis=2)
    faces_right = centers[:, 0, 0] > centers[:, 2, 0]
    usual_parts = [np.bincount(column).argmax() for column in nearest_parts.T]
    assert sorted(usual_parts) == [0, 1, 2]
    for mask in (faces_right, ~faces_right):
        assert (nearest_parts[mask] == usual_parts).mean() >= 0.9


def test_unrelated_image_is_unfamiliar_and_keeps_a_label(demo_directory, new_creatures):
    discs = list(partnet.load(demo_directory / "model").predict_many(draw_disc(color, 0) for color in COLORS.values()))
    assert all(one.unfamiliar and one.label in CLASS_COLORS for one in discs)
    assert np.mean([one.unfamiliar for one in new_creatures.predictions]) <= 0.1


def test_demo_rejects_a_directory_of_other_files(tmp_path, cli):
    (tmp_path / "thesis.txt").touch()
    assert "holds other files" in cli("demo", "-o", tmp_path).err
