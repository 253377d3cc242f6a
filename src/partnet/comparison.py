"""`partnet.compare`: two models on the same images."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from partnet.data.sources import PathArgument, Reading, read_dataset
from partnet.evaluation.metrics import Z_95, compute_paired_difference
from partnet.evaluation.summary import format_percent, format_table
from partnet.inference.description import get_settings
from partnet.inference.model import Model
from partnet.loading import load


@dataclass(frozen=True)
class ModelScore:
    name: str
    id: str
    top1: float
    balanced: float
    only_correct: int  # Images that only this model classified correctly.
    trained_on: int


@dataclass(frozen=True)
class Comparison:
    """Rates are in percent."""

    photos: int
    a: ModelScore
    b: ModelScore
    difference: float  # The top-1 of `a` minus that of `b`, in points.
    interval: tuple[float, float]  # Its paired 95% interval.
    settings: dict[str, tuple[Any, Any]]  # The recipe keys that differ, with the value of each model.
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def compare_models(
    model_a: Model | PathArgument,
    model_b: Model | PathArgument,
    data: PathArgument,
    *,
    reading: Reading = Reading(),
    group: str | None = None,
) -> Comparison:
    """Score both models on the test split of `data`, or on all of it if it has none."""
    models = [model if isinstance(model, Model) else load(model) for model in (model_a, model_b)]
    dataset = read_dataset(data, reading)
    a, b = (model.evaluate(dataset, group=group) for model in models)
    score_a, score_b = (
        ModelScore(
            str(model.path or model.id),
            model.id,
            own.top1,
            own.balanced,
            int((own.correct & ~other.correct).sum()),
            own.trained_on,
        )
        for model, own, other in zip(models, (a, b), (b, a), strict=True)
    )
    settings_a, settings_b = (
        get_settings(model.metadata)
        | {"classes": len(model.categories), "training images": model.metadata.record.get("image_count")}
        for model in models
    )
    values = {key: (settings_a.get(key), settings_b.get(key)) for key in settings_a | settings_b}
    difference, low, high = compute_paired_difference(a.correct, b.correct, a.groups)
    # By the rule of three, models that agree on n independent images may still differ on 3/n of others.
    half_width = max((high - low) / 2, min(100, 300 / len(set(a.groups.tolist()))))
    return Comparison(
        photos=a.photos,
        a=score_a,
        b=score_b,
        difference=difference,
        interval=(max(-100, difference - half_width), min(100, difference + half_width)),
        settings={key: pair for key, pair in values.items() if pair[0] != pair[1]},
        warnings=[f"{name}: {text}" for name, result in (("A", a), ("B", b)) for text in result.warnings],
    )


def summarize_comparison(comparison: Comparison) -> str:
    score_rows = [
        [f"{name}: {score.name}", format_percent(score.top1), format_percent(score.balanced), str(score.only_correct)]
        for name, score in (("A", comparison.a), ("B", comparison.b))
    ]
    setting_rows = [[key, *map(json.dumps, pair)] for key, pair in comparison.settings.items()]
    low, high = comparison.interval
    # The interval is too narrow for a handful of disagreements, so McNemar's test must agree with it.
    a_only, b_only = comparison.a.only_correct, comparison.b.only_correct
    verdict = "These images do not show which is better."
    if (low > 0 or high < 0) and abs(a_only - b_only) - 1 > Z_95 * (a_only + b_only) ** 0.5:
        verdict = f"{'A' if low > 0 else 'B'} is better."
    headline = (
        f"A minus B: {comparison.difference:+.2f} points of top-1 on {comparison.photos:,} images "
        f"(95% interval {low:+.1f} to {high:+.1f}). {verdict}"
    )
    return "\n\n".join(
        [
            format_table([["Setting", "A", "B"], *setting_rows]) if setting_rows else "The settings are the same.",
            format_table([["Model", "Top-1", "Balanced", "Only it is correct"], *score_rows]),
            "\n".join([headline, *comparison.warnings]),
        ]
    )
