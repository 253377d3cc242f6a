import logging
import shutil

import numpy as np
import pytest
import torch
from distributed_helpers import run_distributed
from helpers import TINY, assert_same_weights, to_set_options, write_image
from PIL import Image
from torchvision.transforms.v2 import functional

import partnet
from partnet.config.recipe import Finetune
from partnet.models.box_ops import ImageBatch
from partnet.training import finetune_trainer, loop
from partnet.training.augmentation import crop_randomly, jitter_colors
from partnet.training.optimizers import create_finetune_optimizer

FROZEN = {key: value for key, value in TINY.items() if "closer" not in key} | {"network.members": ["partnet"]}
SETTINGS = FROZEN | {"finetune.epochs": 3, "finetune.rate": 1e-3, "finetune.batch": 8, "finetune.validation": 0.3}


def finetune(data, overrides=None, output=None):
    return partnet.train(data, output, recipe="finetune", settings=SETTINGS | (overrides or {}), device="cpu")


def get_backbone_weights(model):
    return torch.cat([value.flatten() for value in model.backend.ensemble.main_pass.backbone.parameters()])


@pytest.fixture
def keep_tuned_solution(monkeypatch):
    """Skip both comparisons with the frozen solution, which is already perfect on the discs."""
    monkeypatch.setattr(finetune_trainer.FinetuneTrainer, "_select_solution", lambda self, frozen, tuned, _: tuned)
    monkeypatch.setattr(
        finetune_trainer, "Task", lambda **fields: loop.Task(**fields | {"early_stopping_epochs": None})
    )


def test_tuned_model_is_calibrated_on_validation_images_and_reloads(discs, tmp_path, keep_tuned_solution, caplog):
    caplog.set_level(logging.INFO, "partnet")
    model = finetune(discs, output=tmp_path / "model")
    assert not torch.equal(*map(get_backbone_weights, (model, partnet.train(discs, settings=FROZEN, device="cpu"))))
    assert [(record.stage, record.epoch) for record in model.history] == [("finetune", epoch) for epoch in (1, 2, 3)]
    assert len(model.held_out.correct) == 9
    assert caplog.text.index("Fine-tuning takes about") < caplog.text.index("Fine-tuning: epoch 1/3")
    loaded, image = partnet.load(tmp_path / "model", device="cpu", precision="float32"), discs / "test/red/00.png"
    prediction = loaded.predict(image)
    assert prediction.calibrated and len(prediction.parts) == 3 and loaded.evaluate(discs).top1 >= 75
    assert prediction.probabilities == pytest.approx(model.predict(image).probabilities, abs=1e-5)


def test_estimate_stays_at_chance_with_random_labels(tmp_path, keep_tuned_solution):
    """The backbone memorizes its training images, so any leak would lift the estimate far above 50%."""
    for index, color in enumerate(np.random.default_rng(0).integers(256, size=(80, 2, 2, 3), dtype=np.uint8)):
        path = write_image(tmp_path / "ab"[index % 2] / f"{index}.png")
        Image.fromarray(color).resize((64, 64), Image.Resampling.BICUBIC).save(path)
    overrides = {"network.view": "whole", "network.size": 48, "network.canvas": 64, "finetune.epochs": 40}
    overrides |= {"finetune.min_crop_area": 1.0, "finetune.color_jitter": 0.0, "finetune.validation": 0.5}
    settings = {key: value for key, value in SETTINGS.items() if key not in ("network.glance", "network.tokens")}
    settings |= overrides | {"finetune.batch": 20, "finetune.rate": 3e-3, "finetune.layer_decay": 1.0}
    model = partnet.train(tmp_path, recipe="finetune", settings=settings, device="cpu")
    assert model.history[-1].train_accuracy >= 90
    assert len(model.held_out.correct) == 40 and model.held_out.top1 < 66  # Two standard errors above chance


