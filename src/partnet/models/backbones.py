"""Create timm backbones: from a name for training, or offline from a stored `BackboneSpec`."""

from typing import Any, NamedTuple

import timm
import torch
from timm.models.vgg import VGG
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from partnet.config.architecture import Architecture
from partnet.config.dependent_keys import BackboneTraits
from partnet.errors import PartnetError, format_list
from partnet.models.adapters import find_transformer_adapter
from partnet.models.pretrained import FORBIDDEN_ARGUMENTS, BackboneSource, get_weights_path, resolve_backbone_source
from partnet.serialization.metadata import BackboneSpec

DILATED_STRIDE = 16
MIN_SAFE_CHANNELS = 16


class Backbone(NamedTuple):
    model: Any
    spec: BackboneSpec


def create_backbones(architecture: Architecture, pretrained: bool) -> list[Backbone]:
    """Create the main backbone, followed by the second cascade stage's if it has its own."""
    dilation = {"output_stride": DILATED_STRIDE} if architecture.dilated else {}
    backbones = [create_backbone(architecture.backbone, pretrained, architecture.size, num_classes=0, **dilation)]
    if architecture.closer_backbone and "closer" in architecture.members:
        backbones.append(
            create_backbone(architecture.closer_backbone, pretrained, architecture.closer_size, num_classes=0)
        )
    return backbones


def create_backbone(name: str, pretrained: bool, input_size: int | None = None, **arguments: Any) -> Backbone:
    """Create a timm model from its name, `hf-hub:REPOSITORY` or `local-dir:DIRECTORY`.

    Args:
        input_size: the crop size in pixels, which a model with a fixed input size must be built for.
        arguments: passed to `timm.create_model`.
    """
    source = resolve_backbone_source(name)
    skeleton = _create_skeleton(name, source)
    if "output_stride" in arguments and not _supports_dilation(name, source):
        raise PartnetError(f"The backbone '{name}' does not support dilation. Set network.dilated=false.")
    if input_size and _has_fixed_input_size(skeleton):
        if (required_size := _get_required_size(skeleton)) not in (None, input_size):
            raise PartnetError(
                f"The backbone '{name}' accepts only {required_size} px, not {input_size}. "
                f"Use --image-size {required_size}."
            )
        arguments["img_size"] = input_size
    if source.timm_name.startswith("vit_") and "dinov3" in source.timm_name:
        arguments["global_pool"] = "token"  # As in the original release. timm's default averages the patches.

    model = _load_pretrained_model(name, source, arguments) if pretrained else _create_model(name, source, arguments)
    config = model.pretrained_cfg
    spec = BackboneSpec(
        architecture=config["architecture"],
        arguments=source.arguments | arguments,
        mean=config["mean"],
        std=config["std"],
    )
    return Backbone(_replace_unsafe_convolutions(model), spec)


def create_empty_backbone(spec: BackboneSpec) -> Backbone:
    """Create the model on the meta device, where its weights take no time or memory until stored ones are assigned."""
    if ":" in spec.architecture or FORBIDDEN_ARGUMENTS & spec.arguments.keys():
        raise ValueError("the backbone specification refers to a resource outside the model directory")
    with torch.device("meta"):
        model = timm.create_model(spec.architecture, pretrained=False, **spec.arguments)
    if dict(model.named_buffers()).keys() - model.state_dict().keys():  # No stored weight would fill these buffers.
        model = timm.create_model(spec.architecture, pretrained=False, **spec.arguments)
    return Backbone(_replace_unsafe_convolutions(model), spec)


def inspect_backbone(name: str) -> BackboneTraits:
    """Return the properties that recipe keys depend on, without loading any weights."""
    source = resolve_backbone_source(name)
    skeleton = _create_skeleton(name, source)
    is_transformer = find_transformer_adapter(skeleton) is not None
    return BackboneTraits(
        stride=skeleton.patch_embed.patch_size[0] if is_transformer else _get_stride(skeleton),
        has_attention=is_transformer and skeleton.cls_token is not None,
        supports_dilation=not is_transformer and _supports_dilation(name, source),
        required_size=_get_required_size(skeleton),
    )


