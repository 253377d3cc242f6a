"""Keys whose values follow another key that the user changes, unless the user sets them too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from partnet.config.architecture import LOCALIZED_VIEWS
from partnet.config.keys import RecipeValues

MAX_PIXELS = 4096


class BackboneTraits(NamedTuple):
    """The properties of a backbone that other keys depend on."""

    stride: int  # Input pixels per token
    has_attention: bool  # Whether a class token's attention can localize the subject
    supports_dilation: bool
    required_size: int | None  # The only input size that it accepts, if it cannot be built for another


type BackboneInspector = Callable[[str], BackboneTraits]


@dataclass(frozen=True)
class Override:
    """A recipe's values before and after one file or one set of settings is applied."""

    old: RecipeValues
    new: RecipeValues
    inspect_backbone: BackboneInspector | None

    def get_ratio(self, key: str) -> float:
        return float(self.new[key] / self.old[key])

    def get_traits(self, values: RecipeValues, key: str = "network.backbone") -> BackboneTraits | None:
        name = values[key] or values["network.backbone"]
        return self.inspect_backbone(name) if self.inspect_backbone else None

    def scale_token_count(self, token_count: int, size_key: str, backbone_key: str) -> int:
        """Keep the same fraction of the token grid."""
        if not token_count or self.new["network.view"] not in LOCALIZED_VIEWS:
            return 0
        ratio = self.get_ratio(size_key)
        if any(self.new[key] != self.old[key] for key in (backbone_key, "network.backbone")):
            old_traits, new_traits = (self.get_traits(values, backbone_key) for values in (self.old, self.new))
            ratio *= old_traits.stride / new_traits.stride if old_traits and new_traits else 1
        return max(1, round(token_count * ratio**2))


class DependentKey(NamedTuple):
    key: str
    follows: tuple[str, ...]
    compute: Callable[[Any, Override], Any]  # From the key's current value


def _follow_required_size(size: int, override: Override) -> int:
    traits = override.get_traits(override.new)
    return (traits and traits.required_size) or size


def _limit_dilation(dilated: bool, override: Override) -> bool:
    traits = dilated and override.get_traits(override.new)
    return traits.supports_dilation if traits else dilated


def _limit_view(view: str, override: Override) -> str:
    traits = view in LOCALIZED_VIEWS and override.get_traits(override.new)
    return "whole" if traits and not traits.has_attention else view


def _limit_members(members: list[str], override: Override) -> list[str]:
    has_cascade = override.new["method"] == "solve"
    return [
        member
        for member in members
        if (member != "closer" or has_cascade) and (member != "parts" or not override.new["network.degenerate"])
    ]


def _limit_cells(cells: int, override: Override) -> int:
    traits = override.get_traits(override.new)
    if not traits:
        return cells
    stride = 16 if override.new["network.dilated"] else traits.stride
    return max(1, min(cells, int(override.new["network.size"]) // stride))


def _scale_with_size(pixels: int, override: Override) -> int:
    return min(max(round(pixels * override.get_ratio("network.size")), 16), MAX_PIXELS)


def _grow_with_size(pixels: int, override: Override) -> int:
    return max(pixels, _scale_with_size(pixels, override))


def _scale_tokens(token_count: int, override: Override) -> int:
    return override.scale_token_count(token_count, "network.size", "network.backbone")


def _scale_closer_tokens(token_count: int, override: Override) -> int:
    return override.scale_token_count(token_count, "network.closer_size", "network.closer_backbone")


# Applied in order, so a row may follow the key of an earlier row.
DEPENDENT_KEYS = [
    # A recipe's two backbones are chosen as a pair, so a new main backbone also serves the second cascade stage.
    DependentKey("network.closer_backbone", ("network.backbone",), lambda value, override: None),
    DependentKey("network.size", ("network.backbone",), _follow_required_size),
    DependentKey("network.dilated", ("network.backbone",), _limit_dilation),
    DependentKey("network.view", ("network.backbone",), _limit_view),
    DependentKey("network.members", ("network.degenerate", "method"), _limit_members),
    DependentKey("network.canvas", ("network.size",), _grow_with_size),
    DependentKey("network.glance", ("network.size",), _scale_with_size),
    DependentKey("network.closer_size", ("network.size",), _scale_with_size),
    DependentKey("network.tokens", ("network.size", "network.backbone", "network.view"), _scale_tokens),
    DependentKey("network.closer_tokens", ("network.closer_size", "network.backbone"), _scale_closer_tokens),
    DependentKey("network.cells", ("network.size", "network.backbone", "network.dilated"), _limit_cells),
]


def apply_override(
    old: RecipeValues, changes: RecipeValues, inspect_backbone: BackboneInspector | None
) -> RecipeValues:
    """Return `old` with `changes`, and with each dependent key that `changes` does not set recomputed.

    Without `inspect_backbone`, the rules that depend on a backbone's architecture leave their keys unchanged.
    """
    override = Override(old, old | changes, inspect_backbone)
    for key, follows, compute in DEPENDENT_KEYS:
        if key not in changes and any(name in changes or override.new[name] != old[name] for name in follows):
            override.new[key] = compute(override.new[key], override)
    return override.new
