"""The network of the frozen recipes: localization, attention pooling inside the parts, and a second cascade stage.

Every logit is a sum of one term for each token, so the evidence for a prediction is read off exactly.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from partnet.inference.backend import NetworkOutput
from partnet.models.attention_pooling import PooledClassifier, PooledFeatures
from partnet.models.backbone_pass import BackbonePass, PassFeatures
from partnet.models.box_ops import ImageBatch
from partnet.models.encoder import NetworkInput
from partnet.models.ood import OODDetector
from partnet.models.part_detectors import PartDetectors, Parts
from partnet.models.tensor_ops import find_top2_classes, run_on_subset

# A part is present if it has at least this fraction of the attention and of the evidence.
MIN_PRESENT_FRACTION = 0.03


class StageOutput(NamedTuple):
    token_boxes: Tensor  # (B, T, 4), in canvas pixels
    pooled: PooledFeatures


class Attribution(NamedTuple):
    """One member's weighted terms in the logits of the label and the runner-up."""

    token_boxes: Tensor  # (B, T, 4)
    evidence: Tensor  # (B, 2, T)
    assignments: Tensor  # (B, P, T), the fraction of each token that belongs to each part


class PooledHeads(nn.Module):
    """Everything that is fitted to the labels. Cross-validation makes one copy for each fold."""

    def __init__(
        self,
        classifier: PooledClassifier | None,
        detectors: PartDetectors | None,
        image_head: nn.Linear | None,
        cascade_classifier: PooledClassifier | None,
    ) -> None:
        super().__init__()
        self.classifier, self.detectors = classifier, detectors
        self.image_head, self.cascade_classifier = image_head, cascade_classifier

    def pool_main_pass(
        self, features: PassFeatures, token_boxes: Tensor, image_sizes: Tensor, proposals: Tensor | None
    ) -> tuple[StageOutput | None, Parts | None]:
        if self.classifier is None:
            return None, None
        attention, parts = self.classifier.attend(features.tokens), None
        if self.detectors is not None:
            if proposals is None:
                proposals = self.detectors.propose_regions(features)
            mean_attention = self.classifier.average_attention(attention)
            parts = self.detectors(features.tokens[0], mean_attention, token_boxes, proposals, image_sizes)
        coverage = parts.compute_coverage(token_boxes) if parts else None
        return StageOutput(token_boxes, self.classifier.pool(features.tokens, attention, coverage)), parts

    def pool_cascade_pass(self, features: PassFeatures, token_boxes: Tensor, parts: Parts | None) -> StageOutput:
        """The second stage reads the same parts as the first."""
        assert self.cascade_classifier is not None
        attention = self.cascade_classifier.attend(features.tokens)
        coverage = parts.compute_coverage(token_boxes) if parts else None
        return StageOutput(token_boxes, self.cascade_classifier.pool(features.tokens, attention, coverage))


