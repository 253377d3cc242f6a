import shutil

import numpy as np
import pytest
import torch
from helpers import COLORS, TINY_PAPER, draw_color_blends, draw_disc, write_image
from PIL import Image

import partnet
from partnet.data.samples import Sample


def test_the_model_learns_the_classes(model, discs):
    assert model.evaluate(discs).top1 == 100


def test_a_prediction_does_not_depend_on_its_batch(either_model):
    images = [
        draw_disc(color, 5, size) for color in [*COLORS.values(), (120, 110, 110)] for size in ((300, 40), (50, 70))
    ]
    for image, actual in zip(images, either_model.predict_many(images), strict=True):
        expected = either_model.predict(image)
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
        assert [part.box for part in actual.parts] == [part.box for part in expected.parts]


def test_every_lossless_encoding_gives_the_same_prediction(model, tmp_path):
    image, exif = draw_disc(COLORS["red"], 1, (300, 200)), Image.Exif()
    exif[0x0112] = 8
    image.rotate(-90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    image.convert("RGBA").save(tmp_path / "opaque.png")
    for suffix in ("bmp", "tif", "webp"):
        image.save(tmp_path / f"plain.{suffix}", lossless=True)
    for source in [*tmp_path.iterdir(), (tmp_path / "plain.bmp").read_bytes(), np.asarray(image)]:
        assert model.predict(source).as_json() | {"path": None} == model.predict(image).as_json()


def test_each_members_share_is_its_weighted_probability_of_the_label(paper_model):
    for prediction in paper_model.predict_many(draw_color_blends(8)):
        index, members = paper_model.categories.index(prediction.label), prediction.member_probabilities
        total = sum(probabilities[index] for probabilities in members.values())
        actual = dict.fromkeys(members, 0) | prediction.other_shares
        actual["partnet"] = actual["other regions"] + sum(part.share for part in prediction.parts)
        assert all(part.share > 0 for part in prediction.parts)
        assert [actual[name] for name in members] == pytest.approx(
            [row[index] / total for row in members.values()], 1e-4
        )


def test_partnet_full_is_the_mean_of_its_members(discs):
    model = partnet.train(discs, recipe="paper-resnet34", settings=TINY_PAPER | {"network.early_answer": False})
    prediction = model.predict(draw_disc(COLORS["red"], 3))
    assert list(prediction.member_probabilities) == ["partnet", "image", "part model 1", "part model 2"]
    expected = np.mean(list(prediction.member_probabilities.values()), axis=0)
    assert prediction.class_probabilities == pytest.approx(expected, abs=1e-5)
    assert (prediction.calibrated, prediction.unfamiliar) == (False, None)


@pytest.mark.parametrize(
    ("member_tenths", "run_count"),
    [
        ([(9, 1, 0), (9, 1, 0), (9, 1, 0), (0, 10, 0), (0, 10, 0)], 3),
        ([(8, 2, 0), (8, 2, 0), (8, 2, 0), (5, 5, 0), (0, 10, 0)], 4),
        ([(8, 2, 0), (8, 2, 0), (8, 2, 0), (0, 10, 0), (0, 10, 0)], 5),
    ],
)
def test_early_exit_skips_only_members_that_cannot_change_the_label(discs, member_tenths, run_count):
    """In the last case the two remaining members overturn a margin of 1.8."""
    settings = TINY_PAPER | {"network.detectors": 3, "network.frozen": True}
    model, members = partnet.train(discs, recipe="paper-resnet34", settings=settings), np.array(member_tenths) / 10
    network = model.backend.ensemble
    heads = [network.streams.classification[-1], *(one.head for one in (network.image_model, *network.part_models))]
    for head, probabilities in zip(heads, members, strict=True):
        head.weight.data.zero_()
        head.bias.data.fill_(-30)[:3] = torch.tensor(probabilities + 1e-9).log()
    sample = Sample(discs / "test/red/00.png")
    early, (complete,) = model.predict(sample), model.predict_samples([sample])
    assert (len(early.member_probabilities), len(complete.member_probabilities)) == (run_count, 5)
    for prediction in (early, complete):
        assert prediction.label == model.categories[members.sum(axis=0).argmax()]
        assert prediction.confidence == pytest.approx(members[:run_count].mean(axis=0).max(), abs=1e-4)


def test_the_parts_of_a_boxed_sample_are_in_the_pixels_of_the_whole_image(model):
    crop, scene = draw_disc(COLORS["green"], 4), Image.new("RGB", (1000, 800))
    scene.paste(crop, (700, 500))
    actual = model.predict(Sample(scene, box=(700, 500, 796, 572)))
    expected_boxes = np.add([part.box for part in model.predict(crop).parts], (700, 500, 700, 500))
    assert actual.label == "green" and np.abs(np.array([part.box for part in actual.parts]) - expected_boxes).max() <= 1


@pytest.mark.parametrize("size", [(1, 1), (5000, 2)])
def test_extreme_shapes_get_boxes_inside_the_image(either_model, size):
    prediction = either_model.predict(Image.new("RGB", size))
    for left, top, right, bottom in (part.box for part in prediction.parts):
        assert 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]
    assert prediction.draw().mode == "RGB"


