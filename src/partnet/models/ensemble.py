"""PartNet-Full: the weighted ensemble of PartNet, the image-level model and the part-level models."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from partnet.inference.backend import NetworkOutput
from partnet.models.box_ops import FeatureGrid, ImageBatch, compute_box_ioa, sort_corners
from partnet.models.cascade import CascadeStage
from partnet.models.cnn_encoder import CNNFeatures
from partnet.models.encoder import Encoder, EncoderOutput, NetworkInput
from partnet.models.ood import OODDetector, apply_temperature
from partnet.models.proposals import to_grid_coordinates
from partnet.models.streams import Streams, aggregate_scores
from partnet.models.tensor_ops import compute_top2_margin, find_top2_classes, run_on_subset

MIN_REGION_IOA = 0.5  # A region is assigned to a part's box when more than this fraction of it lies inside.


class Detection(NamedTuple):
    """PartNet's output."""

    probabilities: Tensor  # (B, C)
    boxes: Tensor  # (B, P + 1, 4), each detector's best region in canvas pixels, the background detector's last
    features: Tensor  # (B, P, F), of the best regions
    region_boxes: Tensor  # (B, R, 4)
    region_votes: Tensor  # (B, R, C), each region's term in `probabilities`


class MemberOutput(NamedTuple):
    """One member's probabilities, and how they divide among the regions that it saw."""

    probabilities: Tensor  # (B, C)
    region_boxes: Tensor  # (B, R, 4), in canvas pixels
    region_votes: Tensor  # (B, R, C), summing over the regions to `probabilities`

    @classmethod
    def from_crop(cls, probabilities: Tensor, crop_boxes: Tensor) -> MemberOutput:
        """Attribute the probabilities to the whole crop that gave them."""
        return cls(probabilities, sort_corners(crop_boxes)[:, None], probabilities[:, None])


class Classifier(nn.Module):
    """An image-level or part-level model. It has no encoder of its own when PartNet's is frozen."""

    def __init__(self, head: nn.Linear, encoder: Encoder[Any] | None) -> None:
        super().__init__()
        self.head, self.encoder = head, encoder

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(features)
        return logits.float().softmax(dim=-1)