def _create_model(name: str, source: BackboneSource, arguments: dict[str, Any], weights_file: str | None = None) -> Any:
    overlay = source.pretrained_config | ({"file": weights_file} if weights_file else {})
    try:
        return timm.create_model(
            source.timm_name, bool(weights_file), pretrained_cfg_overlay=overlay, **source.arguments | arguments
        )
    except MemoryError:
        raise
    # timm's constructors, checkpoint converters and file readers share no exception type.
    except Exception as error:
        action = f"load {weights_file} into" if weights_file else "build"
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise PartnetError(f"timm cannot {action} the backbone '{name}': {type(error).__name__}: {cause}.") from error


def _create_skeleton(name: str, source: BackboneSource, **arguments: Any) -> Any:
    """Create the model's structure without allocating its weights."""
    with torch.device("meta"):
        return _create_model(name, source, {"num_classes": 0} | arguments)


def _load_pretrained_model(name: str, source: BackboneSource, arguments: dict[str, Any]) -> Any:
    path = get_weights_path(name, source)
    with _CopyRecorder() as recorder:
        model = _create_model(name, source, arguments, str(path))
    if missing := [key for key, value in model.named_parameters() if id(value) not in recorder.targets]:
        raise PartnetError(
            f"{path}: these weights do not match the architecture '{source.timm_name}'. The file has no values for "
            f"{format_list(missing, ', ')}. Check the architecture in config.json, and the key names in the file."
        )
    return model


class _CopyRecorder(TorchFunctionMode):
    """Records the tensors that `load_state_dict` fills.

    timm loads non-strictly when it drops the classifier, and does not return the missing keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self.targets: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and isinstance(args[0], nn.Parameter):
            self.targets.add(id(args[0]))
        return func(*args, **(kwargs or {}))


class SubsampledPointwiseConv(nn.Conv2d):
    """A strided 1x1 convolution, computed as subsampling followed by a convolution of stride 1."""

    def forward(self, input: Tensor) -> Tensor:
        subsampled = functional.avg_pool2d(input, kernel_size=1, stride=self.stride)
        return functional.conv2d(subsampled, self.weight, self.bias, groups=self.groups)


def _replace_unsafe_convolutions(model: Any) -> Any:
    """Avoid oneDNN issue 6035, which RepVGG's and MobileOne's stems trigger.

    On a CPU in channels-last layout, the backward pass of a strided 1x1 convolution with few input channels corrupts
    memory. The replacement has the same parameters and the same result.
    """
    for layer in model.modules():
        is_pointwise = type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.padding == (0, 0)
        if is_pointwise and layer.stride != (1, 1) and layer.in_channels < MIN_SAFE_CHANNELS:
            layer.__class__ = SubsampledPointwiseConv
    return model


def _supports_dilation(name: str, source: BackboneSource) -> bool:
    try:
        skeleton = _create_skeleton(name, source, output_stride=DILATED_STRIDE)
    except PartnetError:
        return False
    return not isinstance(skeleton, VGG) and _get_stride(skeleton) == DILATED_STRIDE  # Some models ignore the argument.


def _get_stride(skeleton: Any) -> int:
    if isinstance(skeleton, VGG):
        return DILATED_STRIDE  # The paper's encoder stops before VGG's last pooling layer.
    stages = getattr(skeleton, "feature_info", None)
    return int(stages[-1]["reduction"]) if stages else 32


def _has_fixed_input_size(skeleton: Any) -> bool:
    """Transformer adapters resample the position embeddings themselves, so they accept any size."""
    return bool(skeleton.pretrained_cfg.get("fixed_input_size")) and find_transformer_adapter(skeleton) is None


def _get_required_size(skeleton: Any) -> int | None:
    """timm can adapt pretrained weights to another input size for the models that have `set_input_size`."""
    if _has_fixed_input_size(skeleton) and not hasattr(skeleton, "set_input_size"):
        return int(skeleton.pretrained_cfg["input_size"][-1])
    return None
