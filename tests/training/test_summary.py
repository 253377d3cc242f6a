"""What `train` reports after training: suspects, weak classes, the learning curve and the model card."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COLORS, TINY, draw_disc
from markdown_it import MarkdownIt
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import PredefinedSplit, cross_val_score

import partnet
from partnet.data.samples import Sample
from partnet.evaluation.metrics import HeldOut
from partnet.training.learning_curve import compute_learning_curve
from partnet.training.summary import summarize_training
from partnet.training.suspects import rank_suspects


def rank_images(class_sizes, wrong_predictions):
    """Every image is predicted correctly, except `wrong_predictions`, by image index."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    predictions, scores = labels.copy(), np.full(len(labels), 0.9)
    for index, (prediction, score) in wrong_predictions.items():
        predictions[index], scores[index] = prediction, score
    samples = [Sample(str(index), "abc"[label]) for index, label in enumerate(labels)]
    return rank_suspects(samples, list("abc"), labels, scores, predictions)


def test_errors_of_a_rare_class_are_not_suspects():
    ranking = rank_images([3, 100, 100], {0: (1, 0.001), 1: (2, 0.002), 50: (2, 0.1)})
    assert [image.path for image in ranking if image.suspect] == ["50"]
    assert [ranking[0].path, ranking[-2].path, ranking[-1].path] == ["50", "0", "1"]


@pytest.mark.parametrize("class_sizes", [[3, 3, 3], [12, 100, 100]], ids=["equally small", "rare but reliable"])
def test_error_that_rarity_does_not_explain_is_a_suspect(class_sizes):
    first = rank_images(class_sizes, {0: (1, 0.001)})[0]
    assert (first.path, first.looks_like, first.suspect) == ("0", "b", True)


def test_summary_gives_balanced_accuracy_and_the_weakest_class():
    labels = np.repeat([0, 1, 2], [100, 100, 5])
    correct = np.arange(205) < 202
    record = {"learning_curve": {"half_top1": 98.0, "full_top1": 98.5, "gain_interval": (-0.5, 1.5)}}
    metadata = SimpleNamespace(class_names=["crow", "wren", "pipit", "single"], record=record)
    summary = " ".join(summarize_training(metadata, HeldOut(np.ones(205), correct, np.arange(205), labels)))
    assert "98.5%" in summary and "classes): 80.0%" in summary
    assert ": pipit (40% of 5)." in summary and "do not cover: 1." in summary
    assert "More images of the common classes are unlikely" in summary


def create_embeddings(images_per_class, separation):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(20), images_per_class)
    embeddings = separation * random.normal(size=(20, 32))[labels] + random.normal(size=(len(labels), 32))
    return embeddings, labels, np.arange(len(labels)) % 5, np.arange(len(labels))


def describe_curve(curve, correct_count=3):
    held_out = HeldOut(np.ones(4), np.arange(4) < correct_count, np.arange(4))
    return summarize_training(SimpleNamespace(record={"learning_curve": curve._asdict()}), held_out)[-1]


def test_learning_curve_rises_with_few_noisy_images():
    embeddings, labels, folds, groups = create_embeddings(10, 0.6)
    curve = compute_learning_curve(embeddings, labels, folds, groups)
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5)
    expected = 100 * cross_val_score(reference, embeddings, labels, cv=PredefinedSplit(folds)).mean()
    assert curve.full_top1 == pytest.approx(expected, abs=1)
    assert describe_curve(curve).startswith("More images are likely")
    assert describe_curve(curve, correct_count=4).startswith("It is unclear")


def test_learning_curve_is_flat_for_separable_classes():
    curve = compute_learning_curve(*create_embeddings(20, 5))
    assert (curve.half_top1, curve.full_top1) == (100, 100) and "unlikely" in describe_curve(curve)


def test_model_card_describes_the_model_without_paths(model, discs):
    card = (model.path / "README.md").read_text("utf-8")
    assert model.id in card and "| blue | 10 |" in card and f"{model.held_out.top1:.1f}%" in card
    assert str(discs) not in card and "image.epochs" not in card


def test_model_card_keeps_class_names_as_text(tmp_path):
    names = ["<img src=x> & `a`", "[link](http://example.org) | *b*", "line\n# heading"]
    pairs = [
        (draw_disc(color, seed), name) for name, color in zip(names, COLORS.values(), strict=True) for seed in range(3)
    ]
    model = partnet.train(pairs, settings=TINY)
    model.save(tmp_path / "model")
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "model" / "README.md").read_text("utf-8"))
    cells = [token.children for token in tokens if token.type == "inline" and token.children]
    plain_texts = {"".join(child.content for child in cell) for cell in cells if {c.type for c in cell} == {"text"}}
    assert {" ".join(name.split()) for name in model.categories} <= plain_texts