def test_harmful_tuning_stops_early_and_keeps_frozen_solution(discs, caplog):
    overrides = {"finetune.rate": 0.3, "finetune.epochs": 8, "finetune.early_stopping_epochs": 1}
    model = finetune(discs, overrides | {"finetune.layer_decay": 1.0})
    assert len(model.history) < 8 and "keeps the frozen backbone" in caplog.text
    assert_same_weights(model, partnet.train(discs, settings=FROZEN, device="cpu"))
    assert len(model.held_out.correct) == 30


def test_too_few_images_keep_frozen_solution(discs, tmp_path, caplog):
    data = shutil.copytree(discs / "train", tmp_path / "data", ignore=shutil.ignore_patterns("0[2-9].png"))
    assert finetune(data).history == [] and "The backbone is not fine-tuned" in caplog.text


def test_interrupted_run_resumes_to_same_weights(discs, empty_cache, keep_tuned_solution, monkeypatch):
    expected, write_entry = finetune(discs), loop.write_entry

    def write_and_interrupt(path, tensors):
        write_entry(path, tensors)
        if "checkpoint" in path.name and tensors["counters"][0] == 4:
            raise KeyboardInterrupt

    empty_cache()
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "write_entry", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        finetune(discs)
    resumed = finetune(discs)
    assert_same_weights(resumed, expected)
    assert resumed.history == expected.history


def test_two_processes_match_one(discs, tmp_path, empty_cache):
    run_distributed("train", discs, "-o", tmp_path / "model", "--recipe=finetune", *to_set_options(SETTINGS))
    empty_cache()
    expected, actual = finetune(discs), partnet.load(tmp_path / "model", device="cpu", precision="float32")
    for column in ("loss", "validation_loss", "gradient_norm"):
        actual_values, expected_values = ([getattr(row, column) for row in one.history] for one in (actual, expected))
        assert actual_values == pytest.approx(expected_values, rel=1e-2) and len(actual_values) == 3
    torch.testing.assert_close(*map(get_backbone_weights, (actual, expected)), rtol=0, atol=2e-3)


def test_optimizer_warms_up_and_decays_by_layer():
    head, first, last = (torch.nn.Linear(2, 2) for _ in range(3))
    layers, settings = [list(first.parameters()), list(last.parameters())], Finetune(rate=0.01, layer_decay=0.5)
    optimizer, set_learning_rates = create_finetune_optimizer(list(head.parameters()), layers, settings, 10, 10)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.05, 0] * 3
    for step, factor in [(0, 0.01), (50, 0.5), (75, (1 - 0.5**0.5) / 2)]:
        set_learning_rates(step)
        expected = factor * np.array([0.1, 0.01, 0.005])
        assert [group["lr"] for group in optimizer.param_groups[::2]] == pytest.approx(expected)


def test_random_crop_stays_inside_box_and_keeps_area():
    noise = torch.rand(200, 4, generator=torch.Generator().manual_seed(0))
    boxes = crop_randomly(torch.tensor([[10.0, 20, 110, 70]]).expand(200, -1), noise, min_area=0.4)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) / 5000
    assert (boxes[:, :2] >= torch.tensor([10, 20])).all() and (boxes[:, 2:] <= torch.tensor([110.001, 70.001])).all()
    assert 0.399 < areas.min() < 0.45 and areas.max() > 0.9


def test_color_jitter_matches_torchvision_and_ignores_padding():
    image = torch.randint(60, 180, (3, 6, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images = ImageBatch(torch.nn.functional.pad(image, (0, 8, 0, 10))[None], torch.tensor([[8.0, 6.0]]))
    actual = jitter_colors(images, torch.tensor([[0.75, 0.0, 0.25]]), strength=0.4).pixels[0, :, :6, :8]
    expected = functional.adjust_saturation(functional.adjust_brightness(image / 255, 1.2), 0.8)
    torch.testing.assert_close(actual.float(), 255 * functional.adjust_contrast(expected, 0.6), rtol=0, atol=0.6)
