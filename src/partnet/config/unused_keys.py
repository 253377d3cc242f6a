"""Keys that a recipe does not read, because another key turns their feature off."""

from collections.abc import Callable
from fnmatch import fnmatch
from typing import NamedTuple

from partnet.config.keys import RecipeValues, flatten_tables
from partnet.config.recipe import Finetune, Recipe


class Requirement(NamedTuple):
    patterns: str  # The keys that it applies to, as space-separated glob patterns
    controlling_key: str
    is_met: Callable[[Recipe], bool]
    description: str  # Completes "It is read only with ..."


# A key is read only if it meets every requirement whose patterns match it.
REQUIREMENTS = [
    Requirement("finetune.*", "method", lambda recipe: recipe.method == "solve", "method='solve'"),
    Requirement(
        " ".join(f"finetune.{name}" for name in Finetune.model_fields if name != "enabled"),
        "finetune.enabled",
        lambda recipe: recipe.finetune.enabled,
        "finetune.enabled=true, as in the recipe 'finetune'",
    ),
    Requirement("solving.*", "method", lambda recipe: recipe.method == "solve", "method='solve'"),
    Requirement(
        "descent.* image.* partnet.* parts.* network.pool",
        "method",
        lambda recipe: recipe.method == "descend",
        "method='descend', as in the paper's recipes",
    ),
    Requirement(
        "solving.doubt network.closer_*",
        "network.members",
        lambda recipe: "closer" in recipe.network.members,
        "'closer' in network.members",
    ),
    Requirement(
        "parts.* network.early_answer",
        "network.members",
        lambda recipe: "parts" in recipe.network.members,
        "'parts' in network.members",
    ),
    Requirement(
        "partnet.* solving.steps network.proposer network.cells network.extents network.boxes network.pool "
        "network.detectors network.degenerate network.sharpness network.hidden",
        "network.members",
        lambda recipe: recipe.network.needs_streams,
        "'partnet' or 'parts' in network.members",
    ),
    Requirement(
        "network.glance network.closer_tokens",
        "network.view",
        lambda recipe: recipe.network.localizes,
        "network.view='subject' or 'auto'",
    ),
    Requirement(
        "descent.backbone_rate descent.freeze_batch_norm",
        "network.frozen",
        lambda recipe: not recipe.network.frozen,
        "network.frozen=false",
    ),
    Requirement(
        "descent.momentum",
        "descent.optimizer",
        lambda recipe: recipe.descent.optimizer == "sgd",
        "descent.optimizer='sgd'",
    ),
]


def find_unmet_requirement(key: str, recipe: Recipe) -> Requirement | None:
    """Return the reason why `recipe` does not read `key`, or None if it does."""
    for requirement in REQUIREMENTS:
        if any(fnmatch(key, pattern) for pattern in requirement.patterns.split()) and not requirement.is_met(recipe):
            return requirement
    return None


def get_used_values(recipe: Recipe) -> RecipeValues:
    """Return the JSON value of each key that training with `recipe` reads."""
    values = flatten_tables(recipe.model_dump(mode="json"))
    return {key: value for key, value in values.items() if not find_unmet_requirement(key, recipe)}
