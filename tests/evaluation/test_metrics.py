import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from partnet.data.samples import Annotation
from partnet.evaluation.metrics import (
    HeldOut,
    compute_accuracy_interval,
    compute_calibration_error,
    compute_paired_difference,
)
from partnet.evaluation.part_metrics import AnnotatedParts, compute_part_metrics


@pytest.mark.parametrize("correct_count", [0, 13, 40])
def test_accuracy_interval_is_wilsons_and_ignores_duplicates(correct_count):
    correct = np.arange(40) < correct_count
    expected = pytest.approx(100 * np.array(binomtest(correct_count, 40).proportion_ci(method="wilson")), abs=1e-4)
    assert compute_accuracy_interval(correct, np.arange(40)) == expected
    assert compute_accuracy_interval(correct.repeat(5), np.arange(40).repeat(5)) == expected


def test_paired_difference_depends_only_on_disagreements():
    first, second = np.arange(100) < 90, np.arange(100) < 80
    expected = pytest.approx((10, 10 - 5.88, 10 + 5.88), abs=0.01)
    assert compute_paired_difference(first, second, np.arange(100)) == expected


def test_calibration_error_weights_each_bin_by_its_count():
    error = compute_calibration_error(np.array([0.9, 0.9, 0.9, 0.5]), np.array([True, True, False, True]))
    assert error == pytest.approx(100 * (0.75 * (0.9 - 2 / 3) + 0.25 * 0.5))


def test_held_out_threshold_is_the_lowest_that_reaches_the_precision():
    held_out = HeldOut(np.array([0.9, 0.8, 0.7, 0.7, 0.6]), np.array([1, 1, 1, 0, 1], bool), np.arange(5))
    assert [held_out.find_threshold(precision) for precision in (100, 80)] == [0.8, 0.6]
    assert HeldOut(np.array([0.9]), np.array([False]), np.arange(1)).find_threshold(50) is None


def test_held_out_balanced_accuracy_exposes_a_rare_class():
    labels, predicted = np.array([0] * 95 + [2] * 5), np.array([0] * 98 + [2] * 2)
    held_out = HeldOut.from_arrays(HeldOut(np.ones(100), labels == predicted, np.arange(100), labels).to_arrays())
    assert held_out.top1 == 97
    assert held_out.balanced == pytest.approx(100 * metrics.balanced_accuracy_score(labels, predicted))
    assert held_out.compute_class_recalls() == [(2, 40, 5), (0, 100, 95)]
    assert HeldOut(np.ones(100), labels == predicted, np.arange(100)).balanced is None


def make_parts(centers, keypoints):
    boxes = np.concatenate([centers - 5, centers + 5], axis=2)
    return AnnotatedParts(boxes, [Annotation((0, 0, 100, 100), points) for points in keypoints])


def test_part_metrics_match_arithmetic_and_scikit_learn():
    random = np.random.default_rng(0)
    centers, keypoints = random.uniform(0, 100, (50, 2, 2)), random.uniform(0, 100, (50, 4, 2))
    keypoints[:, :2] = centers
    nearest = np.linalg.norm(keypoints[:, :, None] - centers[:, None], axis=3).argmin(axis=2).ravel()
    actual, names = compute_part_metrics(make_parts(centers, keypoints), None), np.tile(np.arange(4), 50)
    assert actual.nmi == pytest.approx(100 * metrics.normalized_mutual_info_score(names, nearest))
    assert actual.ari == pytest.approx(100 * metrics.adjusted_rand_score(names, nearest))

    # In training the keypoints equal the centers. The test image's one visible keypoint is offset by (3, 4).
    test = make_parts(np.array([[[98.0, 50], [103, 50]]]), np.array([[[95, 46], [np.nan, np.nan]]]))
    actual = compute_part_metrics(test, make_parts(centers, centers))
    assert (actual.on_object, actual.overlap, actual.keypoint_error) == pytest.approx((50, 1 / 3, 5))
