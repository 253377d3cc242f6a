"""The subcommands compare, embed and info."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import COLORS, write_image

import partnet
from partnet.comparison import summarize_comparison


def test_compare_gives_the_paired_difference(model, discs):
    # With two of its three class names exchanged, a perfect model gets 4 of the 12 images right.
    metadata = model.metadata.model_copy(update={"class_names": ["green", "blue", "red"]})
    actual = partnet.compare(replace(model, stored=replace(model.stored, metadata=metadata)), model, discs)
    assert (actual.a.only_correct, actual.b.only_correct, actual.settings) == (0, 8, {})
    half_width = 100 * 1.96 * (2 / 3 * 1 / 3 / 12) ** 0.5
    assert actual.interval == pytest.approx((-200 / 3 - half_width, -200 / 3 + half_width), abs=0.01)
    assert "B is better" in summarize_comparison(actual)


def test_compare_command_lists_differing_settings_and_training_images(model, paper_model, discs, cli):
    settings = json.loads(cli("compare", model.path, paper_model.path, discs, "--json", "--float32").out)["settings"]
    assert settings["network.backbone"] == ["test_vit", "test_resnet"] and "seed" not in settings

    text = cli("compare", model.path, model.path, discs / "train", "--float32").out
    assert "-10.0 to +10.0). These images do not show which is better" in text and "trained on 30" in text


def test_embed_saves_the_readable_images_with_their_paths(model, tmp_path, cli):
    paths = [write_image(tmp_path / f"{name}.png", color) for name, color in COLORS.items()]
    (tmp_path / "corrupt.png").write_text("?")
    result = cli("embed", model.path, tmp_path, "-o", tmp_path / "out.npz", "--float32")
    assert result.code == 1 and "corrupt.png" in result.err
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["paths"].tolist() == list(map(str, paths))
        np.testing.assert_allclose(arrays["embeddings"], model.embed(paths), atol=1e-5)


def test_info_shows_classes_scores_and_settings(model, cli):
    actual = json.loads(cli("info", model.path, "--json").out)
    assert (actual["id"], actual["categories"], actual["photos"]) == (model.id, sorted(COLORS), 30)
    assert actual["settings"]["network.backbone"] == "test_vit" and actual["held_out"]["top1"] == model.held_out.top1
    assert "Classes (3): blue, green, red" in cli("info", model.path).out
