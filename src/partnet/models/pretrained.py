"""Resolve a backbone name to its timm architecture and its weights file, downloading only what is not cached."""

import difflib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from partnet.errors import PartnetError
from partnet.files import read_text

logger = logging.getLogger(__name__)

# A later upload to these repositories must not change what the built-in recipes train.
PINNED_REVISIONS = {
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "timm/vit_large_patch14_reg4_dinov2.lvd142m": "f3c408e77602bb412aa65fb03dfa0d5f95cb3832",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
    "timm/vit_small_patch16_224.augreg_in21k": "e92009a28e352478c6e975418e05faa03b337559",
}
CONFIG_FILES = ("config.json", "open_clip_config.json")
WEIGHTS_FILES = (
    "model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "open_clip_pytorch_model.bin",
)
CHECKPOINT_PATTERNS = ("*.safetensors", "*.pth", "*.pth.tar", "*.bin")  # For a local directory with other file names
# A configuration file is untrusted input, and these arguments would make timm read a file or the network.
FORBIDDEN_ARGUMENTS = {"cache_dir", "checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}
PRETRAINED_CONFIG_KEYS = ("mean", "std", "input_size", "fixed_input_size", "license")


@dataclass(frozen=True)
class BackboneSource:
    """What a backbone name refers to."""

    timm_name: str  # An architecture, with its weight tag if it has one
    location: str | Path | None  # A Hugging Face repository (`id` or `id@revision`) or a directory
    pretrained_config: dict[str, Any]  # The entries of timm's `pretrained_cfg` in PRETRAINED_CONFIG_KEYS
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return isinstance(self.location, Path)


def resolve_backbone_source(name: str) -> BackboneSource:
    """Look up a timm name, `hf-hub:REPOSITORY` or `local-dir:DIRECTORY`. The last two may hold an OpenCLIP model."""
    try:
        scheme, identifier = timm.models.parse_model_name(name)
    except ValueError as error:
        raise PartnetError(str(error)) from error
    if scheme is None:
        return _resolve_timm_name(name)
    location = Path(identifier).expanduser() if scheme == "local-dir" else identifier
    for path in _find_files(name, location, CONFIG_FILES):
        try:
            if source := _parse_config(json.loads(read_text(path)), location):
                return source
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PartnetError(f"The backbone '{name}' has an invalid {path.name}: {error}.") from error
    raise PartnetError(
        f"The backbone '{name}' has neither a timm config.json (with an 'architecture' key) nor an "
        "open_clip_config.json. Check the name, or use timm's version of the model."
    )


def get_weights_path(name: str, source: BackboneSource) -> Path:
    """Return the local weights file of backbone `name`. A cached file is used without any network request."""
    if source.location is None:
        raise PartnetError(
            f"timm has no pretrained weights for '{name}'. Choose another backbone, or set pretrained=false."
        )
    filenames = WEIGHTS_FILES + (CHECKPOINT_PATTERNS if source.is_local else ())
    for path in _find_files(name, source.location, filenames):
        return path
    raise PartnetError(f"The backbone '{name}' has no weights file. Expected one of: {', '.join(filenames)}.")


def _resolve_timm_name(name: str) -> BackboneSource:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        matches = difflib.get_close_matches(architecture.lower(), timm.list_models(), n=3)
        suggestion = f"Did you mean {' or '.join(matches)}? " if matches else ""
        raise PartnetError(
            f"timm has no backbone named '{name}'. {suggestion}"
            "Give a timm name, hf-hub:REPOSITORY or local-dir:DIRECTORY."
        )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(tagged.partition(".")[2] for tagged in timm.list_pretrained(f"{architecture}.*"))
        raise PartnetError(f"'{architecture}' has no weight tag '{tag}'. Its tags are: {tags or 'none'}.") from error
    values = config.to_dict() if config else {}
    return BackboneSource(name, values.get("hf_hub_id"), _select_config_keys(values))


def _parse_config(config: dict[str, Any], location: str | Path) -> BackboneSource | None:
    if "architecture" in config:
        architecture, arguments = config["architecture"], config.get("model_args") or {}
        pretrained_config = _select_config_keys(config.get("pretrained_cfg", config))
    elif "model_cfg" in config:
        architecture, arguments = _convert_open_clip_config(config["model_cfg"])
        pretrained_config = {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD}
        pretrained_config |= _select_config_keys(config.get("preprocess_cfg", {}))
    else:
        return None
    if ":" in architecture or not timm.is_model(architecture):
        raise ValueError(f"timm {timm.__version__} has no architecture '{architecture}'")
    if forbidden := sorted(FORBIDDEN_ARGUMENTS & arguments.keys()):
        raise ValueError(f"model_args may not set {forbidden[0]}")
    return BackboneSource(architecture.partition(".")[0], location, pretrained_config, arguments)


def _convert_open_clip_config(model_config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the timm architecture and arguments of an OpenCLIP image tower. timm converts the weights itself."""
    vision = model_config["vision_cfg"]
    if "timm_model_name" in vision:
        return vision["timm_model_name"], {}
    if (
        not isinstance(vision["layers"], int)
        or vision.get("attentional_pool")
        or vision.get("pool_type", "tok") != "tok"
    ):
        raise ValueError("only an image tower that is a ViT with class token pooling is supported")
    arguments = {
        "img_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "embed_dim": vision["width"],
        "depth": vision["layers"],
        "num_heads": vision["width"] // vision.get("head_width", 64),
        "mlp_ratio": vision.get("mlp_ratio", 4.0),
    }
    return f"vit_base_patch16_clip_{'quickgelu_' if model_config.get('quick_gelu') else ''}224", arguments


def _select_config_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in PRETRAINED_CONFIG_KEYS if config.get(key) is not None}


def _find_files(name: str, location: str | Path, filenames: Sequence[str]) -> Iterator[Path]:
    """Yield those of `filenames` that exist. Cached files come first, so the network is used only if they fail."""
    if isinstance(location, Path):
        if not location.is_dir():
            raise PartnetError(f"The backbone '{name}' does not exist: {location} is not a directory.")
        for pattern in filenames:
            yield from sorted(location.glob(pattern))
        return
    repository, _, requested_revision = location.partition("@")
    revision = requested_revision or PINNED_REVISIONS.get(repository)
    cached = {filename: try_to_load_from_cache(repository, filename, revision=revision) for filename in filenames}
    yield from (Path(path) for path in cached.values() if isinstance(path, str))
    for filename in filenames:
        if not isinstance(cached[filename], str) and (path := _download_file(name, repository, filename, revision)):
            yield path


def _download_file(name: str, repository: str, filename: str, revision: str | None) -> Path | None:
    """Return None if the repository has no such file."""
    if filename in WEIGHTS_FILES:
        logger.info(f"Downloading {filename} from huggingface.co/{repository}.")
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except GatedRepoError as error:
        raise PartnetError(
            f"The backbone '{name}' is gated. Accept its terms at huggingface.co/{repository} and run 'hf auth login'."
        ) from error
    except RepositoryNotFoundError as error:
        raise PartnetError(
            f"The backbone '{name}' was not found: huggingface.co has no public repository {repository}. "
            "Check the name, or run 'hf auth login' if it is private."
        ) from error
    # Network failures arrive as exceptions of the hub's HTTP client, which changes between its releases.
    except Exception as error:
        cause = error.__cause__ or error
        summary = f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0].rstrip('.')}"
        raise PartnetError(
            f"Could not download {filename} of the backbone '{name}' from huggingface.co ({summary}). Check the "
            "connection and the disk space, or use downloaded weights with --backbone local-dir:DIRECTORY."
        ) from error
