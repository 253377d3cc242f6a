import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from partnet.models.ood import OODDetector
from partnet.training.calibration import calibrate_members, calibrate_ood_detector, fit_logit_scale
from partnet.training.folds import NEVER_HELD_OUT, Folds
from partnet.training.lda import RunningMoments, compute_moments, fit_lda, fit_ood_detector


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def test_lda_from_running_moments_matches_scikit_learn(generator):
    labels = torch.arange(90) % 3
    features = torch.randn(90, 5, generator=generator) @ torch.randn(5, 5, generator=generator) + labels[:, None]
    running = RunningMoments(3, 5)
    running.add(features[:25], labels[:25])
    running.add(features[25:60], labels[25:60])
    moments = running.compute()
    actual = fit_lda(moments, 0.4, torch.ones(5)).compute_logits(features[60:]) / moments.covariance.diagonal().mean()
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.4).fit(features[:60], labels[:60])
    np.testing.assert_allclose(actual.softmax(dim=1), expected.predict_proba(features[60:]), atol=1e-4)
    np.testing.assert_allclose(actual.sum(dim=1), 0, atol=1e-4)


def test_temperature_scaling_undoes_known_overconfidence(generator):
    logits = 2 * torch.randn(5000, 4, generator=generator)
    labels = torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]
    assert fit_logit_scale(2 * logits, labels)[0] == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("is_informative", [True, False])
def test_cascade_runs_only_if_its_second_stage_helps(generator, is_informative):
    logits = 2 * torch.randn(4000, 2, 4, generator=generator)
    true_logits = logits.sum(dim=1) if is_informative else logits[:, 0]
    labels = torch.multinomial(true_logits.softmax(dim=1), 1, generator=generator)[:, 0]
    calibration = calibrate_members(logits, labels, max_cascade_fraction=0.4)
    confidences = (logits[:, 0] * calibration.member_weights[0, 0]).softmax(dim=1).amax(dim=1)
    fraction = float((confidences < calibration.cascade_threshold).float().mean())
    assert fraction == pytest.approx(0.4 * is_informative, abs=0.01)
    assert calibration.member_weights[1].tolist() == pytest.approx([1, int(is_informative)], abs=0.1)


def test_ood_detector_marks_points_between_and_far_from_the_classes(generator):
    means, labels = 8 * torch.eye(6, 16), torch.arange(1800) % 6
    training, held_out, known = (means[labels] + torch.randn(1800, 16, generator=generator)).chunk(3)
    detector = OODDetector(16, 6)
    fit_ood_detector(detector, compute_moments(training, labels[:600], 6))
    calibrate_ood_detector(detector, detector.compute_distances(held_out))
    assert 0.005 < (detector(known) > 1).float().mean() < 0.06
    between, far = (means[:3] + means[3:]) / 2, means + 12 * torch.eye(16)[-1]
    assert (detector(between) > 1).all() and (detector(far) > 1).all()


def test_folds_hold_out_only_images_whose_class_is_known_elsewhere():
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])
    folds = Folds(labels, torch.tensor([0, 1, NEVER_HELD_OUT, 0, 1, 1, 0, 0]), 2)
    assert {fold: rows.tolist() for fold, rows in folds.list_held_out().items()} == {0: [0, 3], 1: [1, 4, 5]}


def test_image_sample_keeps_rare_classes_and_enough_images_of_each(generator):
    labels = torch.tensor([0] * 500 + [1] * 3 + [2] * 40)
    indices, _ = Folds(labels, torch.arange(543) % 5, 5).sample_images(63, generator)
    assert labels[indices].bincount().tolist() == [30, 3, 30]
    _, sample = Folds(torch.arange(2000) % 100, torch.arange(2000) % 5, 5).sample_images(50, generator)
    assert sample.labels.bincount().tolist() == [10] * 5
