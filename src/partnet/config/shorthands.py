"""The `train` options that stand for recipe keys, such as `--epochs`."""

from collections.abc import Mapping
from typing import Any

from partnet.config.keys import RecipeValues
from partnet.config.recipe import Recipe
from partnet.config.unused_keys import get_used_values
from partnet.errors import PartnetError

# The first key that the recipe reads takes the option's value. The others change by the same factor.
SHORTHANDS = {
    "backbone": ["network.backbone"],
    "image_size": ["network.size"],
    "epochs": ["finetune.epochs", "image.epochs", "partnet.epochs", "parts.epochs"],
    "learning_rate": ["finetune.rate", "image.rate", "partnet.rate", "parts.rate", "descent.backbone_rate"],
    "batch_size": ["finetune.batch", "descent.batch"],
}


def expand_shorthands(options: Mapping[str, Any], recipe: Recipe, settings: RecipeValues) -> RecipeValues:
    """Return the recipe keys that `options` stand for, given the recipe with `settings` applied."""
    used_values, expanded = get_used_values(recipe), {}
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        keys = [key for key in SHORTHANDS[name] if key in used_values]
        if not keys:
            raise PartnetError(
                f"{flag} has no effect, because this recipe does not read {SHORTHANDS[name][0]}. "
                f"Remove {flag}, or use --recipe finetune to train the backbone."
            )
        primary_key, *scaled_keys = keys
        if settings.get(primary_key, value) != value:
            raise PartnetError(f"{flag} {value} conflicts with {primary_key}={settings[primary_key]}. Remove one.")
        expanded[primary_key] = value
        if not isinstance(value, int | float):
            continue  # Validation reports the primary key.
        for key in scaled_keys:
            scaled = used_values[key] * value / used_values[primary_key]
            expanded[key] = max(1, round(scaled)) if isinstance(used_values[key], int) else scaled
    return expanded
