"""The state of a training loop as named tensors, so that an interrupted stage resumes exactly."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from partnet.serialization.history import EpochRecord, parse_history, serialize_history

type StateDict = dict[str, Tensor]


@dataclass
class LoopState:
    """What a loop tracks besides the weights and the optimizer."""

    epoch_totals: Tensor  # Sums of the metrics over the current epoch, on the device.
    step: int = 0
    history: list[EpochRecord] = field(default_factory=list)
    # With early stopping only. Epoch 0 stands for the initial weights.
    best_epoch: int = 0
    best_loss: float = torch.inf
    best_weights: StateDict = field(default_factory=dict)


def copy_weights(module: nn.Module) -> StateDict:
    return {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}


def create_checkpoint(module: nn.Module, optimizer: Optimizer | None, state: LoopState) -> StateDict:
    """Without an `optimizer`, the checkpoint holds the result of a finished stage."""
    checkpoint = _add_prefix("module.", module.state_dict()) | _add_prefix("best.", state.best_weights)
    for index, moments in optimizer.state_dict()["state"].items() if optimizer else ():
        checkpoint |= _add_prefix(f"optimizer.{index}.", moments)
    return checkpoint | {
        "epoch_totals": state.epoch_totals,
        "counters": torch.tensor([state.step, state.best_epoch, state.best_loss], dtype=torch.float64),
        "history": torch.frombuffer(bytearray(serialize_history(state.history)), dtype=torch.uint8),
    }


def restore_checkpoint(
    checkpoint: StateDict, module: nn.Module, optimizer: Optimizer | None, device: torch.device
) -> LoopState:
    module.load_state_dict(_select_prefix("module.", checkpoint))
    if optimizer:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        moments: dict[int, StateDict] = {}
        for key, value in _select_prefix("optimizer.", checkpoint).items():
            index, name = key.split(".")
            # A fused optimizer requires each moment to have the memory format of its parameter.
            moment = torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value.clone()
            moments.setdefault(int(index), {})[name] = moment
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    step, best_epoch, best_loss = checkpoint["counters"].tolist()
    return LoopState(
        checkpoint["epoch_totals"].to(device, copy=True),
        int(step),
        parse_history(checkpoint["history"].numpy().tobytes()),
        int(best_epoch),
        best_loss,
        _select_prefix("best.", checkpoint),
    )


def _add_prefix(prefix: str, tensors: StateDict) -> StateDict:
    return {prefix + name: value for name, value in tensors.items()}


def _select_prefix(prefix: str, tensors: StateDict) -> StateDict:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
