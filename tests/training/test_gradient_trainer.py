import logging
import shutil
from functools import partial

import pytest
import torch
from distributed_helpers import run_distributed
from helpers import TINY, TINY_PAPER, assert_same_weights, to_set_options, write_classes

import partnet
from partnet.data.samples import Sample
from partnet.models.streams import get_output_layer
from partnet.training import image_store

DETERMINISTIC = {"partnet.dropout": 0.0, "descent.freeze_batch_norm": True}
IMAGE_LEVEL = {
    key: value
    for key, value in TINY_PAPER.items()
    if key.split(".")[-1] not in ("cells", "boxes", "hidden", "detectors") and not key.startswith("part")
} | {"network.members": ["image"]}
NO_PART_MODELS = {key: value for key, value in TINY_PAPER.items() if not key.startswith("parts.")} | {
    "network.members": ["partnet", "image"]
}


def train_paper_recipe(data, settings, output=None):
    return partnet.train(data, output, recipe="paper-resnet34", settings=settings, device="cpu")


def test_every_member_learns(discs):
    settings = TINY_PAPER | {"descent.optimizer": "adamw", "descent.backbone_rate": 0.003, "partnet.dropout": 0.0}
    for stage in ("image", "partnet", "parts"):
        settings |= {f"{stage}.epochs": 10, f"{stage}.rate": 0.01}
    evaluation = train_paper_recipe(discs, settings | {"descent.check_convergence": True}).evaluate(discs)
    assert len(evaluation.members) == 4 and min(evaluation.members.values()) >= 75


def test_history_has_each_epoch_of_each_stage(discs, tmp_path, empty_cache, caplog):
    caplog.set_level(logging.INFO, "partnet")
    settings = TINY_PAPER | {"image.epochs": 4, "partnet.epochs": 1, "parts.epochs": 1}
    train_paper_recipe(discs, settings, tmp_path / "model")
    history = partnet.load(tmp_path / "model", precision="float32").history
    assert [record.stage for record in history] == ["image"] * 4 + ["partnet", "part 1", "part 2"]
    assert [record.learning_rate for record in history[:4]] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    assert [record.detector_entropy is not None for record in history] == [False] * 4 + [True, False, False]
    # 27 training and 3 validation images.
    assert all(round(record.train_accuracy * 0.27, 2).is_integer() for record in history)
    assert {round(record.validation_accuracy) for record in history} <= {0, 33, 67, 100}
    assert (tmp_path / "model/history.csv").read_text().startswith("stage,epoch,learning_rate,loss,train_accuracy,")
    assert f"train accuracy {history[3].train_accuracy:.1f}% (chance 33.3%), validation loss" in caplog.text
    assert train_paper_recipe(discs, settings).history == history  # Reused from the cache.


def test_validation_split_gets_no_gradient_step(discs, tmp_path, caplog):
    caplog.set_level(logging.INFO, "partnet")
    data = shutil.copytree(discs, tmp_path / "data")
    write_classes(data / "val", 3, seed=2)
    with_validation = train_paper_recipe(data, IMAGE_LEVEL)
    assert "Gradient steps use 30 images. 9 images of the validation split are held out" in caplog.text
    without_validation = train_paper_recipe(discs, IMAGE_LEVEL | {"descent.validation": 0.0})
    heads = (model.backend.ensemble.image_model.head.weight for model in (with_validation, without_validation))
    assert torch.equal(*heads)


def test_validation_images_calibrate_and_estimate(discs, tmp_path):
    data = shutil.copytree(discs, tmp_path / "data")
    write_classes(data / "val", 7, seed=2)
    train_paper_recipe(data, NO_PART_MODELS, tmp_path / "model")
    model = partnet.load(tmp_path / "model", device="cpu", precision="float32")
    predictions = list(model.predict_many(sorted(data.glob("val/*/*"))))
    assert all(prediction.calibrated for prediction in predictions)
    assert model.held_out.confidence == pytest.approx([one.confidence for one in predictions], abs=1e-3)
    assert model.held_out.top1 == pytest.approx(model.evaluate(data / "val").top1)


@pytest.mark.parametrize("members", [["image"], ["parts"], ["image", "parts"], ["partnet", "parts"]])
def test_member_does_not_depend_on_other_members(discs, paper_model, empty_cache, members):
    """The empty cache makes the subset train its own weights."""
    samples = [Sample(discs / "test" / "red" / "00.png")]
    settings = IMAGE_LEVEL if members == ["image"] else TINY_PAPER | {"network.members": members}
    model = partnet.train(discs, recipe="paper-resnet34", settings=settings)
    actual, expected = (next(one.predict_samples(samples)).member_probabilities for one in (model, paper_model))
    assert {name.replace("part model", "parts").split()[0] for name in actual} == set(members)
    for name, probabilities in actual.items():
        assert probabilities == pytest.approx(expected[name], abs=1e-5)


