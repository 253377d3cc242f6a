"""What a trained model scored on held-out images, and what would improve it."""

from partnet.evaluation.metrics import HeldOut
from partnet.serialization.metadata import ModelMetadata
from partnet.training.learning_curve import LearningCurve

MAX_WEAK_CLASSES = 5
MIN_RELEVANT_GAIN = 2.0  # Percentage points


def summarize_training(metadata: ModelMetadata, held_out: HeldOut | None) -> list[str]:
    """Return the sentences that `partnet train` prints and the model card repeats."""
    if held_out is None:
        return ["No images were held out, so the confidence is not calibrated and no image is marked as unfamiliar."]
    low, high = held_out.interval
    lines = [f"Top-1 on held-out training images: {held_out.top1:.1f}% (95% interval {low:.1f} to {high:.1f})."]
    if recalls := held_out.compute_class_recalls():
        lines.append(f"Balanced accuracy (mean recall over classes): {held_out.balanced:.1f}%.")
        weakest = [
            f"{metadata.class_names[item.class_index]} ({item.recall:.0f}% of {item.image_count:,})"
            for item in recalls[:MAX_WEAK_CLASSES]
            if item.recall < 100 and item.recall <= held_out.top1
        ]
        if weakest:
            lines.append(f"Weakest classes by recall, where more images would help most: {', '.join(weakest)}.")
        if unscored_count := len(metadata.class_names) - len(recalls):
            lines.append(f"Classes with no held-out image, which these scores do not cover: {unscored_count:,}.")
    if curve := metadata.record.get("learning_curve"):
        lines.append(_describe_learning_curve(LearningCurve(**curve), held_out))
    return lines


def _describe_learning_curve(curve: LearningCurve, held_out: HeldOut) -> str:
    low, high = curve.gain_interval
    if low > 0 and held_out.top1 < 100:  # The probe can have room to improve where the model has none.
        advice = "More images are likely to improve the score"
    elif high < MIN_RELEVANT_GAIN:
        # The curve measures top-1, which says little about rare classes.
        has_weak_rare_classes = held_out.top1 - (held_out.balanced or held_out.top1) > MIN_RELEVANT_GAIN
        images = "of the common classes" if has_weak_rare_classes else "like these"
        advice = f"More images {images} are unlikely to improve the score much"
    else:
        advice = "It is unclear whether more images would improve the score"
    return (
        f"{advice}: going from half of the images to all changed a linear probe's top-1 by "
        f"{curve.full_top1 - curve.half_top1:+.1f} points (95% interval {low:+.1f} to {high:+.1f})."
    )
