import numpy as np
import pytest
import timm
import torch
from helpers import TINY, draw_color_blends

import partnet
from partnet.models.attention_pooling import (
    MIN_INSIDE_ATTENTION,
    PooledClassifier,
    compute_attention,
    restrict_attention,
)
from partnet.models.backbone_pass import BackbonePass
from partnet.models.backbones import Backbone
from partnet.models.box_ops import ImageBatch, compute_box_area
from partnet.models.part_detectors import PartDetectors
from partnet.models.pooled_vit import create_pooled_adapter
from partnet.serialization.metadata import BackboneSpec
from partnet.training.detectors import fit_spherical_kmeans
from partnet.training.query_training import initialize_pooling


@pytest.fixture(scope="module")
def cascade_model(discs):
    """Every member votes, and about half of the color blends take the second stage."""
    settings = TINY | {"network.view": "subject", "network.members": ["partnet", "image", "closer"]}
    model = partnet.train(discs, settings=settings)
    model.backend.ensemble.cascade_threshold.fill_(0)
    model.backend.ensemble.member_weights.copy_(torch.tensor([[0.7, 0.3, 0], [0.4, 0.2, 0.4]]))
    confidences = [one.confidence for one in model.predict_many(draw_color_blends(8))]
    model.backend.ensemble.cascade_threshold.fill_(float(np.median(confidences)))
    return model


def test_evidence_of_every_stage_sums_to_the_logits(cascade_model):
    predictions = list(cascade_model.predict_many(draw_color_blends(8)))
    assert 0 < sum(one.other_shares["closer look"] > 0 for one in predictions) < 8
    for prediction in predictions:
        logits = np.log(list(prediction.probabilities.values()))
        assert prediction.heatmap.sum() == pytest.approx(logits[0] - logits.mean(), abs=2e-3)
        assert prediction.margin_heatmap.sum() == pytest.approx(logits[0] - logits[1], abs=2e-3)


def test_evidence_follows_the_allowed_classes(cascade_model):
    image = draw_color_blends(8)[0]
    _, second, third = (probabilities := cascade_model.predict(image).probabilities)
    restricted = cascade_model.predict(image, classes=[second, third])
    expected = np.log(probabilities[second] / probabilities[third])
    assert restricted.label == second and restricted.margin_heatmap.sum() == pytest.approx(expected, abs=2e-3)


def test_shares_are_the_positive_evidence_inside_the_boxes(model):
    for prediction in model.predict_many(draw_color_blends(5)):
        support, covered = prediction.evidence.label_contributions.clip(min=0), []
        for left, top, right, bottom in prediction.evidence.boxes:
            overlaps = [
                max(0, min(right, box[2]) - max(left, box[0])) * max(0, min(bottom, box[3]) - max(top, box[1]))
                for box in (part.box for part in prediction.parts)
            ]
            covered.append(max(overlaps) / max((right - left) * (bottom - top), 1e-9))
        expected = support @ covered / support.sum()
        assert sum(part.share for part in prediction.parts) == pytest.approx(expected, abs=0.03)
        assert sum(prediction.other_shares.values()) == pytest.approx(1 - expected, abs=0.03)


def test_pooling_starts_as_the_class_tokens_attention_and_reads_no_prefix_token():
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=56, embed_dim=24, depth=4, num_heads=3).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    pixels, inputs = torch.randint(256, (1, 3, 56, 56), dtype=torch.uint8), []
    attention_layer = model.blocks[-1].attn
    hook = attention_layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    class_token = model(pixels / 255)
    hook.remove()
    query, key, _ = attention_layer.qkv(inputs[0])[0].view(-1, 3, 3, 8).permute(1, 2, 0, 3)
    expected = (query[:, :1] @ key[:, 5:].mT / 8**0.5).softmax(dim=2)[:, 0]

    spec = BackboneSpec(architecture="vit", arguments={}, mean=(0, 0, 0), std=(1, 1, 1))
    backbone_pass = BackbonePass(create_pooled_adapter(Backbone(model, spec), [56], 0), 56)
    features = backbone_pass(ImageBatch(pixels, torch.full((1, 2), 56.0)))
    classifier = PooledClassifier(backbone_pass.backbone, backbone_pass.token_dims, 2)
    initialize_pooling(classifier, backbone_pass.backbone, features, uniform=False)
    torch.testing.assert_close(features.tokens[0], inputs[0][:, 5:], atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier.attend(features.tokens)[0][0], expected, atol=1e-4, rtol=0)
    assert torch.cosine_similarity(features.global_features, class_token).item() == pytest.approx(1)


def test_attention_is_restricted_only_where_too_little_lies_in_the_parts():
    attention = compute_attention(torch.eye(10).expand(2, -1, -1), torch.zeros(3, 10))
    coverage = (torch.arange(10) < torch.tensor([[2], [9]])).float()
    inside = (restrict_attention(attention, coverage) * coverage[:, None]).sum(dim=2)
    torch.testing.assert_close(inside, torch.tensor([[MIN_INSIDE_ATTENTION], [0.9]]).expand(-1, 3))


def test_discovered_detectors_box_each_planted_part_wherever_it_lies():
    generator, image_count = torch.Generator().manual_seed(0), 20
    cells = torch.cartesian_prod(torch.arange(12), torch.arange(12)).flip(1).float()
    token_boxes = (10 * torch.cat([cells, cells + 1], dim=1)).expand(image_count, -1, -1)
    positions = torch.stack([torch.randperm(144, generator=generator)[:3] for _ in range(image_count)])
    # Each image's tokens share an offset, as they share its class. Three of them show the parts.
    offsets = 5 * torch.randn(image_count, 1, 8, generator=generator)
    part_mask = torch.nn.functional.one_hot(positions, 144).float()
    tokens = offsets + part_mask.mT @ torch.eye(3, 8) + 0.02 * torch.randn(image_count, 144, 8, generator=generator)
    attention = part_mask.mean(dim=1)

    detectors = PartDetectors(8, 3, None, sharpness=100)
    descriptors = torch.nn.functional.normalize(part_mask @ (tokens - attention[:, None] @ tokens), dim=2)
    detectors.biases.data[-1] = -100
    detectors.prototypes.data[:3] = 20 * fit_spherical_kmeans(descriptors.flatten(0, 1), 3, generator)
    parts = detectors(tokens, attention, token_boxes, token_boxes, torch.full((image_count, 2), 120.0))
    order = detectors.prototypes[:3].argmax(dim=1)
    assert sorted(order.tolist()) == [0, 1, 2]
    centers = (parts.boxes[..., :2] + parts.boxes[..., 2:]) / 2
    torch.testing.assert_close(centers, 10 * cells[positions[:, order]] + 5, atol=2, rtol=0)
    assert compute_box_area(parts.boxes).max() < 3 * 10 * 3 * 10


def test_boxes_cover_at_most_15_percent_of_the_image(model):
    for prediction in model.predict_many(image.resize((480, 360)) for image in draw_color_blends(5)):
        boxes = torch.tensor([part.box for part in prediction.parts])
        assert compute_box_area(boxes).max() <= 0.15 * 480 * 360