class Ensemble(nn.Module):
    """The network of gradient-trained recipes, and of formats 1 and 2."""

    member_weights: Tensor
    cascade_threshold: Tensor
    temperature: Tensor

    def __init__(
        self,
        encoder: Encoder[Any],
        streams: Streams | None,
        image_model: Classifier,
        part_models: list[Classifier],
        cascade_stage: CascadeStage | None,
        ood_detector: OODDetector | None,
        *,
        includes_partnet: bool,
        includes_image_model: bool,
        early_exit: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.streams, self.image_model = encoder, streams, image_model
        self.part_models, self.family = nn.ModuleList(part_models), encoder.family
        self.cascade_stage, self.ood_detector, self.early_exit = cascade_stage, ood_detector, early_exit
        self.member_names = ["partnet"] * includes_partnet + ["image"] * includes_image_model
        self.member_names += [f"part model {number}" for number in range(1, len(part_models) + 1)]
        self.register_buffer("member_weights", torch.full([len(self.member_names)], 1 / len(self.member_names)))
        # An image whose highest score is below this goes through the second cascade stage.
        self.register_buffer("cascade_threshold", torch.tensor(0.0))
        self.register_buffer("temperature", torch.tensor(1.0))
        self.member_names += ["closer look"] if cascade_stage else []

    def forward(self, inputs: NetworkInput, all_members: bool = False) -> NetworkOutput[Tensor]:
        """Predict one batch. `all_members` also runs the part-level models that an early exit gives no weight."""
        images, proposals, features, class_mask = inputs
        assert images is not None
        if features is None:
            features = self.encoder.encode(images, proposals)
        detection = self.detect_parts(features, proposals)
        members = self.run_members(images, features, detection)
        if self.part_models:
            assert detection is not None
            members, weights = self._run_part_models(images, detection.boxes, members, all_members)
        else:
            weights = self.member_weights.repeat(len(images.pixels), 1)
        if self.cascade_stage:
            low_confidence_mask = combine_members(members, weights).amax(dim=1) < self.cascade_threshold
            stage_inputs = images, features.crop_boxes, features.saliency
            skipped = MemberOutput.from_crop(torch.zeros_like(members[0].probabilities), features.crop_boxes)
            members.append(run_on_subset(self._run_cascade_stage, low_confidence_mask, stage_inputs, skipped))
            stage_weight = (self.cascade_stage.weight * low_confidence_mask)[:, None]
            weights = torch.cat([weights * (1 - stage_weight), stage_weight], dim=1)
        output = self._build_output(members, weights, detection, features.global_features, class_mask)
        return output._replace(ood_scores=self.ood_detector(features.global_features) if self.ood_detector else None)

    def _build_output(
        self,
        members: list[MemberOutput],
        weights: Tensor,
        detection: Detection | None,
        embeddings: Tensor,
        class_mask: Tensor | None,
    ) -> NetworkOutput[Tensor]:
        """Combine the members under their (B, M) `weights`, and attribute the label's score to regions and parts."""
        scores = combine_members(members, weights)
        probabilities = apply_temperature(scores, self.temperature)
        top2 = find_top2_classes(probabilities, class_mask)
        scales = weights / scores.gather(1, top2[:, :1]).clamp(min=1e-30)
        evidence = []
        for index, member in enumerate(members):
            votes = member.region_votes.gather(2, top2[:, None].expand(-1, member.region_votes.shape[1], -1))
            label_votes, runner_up_votes = (votes * scales[:, index, None, None]).unbind(2)
            evidence.append(torch.stack([label_votes, label_votes - runner_up_votes], dim=2))
        other_shares, region_evidence = [regions[..., 0].sum(dim=1) for regions in evidence], torch.cat(evidence, 1)
        output = NetworkOutput(
            probabilities=probabilities,
            member_probabilities=torch.stack([member.probabilities for member in members], dim=1),
            embeddings=embeddings,
            other_shares=torch.stack(other_shares, dim=1),
            margins=region_evidence[..., 1].sum(dim=1),
            region_boxes=torch.cat([member.region_boxes for member in members], dim=1),
            region_evidence=region_evidence,
        )
        if detection is None:
            return output
        assignments = assign_regions(detection.boxes[:, :-1], detection.region_boxes)
        part_votes, part_evidence = assignments @ detection.region_votes, torch.zeros_like(assignments[..., :2])
        if "partnet" in self.member_names:
            part_evidence = assignments @ evidence[0]
            other_shares[0] = (evidence[0][..., 0] * (1 - assignments.sum(dim=1))).sum(dim=1).clamp(min=0)
        return output._replace(
            other_shares=torch.stack(other_shares, dim=1),
            part_boxes=detection.boxes[:, :-1],
            part_probabilities=part_votes / part_votes.sum(dim=2, keepdim=True).clamp(min=1e-30),
            part_shares=part_evidence[..., 0],
            part_leads=part_evidence[..., 1],
            part_presence=assignments.sum(dim=2) > 0,  # The paper's detectors always select a region.
            part_features=detection.features.float(),
            background_boxes=detection.boxes[:, -1:],
        )

    def detect_parts(self, features: EncoderOutput, proposals: Tensor | None = None) -> Detection | None:
        if self.streams is None:
            return None
        regions = self.encoder.extract_regions(features, proposals)
        class_scores, weights = self.streams.classify(regions.features), self.streams.detect(regions)
        scores = aggregate_scores(class_scores, weights[:, :-1])
        total = scores.sum(dim=1, keepdim=True).clamp(min=1e-30)

        best_indices = weights.argmax(dim=2, keepdim=True)
        boxes = regions.boxes.gather(1, best_indices.expand(-1, -1, 4))
        part_features = regions.features.gather(1, best_indices[:, :-1].expand(-1, -1, regions.features.shape[2]))
        region_votes = weights[:, :-1].mean(dim=1)[..., None] * class_scores / total[:, None]
        return Detection(scores / total, boxes, part_features, regions.boxes, region_votes)

    def run_members(self, images: ImageBatch, features: Any, detection: Detection | None) -> list[MemberOutput]:
        """Run PartNet and the image-level model, for those that are members."""
        members = []
        if "partnet" in self.member_names:
            assert detection is not None
            members.append(MemberOutput(detection.probabilities, detection.region_boxes, detection.region_votes))
        if "image" in self.member_names:
            # Unless PartNet has fine-tuned the main encoder further, it equals the image-level model's.
            if self.image_model.encoder is not None and self.streams is not None:
                features = self.image_model.encoder.encode(images)
            probabilities = self.image_model(features.global_features)
            if self.family == "cnn":
                members.append(compute_class_activation_map(self.image_model.head, features, probabilities))
            else:
                members.append(MemberOutput.from_crop(probabilities, features.crop_boxes))
        return members

    def _run_cascade_stage(self, images: ImageBatch, crop_boxes: Tensor, saliency: Tensor) -> MemberOutput:
        assert self.cascade_stage is not None
        backbone: Any = self.get_submodule("encoder.backbone")
        features, crop_boxes = self.cascade_stage.extract_features(backbone, images, crop_boxes, saliency)
        head = self.cascade_stage.head or self.image_model.head
        return MemberOutput.from_crop(head(features).softmax(dim=-1), crop_boxes)

    def _run_part_models(
        self, images: ImageBatch, boxes: Tensor, members: list[MemberOutput], all_members: bool
    ) -> tuple[list[MemberOutput], Tensor]:
        """Append the part-level models to `members`, and weight equally all members that ran.

        With `early_exit`, an image stops once the remaining members cannot change its label.
        """
        active_mask = torch.ones_like(boxes[:, 0, 0], dtype=torch.bool)
        members, active_masks = list(members), [active_mask] * len(members)
        for index, model in enumerate(self.part_models):
            run_model, inputs = partial(self._run_part_model, model), (images, boxes[:, index])
            remaining_count = len(self.part_models) - index
            can_exit = self.early_exit and len(members) > remaining_count
            if can_exit:
                scores = torch.stack([member.probabilities for member in members]).sum(dim=0)
                active_mask = active_mask & (compute_top2_margin(scores) <= remaining_count)
            active_masks.append(active_mask)
            if can_exit and not all_members:
                skipped = torch.zeros_like(members[0].probabilities)
                probabilities = run_on_subset(run_model, active_mask, inputs, skipped)
            else:
                probabilities = run_model(*inputs)
            members.append(MemberOutput.from_crop(probabilities, boxes[:, index]))
        weights = torch.stack(active_masks, dim=1).float()
        return members, weights / weights.sum(dim=1, keepdim=True)

    def _run_part_model(self, model: Any, images: ImageBatch, boxes: Tensor) -> Tensor:
        probabilities: Tensor = model((model.encoder or self.encoder).extract_global_features(images, boxes))
        return probabilities


def combine_members(members: list[MemberOutput], weights: Tensor) -> Tensor:
    """(B, C): the sum of the members' probabilities under their (B, M) `weights`."""
    return (torch.stack([member.probabilities for member in members], dim=1) * weights[..., None]).sum(dim=1)


def compute_class_activation_map(head: nn.Linear, features: CNNFeatures, probabilities: Tensor) -> MemberOutput:
    """Divide each class's probability among the cells of the feature map, by their positive terms in its logit."""
    batch_size, grid_size = features.feature_map.shape[:2]
    logits = features.feature_map.flatten(1, 2).float() @ head.weight.T
    activations = (logits - logits.mean(dim=2, keepdim=True)).clamp(min=0) + 1e-12
    cells = to_grid_coordinates(torch.arange(grid_size**2, device=logits.device), grid_size)
    boxes = FeatureGrid(features.crop_boxes, grid_size).to_canvas(cells.tile(2).expand(batch_size, -1, -1))
    return MemberOutput(probabilities, boxes, activations * (probabilities / activations.sum(dim=1))[:, None])


def assign_regions(boxes: Tensor, regions: Tensor) -> Tensor:
    """(B, P, R): the fraction of each region's vote that each box gets. A region's fractions sum to 0 or 1."""
    ioa = compute_box_ioa(boxes, regions)
    # The tolerances keep rounding from deciding, since a region often lies exactly half inside a box.
    assignments = ((ioa > MIN_REGION_IOA + 1e-3) & (ioa >= ioa.amax(dim=1, keepdim=True) - 1e-3)).float()
    return assignments / assignments.sum(dim=1, keepdim=True).clamp(min=1)
