"""Between a network in torch and its stored form."""

from collections.abc import Mapping
from importlib.metadata import version

import safetensors.torch
import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from partnet.config.architecture import Precision
from partnet.config.recipe import Recipe
from partnet.data.class_lists import Taxonomy
from partnet.data.groups import IndexedDataset
from partnet.evaluation.metrics import HeldOut
from partnet.models.backbones import create_empty_backbone
from partnet.models.build import build_network
from partnet.models.proposal_filter import FILTER_BACKBONE, ProposalFilter
from partnet.serialization.directory import StoredModel, make_corrupt_model_error
from partnet.serialization.metadata import TRAINING_FILE, WEIGHTS_FILE, ModelMetadata
from partnet.serialization.training_record import TrainingRecord
from partnet.torch_backend.backend import TorchBackend, group_modules
from partnet.torch_backend.device import select_device_config


def serialize_model(
    backend: TorchBackend,
    class_names: list[str],
    dataset: IndexedDataset,
    held_out: HeldOut | None,
    recipe: Recipe,
    taxonomy: Taxonomy | None = None,
) -> StoredModel:
    """Serialize a network that was trained on `dataset`, in memory, and give it its id."""
    metadata = ModelMetadata(
        id="",
        class_names=class_names,
        architecture=backend.architecture,
        backbones=backend.backbones,
        encoder_family=backend.ensemble.family,
        member_names=backend.ensemble.member_names,
        calibrated=held_out is not None,
        taxonomy=taxonomy,
        sha256={},
        record={
            "image_count": len(dataset.digests),
            "held_out_top1": held_out and held_out.top1,
            "recipe": recipe.model_dump(mode="json", exclude={"network"}),
            "versions": {"partnet": version("partnet"), "torch": torch.__version__, "timm": timm.__version__},
        },
    )
    record = TrainingRecord(frozenset(dataset.digests), dataset.signatures, held_out)
    files = {WEIGHTS_FILE: serialize_weights(backend.modules), TRAINING_FILE: record.serialize()}
    metadata = StoredModel(metadata, {}).add_files(files).metadata
    return StoredModel(metadata.model_copy(update={"id": metadata.compute_content_hash()}), files)


def load_torch_backend(stored: StoredModel, device: str | None = None, precision: Precision = "auto") -> TorchBackend:
    metadata, device_config = stored.metadata, select_device_config(device, precision)
    architecture = metadata.architecture
    try:
        weights = safetensors.torch.load(stored.read_file(WEIGHTS_FILE))
        # Initializing the heads must not advance the caller's random number generator.
        with torch.random.fork_rng(devices=[]):
            ensemble = build_network(
                architecture,
                [create_empty_backbone(spec) for spec in metadata.backbones],
                len(metadata.class_names),
                attention_pooling=metadata.encoder_family == "attention",
                detects_ood=any(name.startswith("ensemble.ood_detector.") for name in weights),
            )
            proposal_filter = None
            if architecture.proposer == "filtered-selective-search":
                proposal_filter = ProposalFilter(timm.create_model(FILTER_BACKBONE, device="meta"))
        _assign_weights(group_modules(ensemble, proposal_filter), weights)
    except (KeyError, IndexError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        raise make_corrupt_model_error(stored.path, "its weights do not fit its metadata") from error
    return TorchBackend(architecture, metadata.backbones, ensemble, proposal_filter, device_config)


def serialize_weights(module: nn.Module) -> bytes:
    """Serialize the state dict. A tensor that several submodules share is stored once."""
    state = module.state_dict()
    names = dict.fromkeys(_get_stored_names(module).values())
    return safetensors.torch.save({name: state[name].cpu().contiguous() for name in names})


def _assign_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    stored_names = _get_stored_names(module)
    if unexpected_names := weights.keys() - stored_names.values():
        raise KeyError(min(unexpected_names))
    module.load_state_dict({name: weights[stored_name] for name, stored_name in stored_names.items()}, assign=True)


def _get_stored_names(module: nn.Module) -> dict[str, str]:
    """Map each name in the state dict to the first name of the same tensor."""
    first_names: dict[int, str] = {}
    return {
        name: first_names.setdefault(id(tensor), name) for name, tensor in module.state_dict(keep_vars=True).items()
    }
