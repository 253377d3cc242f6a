from pathlib import Path

import numpy as np
import pytest

from partnet import PartnetError
from partnet.config.dependent_keys import BackboneTraits
from partnet.config.loading import BUILT_IN_RECIPES, load_recipe, parse_settings
from partnet.config.unused_keys import get_used_values

RELEASED_RECIPES = sorted(Path(__file__).with_name("released_recipes").glob("*.toml"))
TRAITS = {
    "patch7": BackboneTraits(7, has_attention=True, supports_dilation=False, required_size=None),
    "cnn": BackboneTraits(32, has_attention=False, supports_dilation=True, required_size=None),
    "fixed": BackboneTraits(32, has_attention=False, supports_dilation=False, required_size=256),
}


def inspect_backbone(name):
    return TRAITS.get(name, BackboneTraits(14, has_attention=True, supports_dilation=False, required_size=None))


def write_recipe(directory, text):
    (directory / "custom.toml").write_bytes(text.encode())
    return directory / "custom.toml"


def test_paper_recipe_has_the_published_hyperparameters():
    recipe = load_recipe("paper-vgg19")
    assert (recipe.network.size, recipe.network.regions, recipe.network.detectors) == (448, 448, 3)
    assert (recipe.descent.batch, recipe.partnet.epochs, recipe.parts.epochs, recipe.parts.crops) == (128, 160, 30, 50)
    assert [round(fraction * 160) for fraction in recipe.partnet.drops] == [80, 120]
    assert [round(fraction * 30) for fraction in recipe.parts.drops] == [10, 20]


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_settings_override_keys_of_any_recipe(name):
    changed = load_recipe(name, parse_settings(["network.detectors=5", "network.members=[partnet, image]"]))
    assert (changed.network.detectors, changed.network.members) == (5, ["partnet", "image"])
    assert changed.network.backbone == load_recipe(name).network.backbone


def test_settings_accept_numpy_scalars():
    assert load_recipe("default", {"seed": np.int64(3)}).seed == 3


@pytest.mark.parametrize(
    "text",
    [
        "[network]\ndetectors = 4\n",
        "\ufeff# comment\r\nnetwork.detectors=4",
        'base = "default"\nnetwork = {detectors = 4}',
    ],
)
def test_file_overrides_its_base(tmp_path, text):
    assert load_recipe(write_recipe(tmp_path, text)) == load_recipe("default", {"network.detectors": 4})


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_copy_of_a_built_in_file_equals_the_built_in_recipe(tmp_path, name):
    assert load_recipe(write_recipe(tmp_path, BUILT_IN_RECIPES[name].read_text("utf-8"))) == load_recipe(name)


@pytest.mark.parametrize("path", RELEASED_RECIPES, ids=lambda path: path.stem)
def test_released_recipe_files_load(path):
    recipe = load_recipe(path)
    assert recipe.network.frozen == (not path.stem.startswith(("paper", "small")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[network]\ndetecters = 3", "'network.detecters' is not a recipe key. Did you mean network.detectors"),
        ("", "sets no keys"),
        ("size = 224", "Did you mean network.size"),
        ("resolution = 448", "Did you mean network.size"),
        ("lr = 0.1", "Did you mean .*image.rate or partnet.rate"),
        ("[partnet]\nlearning-rate = 0.1", r"Did you mean partnet.rate\?"),
        ("batch_size = 8", "Did you mean .*descent.batch"),
        ("[network]\nsize = 0", "network.size is 0: Input should be greater"),
        ("[network]\nsize = true", "network.size is True"),
        ('[network]\nsize = "large"', "network.size is 'large'"),
        ("[image]\nrate = nan", "image.rate"),
        ('base = "paper-vgg19"\n[network]\nboxes = 29', "extents lists only 28"),
        ("[network]\nfrozen = false", "method='solve' requires"),
        ("[image]\nepochs = 50", "image.epochs has no effect"),
        ('base = "papers"', "base is 'papers'"),
        ("seed = \u201c1\u201d", "not valid TOML.*line 1"),
    ],
)
def test_invalid_file_error_names_the_file_and_the_key(tmp_path, text, message):
    with pytest.raises(PartnetError, match=f"custom.toml: .*{message}"):
        load_recipe(write_recipe(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("default", "image.epochs", 50),
        ("default", "image.epochs", 160),
        ("fast", "descent.batch", 8),
        ("paper-resnet34", "solving.folds", 3),
        ("paper-resnet34", "network.glance", 64),
        ("paper-resnet34", "network.closer_backbone", "test_vit"),
    ],
)
def test_unused_setting_is_an_error(name, key, value):
    with pytest.raises(PartnetError, match=f"{key} has no effect"):
        load_recipe(name, {key: value})
    assert key not in get_used_values(load_recipe(name))


