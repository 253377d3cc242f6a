"""How much a frozen recipe's predictions rest on their parts, and how stable the parts are."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import partnet
from benchmarks.common import print_result, read_splits, sample_evenly
from partnet.data.images import decode_image
from partnet.evaluation.metrics import compute_percentage
from partnet.inference.heatmap import compute_heatmap

GRAY = np.array([124, 116, 104], np.uint8)  # ImageNet's mean color
CURVE_FRACTIONS = np.array([0, 0.05, 0.15, 0.3, 0.6, 1])  # Of the pixels, for deletion and insertion


def get_boxes(prediction: partnet.Prediction) -> np.ndarray:
    return np.array([part.box for part in prediction.parts])


def rasterize_boxes(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape[:2], bool)
    for left, top, right, bottom in np.round(boxes).astype(int):
        mask[top:bottom, left:right] = True
    return mask


def contains_points(boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ((boxes[..., :2] <= points) & (points <= boxes[..., 2:])).all(axis=-1)


def compute_grad_cam(model: partnet.Model, prediction: partnet.Prediction) -> np.ndarray:
    """Grad-CAM of the float32 model's first stage, at the tokens that it pools last, for each pixel."""
    backend, image = model.backend, model.load_image(prediction.sample)
    network, images = backend.ensemble, backend.to_device(backend.collate([image]))
    features = network.extract_main_features(images)
    tokens, token_boxes = features.tokens[0].requires_grad_(), network.main_pass.get_token_boxes(features)
    stage, _ = network.heads.pool_main_pass(features, token_boxes, images.image_sizes, None)
    logit = network.heads.classifier.head(stage.pooled.features)[0, model.categories.index(prediction.label)]
    (gradient,) = torch.autograd.grad(logit, tokens)
    activations = (tokens[0].detach() @ gradient[0].mean(dim=0)).relu().cpu().numpy()
    return compute_heatmap(image.to_original(token_boxes[0].cpu().numpy()), activations, prediction.size)


def measure_occlusion(model: partnet.Model, predictions: list[partnet.Prediction]) -> None:
    """Gray out the parts, and boxes of the same sizes at random positions. Also mirror each image."""
    generator, changes, agreements = np.random.default_rng(0), [], []
    for prediction in predictions:
        pixels, boxes = np.asarray(decode_image(prediction.sample.source).image), get_boxes(prediction)
        sizes = boxes[:, 2:] - boxes[:, :2]
        corners = generator.random(sizes.shape) * (prediction.size - sizes)
        masks = [rasterize_boxes(one, pixels.shape) for one in (boxes, np.hstack([corners, corners + sizes]))]
        images = [*(np.where(mask[..., None], GRAY, pixels) for mask in masks), pixels[:, ::-1].copy()]
        *occluded, mirrored = model.predict_many(images)
        changes.append([other.label != prediction.label for other in occluded])
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        agreements.append(contains_points(get_boxes(mirrored), centers * (-1, 1) + (prediction.size[0], 0)))
    by_parts, by_random_boxes = 100 * np.mean(changes, axis=0)
    print_result("labels changed", images=len(changes), by_parts=by_parts, by_random_boxes=by_random_boxes)
    print_result("mirror agreement", percent=compute_percentage(agreements))


def measure_heatmaps(model: partnet.Model, float_model: partnet.Model, predictions: list[partnet.Prediction]) -> None:
    """The area under the label's probability as pixels are deleted, or inserted, in the order of each heatmap."""
    generator, areas = np.random.default_rng(0), {"heatmap": [], "Grad-CAM": []}
    for prediction in predictions:
        pixels = np.asarray(decode_image(prediction.sample.source).image)
        empty = model.predict(np.broadcast_to(GRAY, pixels.shape).copy()).probabilities[prediction.label]
        for name, heatmap in zip(areas, (prediction.heatmap, compute_grad_cam(float_model, prediction)), strict=True):
            # Ties are broken in random blocks, since scattered pixels would hide nothing.
            blocks = generator.random((heatmap.shape[0] // 16 + 1, heatmap.shape[1] // 16 + 1))
            tie_breaker = blocks.repeat(16, 0).repeat(16, 1)[: heatmap.shape[0], : heatmap.shape[1]]
            ranks = np.lexsort([tie_breaker.ravel(), -heatmap.ravel()]).argsort().reshape(heatmap.shape)
            masks = [(ranks < fraction * ranks.size)[..., None] for fraction in CURVE_FRACTIONS[1:-1]]
            images = [np.where(mask, *pair) for pair in ((GRAY, pixels), (pixels, GRAY)) for mask in masks]
            deleted, inserted = np.reshape(
                [p.probabilities[prediction.label] for p in model.predict_many(images)], (2, -1)
            )
            curves = [prediction.confidence, *deleted, empty], [empty, *inserted, prediction.confidence]
            areas[name].append(np.trapezoid(curves, CURVE_FRACTIONS))
    for name, values in areas.items():
        deletion, insertion = 100 * np.mean(values, axis=0)
        print_result(name, images=len(values), deletion=deletion, insertion=insertion)


def measure_pointing(predictions: list[partnet.Prediction], data: Path, centers: dict[str, list[int]]) -> None:
    """How often the part with the largest share contains the planted evidence."""
    boxes = np.array([max(one.parts, key=lambda part: part.share).box for one in predictions])
    points = np.array([centers[one.sample.path.relative_to(data).as_posix()] for one in predictions])
    top1 = compute_percentage([one.label == one.sample.label for one in predictions])
    print_result("pointing", images=len(boxes), percent=compute_percentage(contains_points(boxes, points)), top1=top1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=200, help="test images for occlusion and mirroring")
    parser.add_argument("--heatmap-images", type=int, default=40, help="test images for deletion and insertion")
    parser.add_argument("--centers", type=Path, help="a JSON map from relative paths to the (x, y) of planted evidence")
    options = parser.parse_args()
    model = partnet.load(options.model)
    predictions = list(model.predict_many(sample_evenly(read_splits(options.data)[1], options.images)))
    if options.centers:
        return measure_pointing(predictions, options.data, json.loads(options.centers.read_bytes()))
    measure_occlusion(model, predictions)
    if options.heatmap_images:
        float_model = partnet.load(options.model, precision="float32")
        measure_heatmaps(model, float_model, sample_evenly(predictions, options.heatmap_images))


if __name__ == "__main__":
    main()
