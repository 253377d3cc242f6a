import json

import numpy as np
import pytest
from sklearn import metrics

import partnet
from partnet.data.class_lists import Taxonomy
from partnet.data.samples import Sample
from partnet.evaluation.metrics import HeldOut
from partnet.evaluation.scoring import score_predictions
from partnet.evaluation.summary import summarize_evaluation


def score_labels(labels, records, **options):
    return score_predictions([Sample("x", label) for label in labels], records, np.arange(len(labels)), **options)


def test_scores_match_scikit_learn():
    labels, predicted = np.random.default_rng(0).choice(list("abc"), (2, 60), p=[0.6, 0.3, 0.1]).tolist()
    actual = score_labels(labels, [{"label": name} for name in predicted])
    precision, recall, _, _ = metrics.precision_recall_fscore_support(labels, predicted, average=None)
    matrix = metrics.confusion_matrix(labels, predicted)
    assert actual.top1 == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
    assert actual.balanced == pytest.approx(100 * metrics.balanced_accuracy_score(labels, predicted))
    assert actual.confusion == matrix.tolist()
    assert [score.precision for score in actual.categories.values()] == pytest.approx(100 * precision)
    assert [score.recall for score in actual.categories.values()] == pytest.approx(100 * recall)
    expected = {("abc"[i], "abc"[j], count) for (i, j), count in np.ndenumerate(matrix) if i != j and count}
    assert set(actual.errors) == expected


@pytest.mark.parametrize("image_count", [20, 5000])
def test_json_size_is_linear_in_the_images_at_10000_classes(image_count):
    names = [f"class {index}" for index in range(10_000)]
    records = [{"label": name} for name in names[1 : image_count + 1]]
    actual = score_labels(names[:image_count], records, class_names=names).as_json()
    assert len(json.dumps(actual)) < 300 * image_count
    assert len(actual["errors"]) == image_count
    assert actual["errors"][0] == {"label": "class 0", "predicted": "class 1", "photos": 1}


@pytest.mark.parametrize(
    ("kept_count", "correct_count", "expected"),
    [
        (70, 50, "is missed: a confidence of at least 0.900 keeps 70 of 100 images, and 50 of those are correct"),
        (5, 5, "is missed, because too few images are kept: a confidence of at least 0.900 keeps 5 of 100"),
        (0, 0, "is missed: a confidence of at least 0.900 keeps 0 of 100"),
        (80, 76, "is met: a confidence of at least 0.900 keeps 80 of 100 images, and 76 of those"),
    ],
)
def test_summary_states_whether_the_precision_target_is_met(kept_count, correct_count, expected):
    records = [
        {"label": "a" if index < correct_count else "b", "confidence": 0.95 if index < kept_count else 0.6}
        for index in range(100)
    ]
    held_out = HeldOut(np.array([0.9, 0.5]), np.array([True, False]), np.arange(2))
    assert expected in summarize_evaluation(score_labels(["a"] * 100, records, held_out=held_out))


def test_rank_scores_credit_an_error_within_the_taxon():
    taxonomy = Taxonomy(("species", "genus"), {"wolf": ("Canis",), "coyote": ("Canis",), "fox": ("Vulpes",)})
    records = [
        {"label": "wolf", "taxon": "wolf", "taxon_rank": "species"},
        {"label": "coyote", "taxon": "Canis", "taxon_rank": "genus"},
        {"label": "wolf", "taxon": "Canis", "taxon_rank": "genus"},
        {"label": "fox", "taxon": None, "taxon_rank": None},
    ]
    assert score_labels(["wolf", "wolf", "fox", "fox"], records, taxonomy=taxonomy).as_json()["ranks"] == {
        "species": {"photos": 4, "top1": 50, "assigned": 1, "precision": 100},
        "genus": {"photos": 4, "top1": 75, "assigned": 2, "precision": 50},
    }


def test_evaluate_answers_scores_another_method(discs, tmp_path):
    path, taxonomy = tmp_path / "other.jsonl", tmp_path / "taxonomy.csv"
    lines = [json.dumps({"path": str(image.relative_to(discs)), "label": "red"}) for image in discs.glob("test/*/*")]
    path.write_text("\n".join(lines))
    taxonomy.write_text("class,tone\nred,warm\ngreen,warm\nblue,cold\n")
    actual = partnet.evaluate_answers(path, discs, taxonomy=taxonomy)
    assert (actual.top1, actual.ranks["tone"].top1) == pytest.approx((100 / 3, 200 / 3))

    path.write_text("\n".join(lines[1:]))
    with pytest.raises(partnet.PartnetError, match="no prediction for"):
        partnet.evaluate_answers(path, discs)
