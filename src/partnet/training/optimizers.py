"""Optimizers with their learning rate schedules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch import nn
from torch.optim import Optimizer

from partnet.config.recipe import Descent, Finetune, Stage

HEAD_RATE_SCALE = 10  # The classifiers' learning rate, as a multiple of `finetune.rate`.
WARMUP_FRACTION = 0.1
REFERENCE_LAYER_COUNT = 14  # A ViT's embeddings, 12 blocks and final normalization.


class ScheduledOptimizer(NamedTuple):
    """An optimizer whose first parameter group has the learning rate that `history.csv` records."""

    optimizer: Optimizer
    set_learning_rates: Callable[[int], None]  # Takes the step index and has no state, so resuming needs none.


def create_multistep_optimizer(
    head: nn.Module, backbone: nn.Module | None, stage: Stage, descent: Descent, steps_per_epoch: int
) -> ScheduledOptimizer:
    """The paper's schedule: the head's learning rate drops tenfold at `stage.drops`, and the backbone's is constant."""
    learning_rates = [(head, stage.rate), (backbone, descent.backbone_rate)]
    optimizer = create_optimizer_v2(
        [{"params": list(module.parameters()), "lr": rate} for module, rate in learning_rates if module is not None],
        "momentum" if descent.optimizer == "sgd" else descent.optimizer,  # timm's "sgd" is Nesterov's.
        weight_decay=descent.weight_decay,
        momentum=descent.momentum,
        fused=True,
    )
    milestones = [max(1, round(fraction * stage.epochs)) * steps_per_epoch for fraction in stage.drops]

    # timm's multistep scheduler would decay the backbone's rate too.
    def set_learning_rates(step: int) -> None:
        optimizer.param_groups[0]["lr"] = stage.rate / 10 ** sum(step >= milestone for milestone in milestones)

    return ScheduledOptimizer(optimizer, set_learning_rates)


def create_finetune_optimizer(
    heads: Sequence[nn.Parameter],
    layers: Sequence[Sequence[nn.Parameter]],
    settings: Finetune,
    epochs: int,
    steps_per_epoch: int,
) -> ScheduledOptimizer:
    """AdamW with warm-up, cosine decay and layer-wise decay. `layers` run from the input to the output."""
    scales = [(heads, HEAD_RATE_SCALE)]
    # A backbone with many layers gets the total decay of one with `REFERENCE_LAYER_COUNT`.
    decay = settings.layer_decay ** min(1, REFERENCE_LAYER_COUNT / len(layers))
    scales += [(parameters, decay**depth) for depth, parameters in enumerate(reversed(layers))]
    groups = [
        {"params": selected, "lr_scale": scale, "weight_decay": settings.weight_decay * is_matrix}
        for parameters, scale in scales
        for is_matrix in (True, False)
        # Biases, normalization weights, prefix tokens and position embeddings get no weight decay.
        if (selected := [value for value in parameters if (value.ndim > 1 and len(value) > 1) == is_matrix])
    ]
    optimizer = create_optimizer_v2(groups, "adamw", settings.rate, fused=True)
    step_count = epochs * steps_per_epoch
    scheduler, _ = create_scheduler_v2(
        optimizer,
        "cosine",
        num_epochs=step_count,
        warmup_epochs=round(WARMUP_FRACTION * step_count),
        warmup_lr=settings.rate / 100,
        step_on_epochs=False,
        updates_per_epoch=1,
    )
    return ScheduledOptimizer(optimizer, scheduler.step_update)