def test_ablation_may_turn_off_a_stage_that_other_settings_configure(caplog):
    load_recipe("paper-resnet34", {"network.members": ["image"], "parts.epochs": 2})
    assert "parts.epochs has no effect" in caplog.text


def test_size_scales_its_dependent_keys():
    old, new = load_recipe().network, load_recipe("default", {"network.size": 2 * load_recipe().network.size}).network
    assert (new.tokens, new.closer_tokens) == (4 * old.tokens, 4 * old.closer_tokens)
    assert (new.canvas, new.glance, new.closer_size) == (2 * old.canvas, 2 * old.glance, 2 * old.closer_size)


def test_explicit_key_does_not_follow(tmp_path):
    assert load_recipe("default", {"network.size": 448, "network.tokens": 100}).network.tokens == 100
    recipe_file = write_recipe(tmp_path, "[network]\nsize = 448\ntokens = 100")
    assert load_recipe(recipe_file, {"network.size": 224}).network.tokens == 25


def test_view_without_localization_turns_off_token_pruning():
    assert load_recipe("default", {"network.view": "whole"}).network.tokens == 0


def test_gradient_descent_turns_off_the_cascade():
    assert "closer" not in load_recipe("default", {"method": "descend"}).network.members


def test_backbone_replaces_the_second_backbone_unless_it_is_set(tmp_path):
    recipe_file = write_recipe(tmp_path, 'network.backbone = "local-dir:weights"')
    assert load_recipe(recipe_file).network.closer_backbone is None
    assert load_recipe("fast", {"network.backbone": "a"}).network.closer_backbone is None
    assert load_recipe(recipe_file, {"network.closer_backbone": "b"}).network.closer_backbone == "b"


def test_keys_follow_the_backbone_architecture():
    def load_network(name, backbone):
        return load_recipe(name, shorthands={"backbone": backbone}, inspect_backbone=inspect_backbone).network

    assert load_network("default", "patch7").tokens == 4 * load_recipe().network.tokens
    assert (load_network("default", "cnn").view, load_network("default", "cnn").tokens) == ("whole", 0)
    assert load_network("default", "fixed").size == 256
    assert load_network("paper-resnet34", "cnn").dilated and not load_network("paper-resnet34", "fixed").dilated


def test_shorthands_scale_every_stage():
    shorthands = {"epochs": 16, "learning_rate": 0.01, "batch_size": 32, "image_size": 224}
    recipe = load_recipe("paper-resnet34", {"partnet.epochs": 5}, shorthands=shorthands)
    assert (recipe.image.epochs, recipe.partnet.epochs, recipe.parts.epochs) == (16, 5, 3)
    assert (recipe.image.rate, recipe.parts.rate, recipe.descent.backbone_rate) == pytest.approx((0.01, 0.01, 1e-4))
    assert (recipe.descent.batch, recipe.network.size) == (32, 224)


def test_shorthand_without_effect_or_in_conflict_is_an_error():
    with pytest.raises(PartnetError, match="--batch-size has no effect"):
        load_recipe("default", shorthands={"batch_size": 8})
    with pytest.raises(PartnetError, match=r"--image-size 448 conflicts with network\.size=336"):
        load_recipe("default", {"network.size": 336}, shorthands={"image_size": 448})
