"""From a batch of network outputs to predictions in the pixels of the original images."""

from collections.abc import Sequence

import numpy as np

from partnet.data.resizing import ResizedImage
from partnet.data.samples import Sample
from partnet.inference.backend import NetworkOutput
from partnet.inference.decisions import DecisionRule
from partnet.inference.heatmap import Evidence
from partnet.inference.prediction import Part, PixelBox, Prediction
from partnet.serialization.metadata import ModelMetadata

EPSILON = 1e-30


def build_predictions(
    output: NetworkOutput[np.ndarray],
    samples: Sequence[Sample],
    images: Sequence[ResizedImage],
    metadata: ModelMetadata,
    rule: DecisionRule,
) -> list[Prediction]:
    """Compute every value for the whole batch in NumPy, then wrap each row in a `Prediction`."""
    member_names, batch_size = metadata.member_names, len(samples)
    probabilities = rule.restrict(output.probabilities)
    top2 = find_top2(probabilities)
    share_names = ["other regions" if name == "partnet" else name for name in member_names]
    other_shares, margins = output.other_shares.tolist(), output.margins.tolist()
    parts = _build_parts(output, images, rule) if metadata.has_parts else [[]] * batch_size
    backgrounds: list[PixelBox | None] = [None] * batch_size
    if metadata.has_parts and output.background_boxes is not None:
        backgrounds = [boxes[0] for boxes in to_original_boxes(output.background_boxes, images)]

    ood_scores = [None] * batch_size if output.ood_scores is None else output.ood_scores.tolist()
    unfamiliar = [None if score is None else score > 1 for score in ood_scores]
    decisions = rule.decide(output.probabilities, unfamiliar)
    confidences, ran_mask = probabilities.max(axis=1).tolist(), output.member_probabilities.any(axis=2).tolist()
    return [
        Prediction(
            label=rule.class_names[label_index],
            confidence=confidences[row],
            calibrated=metadata.calibrated,
            unfamiliar=unfamiliar[row],
            runner_up=rule.class_names[runner_up_index],
            parts=list(parts[row]),
            other_shares=dict(zip(share_names, other_shares[row], strict=True)),
            decision=decisions[row],
            class_names=rule.class_names,
            class_probabilities=probabilities[row],
            member_probabilities={
                name: output.member_probabilities[row, index]
                for index, name in enumerate(member_names)
                # The second cascade stage sees only low-confidence images, so it has no accuracy of its own.
                if name != "closer look" and ran_mask[row][index]
            },
            margin=margins[row],
            evidence=Evidence(images[row].to_original(output.region_boxes[row]), *output.region_evidence[row].T),
            novelty=ood_scores[row],
            background=backgrounds[row],
            size=images[row].original_size,
            sample=samples[row],
        )
        for row, (label_index, runner_up_index) in enumerate(top2.tolist())
    ]


def find_top2(probabilities: np.ndarray) -> np.ndarray:
    """(B, 2): the indices of the two highest of (B, C) probabilities. Ties go to the lowest index."""
    first = probabilities.argmax(axis=1)
    others = np.where(np.arange(probabilities.shape[1]) == first[:, None], -1, probabilities)
    return np.stack([first, others.argmax(axis=1)], axis=1)


def to_original_boxes(boxes: np.ndarray, images: Sequence[ResizedImage]) -> list[list[PixelBox]]:
    """Convert (B, K, 4) boxes from canvas pixels to integer pixels of each original, at least one pixel in size."""
    rounded = np.stack([image.to_original(rows) for image, rows in zip(images, boxes, strict=True)]).round()
    sizes = np.array([image.original_size for image in images])[:, None]
    first = rounded[..., :2].clip(0, sizes - 1)
    clipped = np.concatenate([first, rounded[..., 2:].clip(first + 1, sizes)], axis=2).astype(int)
    return [list(map(tuple, rows)) for rows in clipped.tolist()]


def _build_parts(
    output: NetworkOutput[np.ndarray], images: Sequence[ResizedImage], rule: DecisionRule
) -> list[list[Part]]:
    assert output.part_boxes is not None and output.part_probabilities is not None and output.part_features is not None
    assert output.part_shares is not None and output.part_leads is not None and output.part_presence is not None
    boxes = to_original_boxes(output.part_boxes, images)
    shares, leads, presence = output.part_shares.tolist(), output.part_leads.tolist(), output.part_presence.tolist()
    probabilities = output.part_probabilities[..., rule.class_indices]
    votes = (probabilities.max(axis=2) / np.maximum(probabilities.sum(axis=2), EPSILON)).tolist()
    return [
        [
            Part(
                number=index + 1,
                box=boxes[row][index],
                label=rule.class_names[label_index],
                vote=votes[row][index],
                share=shares[row][index],
                lead=leads[row][index],
                feature=output.part_features[row, index],
                present=presence[row][index],
            )
            for index, label_index in enumerate(label_indices)
        ]
        for row, label_indices in enumerate(probabilities.argmax(axis=2).tolist())
    ]
