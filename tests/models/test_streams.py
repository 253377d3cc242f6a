import math

import pytest
import torch
from torch import nn

from partnet.models.encoder import Regions
from partnet.models.ensemble import assign_regions
from partnet.models.streams import Streams, aggregate_scores, bound_singular_values, compute_partnet_loss


def test_aggregate_scores_matches_manual_arithmetic():
    class_scores = torch.tensor([[[0.8, 0.1], [0.2, 0.6]]])
    part_weights = torch.tensor([[[0.75, 0.25], [0.5, 0.5]]])
    # Detector 1 gives (0.65, 0.225), and detector 2 gives (0.5, 0.35).
    assert aggregate_scores(class_scores, part_weights)[0].tolist() == pytest.approx([0.575, 0.2875])


def create_identity_streams(has_detection_stream, sharpness=1.0):
    """Streams whose logits are their inputs, and three regions of which the last is invalid."""
    streams = Streams(nn.Sequential(), nn.Sequential() if has_detection_stream else None, sharpness)
    features = torch.tensor([[[6.0, 2, 2], [1, 2, 7], [9, 9, 9]]]).log()
    detection_features = torch.tensor([[[9.0, 1], [4, 6], [9, 1]]]).log()
    return streams, Regions(torch.zeros(1, 3, 4), torch.tensor([[True, True, False]]), features, detection_features)


@pytest.mark.parametrize("sharpness", [1.0, 8.0])
def test_streams_drop_background_and_apply_two_detection_softmaxes(sharpness):
    streams, regions = create_identity_streams(True, sharpness)
    first_weight = 1 / (1 + math.exp(sharpness * (0.4 - 0.9)))
    assert streams(regions)[0].tolist() == pytest.approx([0.6 * first_weight + 0.1 * (1 - first_weight), 0.2])


def test_degenerate_partnet_weights_regions_equally():
    streams, regions = create_identity_streams(False)
    assert streams(regions)[0].tolist() == pytest.approx([0.35, 0.2])


def test_loss_is_binary_cross_entropy_averaged_over_classes():
    loss = compute_partnet_loss(torch.tensor([[0.5, 0.2, 0.1]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(-math.log(0.5 * 0.8 * 0.9) / 3)


def test_svb_clips_singular_values_and_keeps_singular_vectors():
    layer = nn.Linear(8, 3)
    singular_vectors = torch.linalg.qr(torch.randn(8, 3, generator=torch.Generator().manual_seed(0))).Q.T
    layer.weight.data = torch.tensor([[4.0], [1.2], [0.1]]) * singular_vectors
    bound_singular_values(layer)
    torch.testing.assert_close(layer.weight.data, torch.tensor([[1.5], [1.2], [1 / 1.5]]) * singular_vectors)


def test_assign_regions_counts_each_region_once_for_box_with_highest_overlap():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [4, 0, 14, 10]]])
    regions = torch.tensor([[[0.0, 0, 10, 10], [5, 0, 9, 10], [6, 0, 16, 10], [0, 5, 4, 15]]])
    assert assign_regions(boxes, regions).tolist() == [[[1, 0.5, 0, 0], [0, 0.5, 1, 0]]]
