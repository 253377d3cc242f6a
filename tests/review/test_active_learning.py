import numpy as np
import pytest
from sklearn.linear_model import Ridge

from partnet.serve.review import active_learning
from partnet.serve.review.active_learning import UNLABELLED, ActiveLearner


def create_clusters(sizes, noise=0.3):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    return (random.normal(size=(len(sizes), 32))[labels] + noise * random.normal(size=(len(labels), 32))), labels


def test_fit_matches_ridge_regression_with_each_labelled_image_left_out(monkeypatch):
    monkeypatch.setattr(active_learning, "MAX_SCORE_ELEMENTS", 50)
    features, labels = create_clusters([20, 20, 20], noise=3)
    known_mask = np.arange(60) % 2 == 0
    proposals = ActiveLearner(features).fit(np.where(known_mask, 10 * labels, UNLABELLED))

    centered = features - features.mean(axis=0)
    inputs = np.c_[
        centered / np.linalg.norm(centered, axis=1, keepdims=True), np.full(60, active_learning.BIAS_FEATURE)
    ]
    for index in range(60):
        mask = known_mask & (np.arange(60) != index)
        ridge = Ridge(active_learning.RIDGE_PENALTY, fit_intercept=False).fit(inputs[mask], np.eye(3)[labels[mask]])
        scores = ridge.predict(inputs[index, None])[0]
        assert proposals.classes[index].tolist() == (10 * np.argsort(-scores)[:2]).tolist()
        assert proposals.margins[index] == pytest.approx(np.diff(np.sort(scores))[-1], abs=1e-4)


def test_first_queries_are_pure_groups_of_different_classes():
    features, labels = create_clusters([30] * 4)
    learner, known_labels, group_classes = ActiveLearner(features), np.full(120, UNLABELLED), []
    for _ in range(4):
        query = learner.select_query(known_labels == UNLABELLED)
        assert query.is_group
        group_classes += set(labels[query.indices])
        known_labels[query.indices] = labels[query.indices]
        learner.fit(known_labels)
    assert sorted(group_classes) == [0, 1, 2, 3]
    assert not learner.select_query(known_labels == UNLABELLED).is_group


def test_query_finds_rare_classes_that_have_no_label():
    features, labels = create_clusters([2000, 2000, 8, 8])
    known_labels = np.where((np.arange(len(labels)) % 100 == 0) & (labels < 2), labels, UNLABELLED)
    learner = ActiveLearner(features)
    proposals = learner.fit(known_labels)
    assert {2, 3} <= set(labels[learner.select_query(known_labels == UNLABELLED).indices])
    assert proposals.confidences[labels < 2, 0].min() > 0.9


def test_suspects_are_the_flipped_labels_and_never_a_rare_class():
    features, labels = create_clusters([40, 40, 1])
    labels[[3, 50]] = 1, 0
    assert np.flatnonzero(ActiveLearner(features).fit(labels).suspect_mask).tolist() == [3, 50]


@pytest.mark.parametrize("image_count", [1, 3])
def test_identical_features_and_exhausted_pools_give_valid_queries(image_count):
    learner = ActiveLearner(np.ones((image_count, 4)))
    assert sorted(learner.select_query(np.ones(image_count, bool)).indices) == list(range(image_count))
    assert not len(learner.select_query(np.zeros(image_count, bool)).indices)