def test_streams_train_on_frozen_transformer(discs):
    settings = {key: value for key, value in TINY.items() if "closer" not in key and key != "solving.steps"}
    settings |= {"method": "descend", "network.members": ["partnet", "image"], "network.sharpness": 8}
    settings |= {"descent.optimizer": "adamw", "image.rate": 0.01, "partnet.rate": 0.01}
    model = partnet.train(discs, settings=settings | {"image.epochs": 30, "partnet.epochs": 30})
    assert min(model.evaluate(discs).members.values()) >= 75


@pytest.mark.parametrize("svb", [False, True])
def test_svb_bounds_classification_stream(discs, svb):
    model = train_paper_recipe(discs, NO_PART_MODELS | {"partnet.svb": svb, "partnet.rate": 1e-3})
    singular_values = torch.linalg.svdvals(get_output_layer(model.backend.ensemble.streams.classification).weight)
    assert (singular_values.min() > 0.65) == svb


def test_gradient_accumulation_takes_same_steps(discs):
    settings = TINY_PAPER | DETERMINISTIC
    accumulated = train_paper_recipe(discs, settings | {"descent.device_batch": 3})
    assert_same_weights(train_paper_recipe(discs, settings), accumulated, 1e-4)


def test_micro_batch_of_one_freezes_batch_norm(tmp_path):
    """ResNeSt normalizes a 1x1 map, which has no variance in a batch of one."""
    settings = IMAGE_LEVEL | {"network.backbone": "resnest14d", "descent.device_batch": 1, "image.epochs": 1}
    model = train_paper_recipe(write_classes(tmp_path, 1), settings | {"network.dilated": False, "network.size": 128})
    counters = [value for name, value in model.backend.modules.named_buffers() if name.endswith("batches_tracked")]
    assert counters and not any(counters)


# With no budget: once in each epoch, and the training images again to recompute the batch norm statistics.
@pytest.mark.parametrize(("budget", "expected_counts"), [(10**9, {1}), (0, {3, 4})])
def test_image_is_decoded_once_within_memory_budget(discs, empty_cache, monkeypatch, budget, expected_counts):
    names, load = [], image_store.load_resized_image
    monkeypatch.setattr(image_store, "MAX_HOST_BYTES", budget)
    monkeypatch.setattr(image_store, "load_resized_image", lambda *call: names.append(call[0].name) or load(*call))
    monkeypatch.setattr("partnet.training.loop.PREFETCH_BATCHES", 1)
    train_paper_recipe(discs, IMAGE_LEVEL | {"image.epochs": 3})
    assert {names.count(name) for name in names} == expected_counts and len(set(names)) == 30


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        # ConvNeXt keeps a normalization layer of its removed classifier, which gets no gradient.
        ("paper-resnet34", TINY_PAPER | DETERMINISTIC | {"descent.batch": 7, "network.backbone": "test_convnext"}),
        ("default", TINY),
    ],
    ids=["paper", "default"],
)
def test_two_processes_match_one(discs, tmp_path, empty_cache, recipe, settings):
    run_distributed("train", discs, "-o", tmp_path / "model", f"--recipe={recipe}", *to_set_options(settings))
    empty_cache()
    expected = partnet.train(discs, recipe=recipe, settings=settings, device="cpu")
    actual = partnet.load(tmp_path / "model", device="cpu", precision="float32")
    if recipe == "default":  # The whitening matrix is defined only up to a rotation, so compare predictions.
        image = discs / "test/red/00.png"
        assert actual.predict(image).probabilities == pytest.approx(expected.predict(image).probabilities, abs=1e-3)
    else:
        assert_same_weights(actual, expected, 1e-4)
        assert [one.loss for one in actual.history] == pytest.approx([one.loss for one in expected.history], rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image.rate": 1e30, "descent.backbone_rate": 1e30}, "Image-level model: the loss is not finite"),
        ({"image.rate": 1e-30, "image.epochs": 2}, r"Image-level model learned nothing.* is [\d.]+% \(chance 33\.3%\)"),
    ],
    ids=["diverged", "two epochs at chance"],
)
def test_failed_stage_raises_and_saves_no_model(tmp_path, overrides, message):
    # Every class has the same color, so the labels carry no information.
    data = write_classes(tmp_path / "data", 10, 0, dict.fromkeys("abc", (200, 30, 30)))
    with pytest.raises(partnet.PartnetError, match=message):
        train_paper_recipe(data, IMAGE_LEVEL | {"descent.check_convergence": True} | overrides, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_compiled_backbone_takes_same_steps_and_is_restored(discs, empty_cache, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    settings = IMAGE_LEVEL | {"descent.batch": 9, "image.epochs": 1}
    compiled = train_paper_recipe(discs, settings | {"descent.compile": True})
    assert len(graphs) == 1 and "forward" not in vars(compiled.backend.ensemble.encoder.backbone)
    empty_cache()
    assert_same_weights(compiled, train_paper_recipe(discs, settings))