def test_predict_many_streams_from_an_endless_source(model):
    assert next(model.predict_many(iter(lambda: draw_disc(COLORS["blue"], 0), None))).label == "blue"


def test_predict_many_lets_its_source_close_images_and_reuse_an_array(model, discs):
    def generate_frames():
        array = np.zeros((72, 96, 3), np.uint8)
        for name in COLORS:
            with Image.open(discs / "test" / name / "00.png") as image:
                yield image
            array[:] = image
            yield array

    assert [one.label for one in model.predict_many(generate_frames())] == [name for name in COLORS for _ in range(2)]


def test_predict_many_raises_for_an_unreadable_image_only_when_it_is_reached(model, tmp_path):
    paths = [write_image(tmp_path / "a.png"), tmp_path / "missing.png", write_image(tmp_path / "c.png")]
    stream = model.predict_many(paths)
    assert next(stream).label == "red"
    with pytest.raises(partnet.PhotoError, match=r"missing\.png: No such file"):
        next(stream)
    result_types = [type(result) for result in model.predict_many(paths, keep_going=True)]
    assert result_types == [partnet.Prediction, partnet.Failure, partnet.Prediction]


def test_predict_points_to_predict_many_for_several_images(model, discs):
    for images in ([discs / "test/red/00.png"], discs):
        with pytest.raises(partnet.PhotoError, match="predict_many takes several"):
            model.predict(images)


def test_embed_gives_float32_rows_whose_nearest_neighbor_has_the_same_class(model, discs):
    embeddings = model.embed(discs / "test")
    assert (embeddings.dtype, len(embeddings), model.embed([]).shape) == (np.float32, 12, (0, embeddings.shape[1]))
    distances = np.linalg.norm(embeddings[:, None] - embeddings, axis=2) + np.diag([np.inf] * 12)
    assert np.mean(distances.argmin(axis=1) // 4 == np.arange(12) // 4) > 0.8


@pytest.mark.parametrize("size", [(96, 72), (300, 400)])
def test_to_module_gives_the_logits_of_the_models_probabilities(either_model, size):
    images, module = [draw_disc(color, 0, size) for color in COLORS.values()], either_model.to_module()
    logits = module(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).to(next(module.parameters()).device))
    expected = np.stack([prediction.class_probabilities for prediction in either_model.predict_many(images)])
    np.testing.assert_allclose(logits.detach().softmax(dim=1).cpu(), expected, atol=0.05 if size[0] > 96 else 1e-4)


def test_evaluate_matches_labels_by_name_when_a_split_lacks_a_class(model, discs, tmp_path):
    shutil.copytree(discs / "test" / "red", tmp_path / "red")
    write_image(tmp_path / "amber" / "0.png")
    evaluation = model.evaluate(tmp_path)
    assert (evaluation.top1, evaluation.categories["red"].recall, evaluation.categories["amber"].recall) == (80, 100, 0)


def test_evaluate_counts_training_images_even_when_resized(model, discs, tmp_path, caplog):
    for path in discs.glob("train/*/*.png"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        Image.open(path).resize((192, 144)).save(tmp_path / path.parent.name / path.name)
    assert model.evaluate(tmp_path).trained_on == 30 and "trained on 30 of these 30" in caplog.text
    assert model.evaluate(discs).trained_on == 0


def test_an_image_level_model_alone_runs_its_backbone_once(discs):
    model = partnet.train(discs, recipe="paper-resnet34", settings=TINY_PAPER | {"network.members": ["image"]})
    backend, sample, calls = model.backend, Sample(discs / "test/red/00.png"), []
    image_model = backend.ensemble.image_model
    for encoder in (backend.ensemble.encoder, image_model.encoder):
        encoder.backbone.register_forward_hook(lambda *_: calls.append(1))
    prediction, images = model.predict(sample), backend.to_device(backend.collate([model.load_image(sample)]))
    assert len(calls) == 1
    expected = image_model(image_model.encoder.encode(images).global_features)
    assert prediction.confidence == pytest.approx(expected.max().item())