class AttentionNetwork(nn.Module):
    """`member_weights` multiply the members' logits. Row 0 is for confident images, and row 1 for the others."""

    family: Literal["attention"] = "attention"
    member_weights: Tensor
    cascade_threshold: Tensor

    def __init__(
        self,
        localization_pass: BackbonePass | None,
        main_pass: BackbonePass,
        cascade_pass: BackbonePass | None,
        heads: PooledHeads,
        ood_detector: OODDetector | None,
    ) -> None:
        super().__init__()
        self.main_pass, self.localization_pass, self.cascade_pass = main_pass, localization_pass, cascade_pass
        self.heads, self.ood_detector = heads, ood_detector
        members = {"partnet": heads.classifier, "image": heads.image_head, "closer look": cascade_pass}
        self.member_names = [name for name, module in members.items() if module is not None]
        self.register_buffer("member_weights", torch.ones(2, len(self.member_names)))
        # An image whose highest probability is below this goes through the second cascade stage.
        self.register_buffer("cascade_threshold", torch.tensor(0.0))

    def forward(self, inputs: NetworkInput, all_members: bool = False) -> NetworkOutput[Tensor]:
        images, class_mask = inputs.images, inputs.class_mask
        assert images is not None
        features = self.extract_main_features(images)
        token_boxes = self.main_pass.get_token_boxes(features)
        stage, parts = self.heads.pool_main_pass(features, token_boxes, images.image_sizes, inputs.proposals)
        output = self._build_output(features, parts, class_mask, stage)
        if self.cascade_pass is not None:
            low_confidence_mask = output.probabilities.amax(dim=1) < self.cascade_threshold
            stage_inputs = images, features, parts, class_mask, stage
            output = run_on_subset(self._run_cascade_stage, low_confidence_mask, stage_inputs, output)
        ood_scores = self.ood_detector(features.global_features) if self.ood_detector else None
        return output._replace(ood_scores=ood_scores)

    def extract_main_features(self, images: ImageBatch) -> PassFeatures:
        localization = self.localization_pass
        features: PassFeatures = self.main_pass(
            images, localization.find_foreground(localization(images)) if localization else None
        )
        return features

    def extract_cascade_features(self, images: ImageBatch, main_features: PassFeatures) -> PassFeatures:
        assert self.cascade_pass is not None
        foreground = self.main_pass.find_foreground(main_features) if self.localization_pass else None
        features: PassFeatures = self.cascade_pass(images, foreground)
        return features

    def _run_cascade_stage(
        self,
        images: ImageBatch,
        features: PassFeatures,
        parts: Parts | None,
        class_mask: Tensor | None,
        first_stage: StageOutput | None,
    ) -> NetworkOutput[Tensor]:
        assert self.cascade_pass is not None
        cascade_features = self.extract_cascade_features(images, features)
        token_boxes = self.cascade_pass.get_token_boxes(cascade_features)
        second_stage = self.heads.pool_cascade_pass(cascade_features, token_boxes, parts)
        return self._build_output(features, parts, class_mask, first_stage, second_stage)

    def _build_output(
        self,
        features: PassFeatures,
        parts: Parts | None,
        class_mask: Tensor | None,
        first_stage: StageOutput | None,
        second_stage: StageOutput | None = None,
    ) -> NetworkOutput[Tensor]:
        """Sum the logits of the members that ran, and attribute them to tokens and parts."""
        heads, weights = self.heads, self.member_weights[int(second_stage is not None)]
        stages = {
            name: (classifier, stage, weights[self.member_names.index(name)])
            for name, classifier, stage in [
                ("partnet", heads.classifier, first_stage),
                ("closer look", heads.cascade_classifier, second_stage),
            ]
            if classifier is not None and stage is not None
        }
        logits = {name: classifier.head(stage.pooled.features) for name, (classifier, stage, _) in stages.items()}
        if heads.image_head is not None:
            logits["image"] = heads.image_head(features.global_features)
        skipped_count = len(self.member_names) - len(logits)
        member_logits = torch.stack([logits[name] for name in self.member_names[: len(logits)]], dim=1)
        probabilities = (member_logits * weights[: len(logits), None]).sum(dim=1).softmax(dim=1)
        top2 = find_top2_classes(probabilities, class_mask)

        attributions, part_logits, part_features = {}, [], []
        for name, (classifier, stage, weight) in stages.items():
            evidence = classifier.compute_evidence(stage.pooled, top2) * weight
            assignments = parts.assign_tokens(stage.token_boxes) if parts else torch.zeros_like(evidence[:, :1])
            attributions[name] = Attribution(stage.token_boxes, evidence, assignments)
            stage_logits, stage_features = classifier.classify_parts(stage.pooled, assignments)
            part_logits.append(stage_logits * weight)
            part_features.append(stage_features)
        if "image" in logits:  # The class token is no sum over tokens, so its logits only follow its attention.
            weighted_logits = logits["image"].gather(1, top2) * weights[self.member_names.index("image")]
            evidence = weighted_logits[..., None] * features.attention[:, None]
            assignments = torch.zeros_like(evidence[:, :1]).expand(-1, parts.boxes.shape[1] if parts else 1, -1)
            attributions["image"] = Attribution(self.main_pass.get_token_boxes(features), evidence, assignments)

        members = [attributions[name] for name in self.member_names[: len(logits)]]
        token_boxes = torch.cat([member.token_boxes for member in members], dim=1)
        evidence = torch.cat([member.evidence for member in members], dim=2)
        assignments = torch.cat([member.assignments for member in members], dim=2)
        # Shares divide the evidence in favor of the label. A token that counts against it has none.
        support, margins = evidence[:, 0].clamp(min=0) + 1e-12, evidence[:, 0] - evidence[:, 1]
        total = support.sum(dim=1, keepdim=True)
        outside = (support * (1 - assignments.sum(dim=1))).split([one.evidence.shape[2] for one in members], dim=1)
        other_shares = torch.stack([member.sum(dim=1) for member in outside], dim=1).clamp(min=0) / total
        # Both cascade branches must have the same shapes, so a skipped stage has empty regions.
        padding = self.cascade_pass.token_count if self.cascade_pass and skipped_count else 0
        output = NetworkOutput(
            probabilities=probabilities,
            member_probabilities=functional.pad(member_logits.softmax(dim=2), (0, 0, 0, skipped_count)),
            embeddings=features.global_features,
            other_shares=functional.pad(other_shares, (0, skipped_count)),
            margins=margins.sum(dim=1) / total[:, 0],
            region_boxes=functional.pad(token_boxes, (0, 0, 0, padding)),
            region_evidence=functional.pad(torch.stack([evidence[:, 0], margins], dim=2), (0, 0, 0, padding)),
        )
        if parts is None:
            return output
        shares = (assignments * support[:, None]).sum(dim=2) / total
        return output._replace(
            part_boxes=parts.boxes,
            part_probabilities=torch.stack(part_logits).sum(dim=0).softmax(dim=2),
            part_shares=shares,
            part_leads=(assignments * margins[:, None]).sum(dim=2) / total,
            part_presence=shares.minimum(parts.attention) >= MIN_PRESENT_FRACTION,
            part_features=functional.normalize(part_features[0], dim=2),
        )
