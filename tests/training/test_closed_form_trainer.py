import csv
import shutil

import numpy as np
import pytest
import torch
from helpers import COLORS, TINY, write_classes, write_image
from PIL import Image

import partnet
from partnet.models.attention_pooling import PooledClassifier, compute_attention
from partnet.training.folds import Folds
from partnet.training.query_training import fit_queries


def draw_texture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(60, 200, (12, 12, 3), np.uint8)).resize((96, 96))


def test_trained_queries_attend_to_the_one_token_that_holds_the_label():
    generator, image_count = torch.Generator().manual_seed(0), 300
    rows, labels = torch.arange(image_count), torch.arange(image_count) % 3
    positions = torch.randint(25, [image_count], generator=generator)
    tokens = torch.randn(image_count, 25, 128, generator=generator)
    # The planted token has an offset that every class shares, and one for its own class.
    offsets = torch.randn(4, 128, generator=generator)
    tokens[rows, positions] += offsets[-1] + 0.5 * offsets[labels]
    classifier, folds = PooledClassifier(None, [128], 3), Folds(labels, rows % 5, 5)

    untrained, trained = (fit_queries(classifier, [tokens], folds, steps, generator) for steps in (0, 200))
    held_out = folds.list_held_out()[0]
    attention = compute_attention(tokens[held_out], trained.queries[0][0]).mean(dim=1)
    assert (attention.argmax(dim=1) == positions[held_out]).float().mean() >= 0.95
    assert trained.lda_parameters.loss < 0.5 * untrained.lda_parameters.loss


def test_estimate_stays_at_chance_with_random_labels():
    """Trained queries could memorize the labels, so this fails if a fold's model sees its held-out images."""
    pairs = [(draw_texture(seed), "ab"[seed % 2]) for seed in range(120)]
    assert partnet.train(pairs, settings=TINY | {"solving.steps": 100}).held_out.top1 < 66


def test_estimate_stays_at_chance_with_copies_of_randomly_labelled_images(tmp_path):
    for index in range(40):
        for copy in range(3):
            write_image(tmp_path / "ab"[index % 2] / f"{index}-{copy}.jpg", seed=index, quality=80 + copy)
    assert partnet.train(tmp_path, settings=TINY).held_out.top1 < 70


def test_automatic_view_is_stored_as_the_chosen_one(model):
    assert partnet.load(model.path).metadata.architecture.view in ("subject", "whole")


def test_suspects_rank_a_swapped_label_first(tmp_path):
    data = write_classes(tmp_path / "data", 10)
    swapped = write_image(data / "green" / "swapped.png", COLORS["red"], seed=77)
    partnet.train(data, settings=TINY, suspects=tmp_path / "suspects.csv")
    first = next(csv.DictReader((tmp_path / "suspects.csv").read_text("utf-8-sig").splitlines()))
    assert (first["path"], first["label"], first["looks_like"]) == (str(swapped), "green", "red")
    with pytest.raises(partnet.PartnetError, match="would replace this input"):
        partnet.train(tmp_path / "suspects.csv", settings=TINY, suspects=tmp_path / "suspects.csv")


@pytest.mark.parametrize("backbone", ["", "test_vit"])
def test_cascade_stage_alone_classifies_with_either_backbone(discs, tmp_path, backbone):
    partnet.train(discs, tmp_path / "model", settings=TINY | {"network.closer_backbone": backbone})
    model = partnet.load(tmp_path / "model", precision="float32")
    model.backend.ensemble.cascade_threshold.fill_(2)
    model.backend.ensemble.member_weights[1, :-1] = 0
    model.backend.ensemble.member_weights[1, -1] = 1
    predictions = list(model.predict_many(discs / "test"))
    assert all(one.other_shares["other regions"] < 1e-6 < one.other_shares["closer look"] for one in predictions)
    assert np.mean([one.label == one.sample.path.parent.name for one in predictions]) > 0.8


def test_one_image_per_class_trains_without_calibration(tmp_path):
    model = partnet.train(write_classes(tmp_path / "data", 1), tmp_path / "model", settings=TINY)
    prediction = partnet.load(model.path).predict(tmp_path / "data" / "green" / "00.png")
    assert (model.held_out, prediction.label, prediction.calibrated) == (None, "green", False)


def test_class_outnumbered_500_to_1_is_still_predicted(tmp_path):
    write_classes(tmp_path / "data", 500, 0, {"red": COLORS["red"]})
    write_classes(tmp_path / "data", 1, 0, {"blue": COLORS["blue"]})
    model = partnet.train(tmp_path / "data", settings=TINY)
    images = write_classes(tmp_path / "new", 5, 3, {name: COLORS[name] for name in ("blue", "red")})
    assert model.evaluate(images).balanced >= 90


def test_one_thousand_classes_train(tmp_path):
    for index in range(1000):
        color = [25 * int(digit) for digit in f"{index:03d}"]
        for copy in range(1 + (index < 10)):
            write_image(tmp_path / f"{index:03d}" / f"{copy}.bmp", color, [index, copy])
    model = partnet.train(tmp_path, settings=TINY)
    assert len(model.categories) == 1000 and model.predict(tmp_path / "777" / "0.bmp").label == "777"


def test_classes_that_copy_each_other_are_rejected(tmp_path):
    shutil.copytree(write_classes(tmp_path, 4, 0, {"a": COLORS["red"]}) / "a", tmp_path / "b")
    with pytest.raises(partnet.PartnetError, match="nothing to learn"):
        partnet.train(tmp_path, settings=TINY)


def test_training_never_reads_the_test_split(discs, model, tmp_path):
    data = shutil.copytree(discs, tmp_path / "data")
    for path in data.glob("test/*/*"):
        path.write_text("not an image")
    assert partnet.train(data, settings=TINY).id == model.id
