"""Each backbone family, from `--backbone` to a saved model. test_adapters.py checks their features against timm."""

import shutil

import pytest
from backbone_families import FAMILIES, save_timm_model
from helpers import TINY_PAPER, needs_onnx_runtime, write_classes

import partnet

FLOAT32_SETTINGS = {"precision": "float32", "solving.steps": 5, "solving.folds": 2}
# The random RepVGG gives every image the same features. The other two take the same path as `resnet`.
FROZEN_FAMILIES = [name for name in FAMILIES if name not in ("repvgg", "mobilenet", "beit")]


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("small"), 4)


@pytest.fixture
def train_and_reload(small_dataset, discs, tmp_path):
    """Train on a family's local weights, delete them, and check that the loaded model predicts the same."""

    def run(name, **options):
        save_timm_model(tmp_path / "weights", name)
        backbone = f"local-dir:{tmp_path / 'weights'}"
        trained = partnet.train(small_dataset, tmp_path / "model", backbone=backbone, image_size=64, **options)
        shutil.rmtree(tmp_path / "weights")
        loaded, image = partnet.load(tmp_path / "model", precision="float32"), discs / "test" / "red" / "00.png"
        prediction = loaded.predict(image)
        assert prediction.probabilities == pytest.approx(trained.predict(image).probabilities, abs=1e-4)
        assert str(tmp_path) not in (tmp_path / "model" / "README.md").read_text("utf-8")
        return loaded, prediction

    return run


@pytest.mark.parametrize("name", FROZEN_FAMILIES)
def test_default_recipe_trains_saves_loads_and_predicts(name, train_and_reload):
    _, prediction = train_and_reload(name, settings=FLOAT32_SETTINGS)
    assert prediction.label == "red" and len(prediction.parts) == 3


@needs_onnx_runtime
@pytest.mark.parametrize("name", ["dinov3", "swin"])
def test_exported_model_predicts_the_same(name, train_and_reload, tmp_path):
    model, expected = train_and_reload(name, settings=FLOAT32_SETTINGS)
    partnet.export_onnx(model, tmp_path / "model.onnx")
    actual = partnet.load(tmp_path / "model.onnx").predict(expected.path)
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.01)


@pytest.mark.parametrize("name", ["dinov2", "siglip", "dinov3", "swin", "repvgg"])
def test_paper_recipe_tunes_saves_loads_and_predicts(name, train_and_reload):
    keys_from_options = ("pretrained", "network.backbone", "network.size", "parts.")
    settings = {key: value for key, value in TINY_PAPER.items() if not key.startswith(keys_from_options)}
    settings |= {"network.members": ["partnet"], "image.epochs": 1, "partnet.epochs": 1}
    _, prediction = train_and_reload(name, recipe="paper-resnet34", settings=settings)
    assert len(prediction.parts) == TINY_PAPER["network.detectors"]
