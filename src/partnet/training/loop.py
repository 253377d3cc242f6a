"""The training loop of every gradient-trained stage.

Shuffling, augmentation and dropout are functions of the seed, the stage and the step. A resumed run therefore
takes the same steps as an uninterrupted one, and several ranks see the same batches as one process. The host
reads from the device only after an epoch, for a checkpoint and every `FINITE_CHECK_STEPS` steps.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from partnet.config.recipe import Descent
from partnet.data.resizing import prefetch_map
from partnet.errors import PartnetError
from partnet.progress import track_progress
from partnet.serialization.history import EpochRecord, parse_history, serialize_history
from partnet.torch_backend.device import DeviceConfig
from partnet.training import distributed
from partnet.training.checkpoints import LoopState, copy_weights, create_checkpoint, restore_checkpoint
from partnet.training.feature_cache import get_stage_path, read_entry, write_entry
from partnet.training.image_store import copy_to_device
from partnet.training.optimizers import ScheduledOptimizer
from partnet.training.validation_split import ValidationSplit

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 60.0
FINITE_CHECK_STEPS = 200
PREFETCH_BATCHES = 4
NOISE_COLUMNS = 16
# Statistics of fewer images normalize away what tells the images apart, and do not match those used to predict.
MIN_BATCH_NORM_IMAGES = 4
# After fewer steps, running statistics with a momentum of 0.1 still depend on their initial values.
BATCH_NORM_SETTLING_STEPS = 50
SAMPLED_IMAGES = 256  # For the convergence check, and for recomputing batch normalization statistics.


class ConvergenceError(PartnetError):
    """A stage diverged, or ended at chance accuracy."""


class LossOutput(NamedTuple):
    losses: Tensor  # (B,)
    scores: Tensor  # (B, C), highest for the predicted class
    detector_entropy: Tensor | None = None  # (B,), from 0 (one region) to 1 (uniform over the regions)


@dataclass(frozen=True, kw_only=True)
class Task[Batch]:
    """One stage of training.

    Attributes:
        stage: the name in `history.csv`.
        title: the name in log lines and errors.
        module: holds every parameter and buffer that the stage changes.
        backbone: the submodule that `descent.compile` compiles, or None if the backbone is frozen.
        labels: (N,) class index of each image.
        load_batch: takes image indices and (B, NOISE_COLUMNS) uniform noise that drives the augmentation, or None
            for no augmentation. It runs in a prefetch thread, and returns a batch on the device.
        compute_loss: takes that batch and its (B,) labels.
        create_optimizer: takes the number of steps in an epoch.
        recipe_table: the table that holds the batch size keys, for error messages.
        repeats: how often each training image occurs in an epoch. The first noise column is stratified over them.
        early_stopping_epochs: if set, stop after this many epochs without a lower validation loss, and keep the best
            epoch. The initial weights compete as epoch 0.
    """

    stage: str
    title: str
    cache_key: str
    seed: tuple[int, ...]
    module: nn.Module
    backbone: nn.Module | None
    labels: np.ndarray
    split: ValidationSplit
    load_batch: Callable[[list[int], Tensor | None], Batch]
    compute_loss: Callable[[Batch, Tensor], LossOutput]
    create_optimizer: Callable[[int], ScheduledOptimizer]
    epochs: int
    recipe_table: str = "descent"
    repeats: int = 1
    max_gradient_norm: float | None = None
    early_stopping_epochs: int | None = None
    between_epochs: Callable[[], None] = lambda: None


class FitResult(NamedTuple):
    history: list[EpochRecord]
    kept_epoch: int  # The epoch whose weights the module now has.


class MicroBatch(NamedTuple):
    """The part of a step's batch that one rank processes in one forward pass."""

    step: int
    index_in_step: int
    is_last: bool
    image_indices: list[int]
    noise: Tensor
    loss_weight: float


class _LossModule[Batch](nn.Module):
    """The task as one module, for DistributedDataParallel to wrap."""

    def __init__(self, task: Task[Batch]) -> None:
        super().__init__()
        self.module, self.compute_loss = task.module, task.compute_loss

    def forward(self, batch: Batch, labels: Tensor) -> LossOutput:
        return self.compute_loss(batch, labels)


def fit[Batch](task: Task[Batch], descent: Descent, device_config: DeviceConfig) -> FitResult:
    """Train `task.module`, resuming from a checkpoint or reusing a finished result if the cache holds one."""
    device = device_config.device
    with (
        torch.enable_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        _compile_training_forward(task.backbone) if descent.compile and task.backbone else nullcontext(),
    ):
        try:
            return _Loop(task, descent, device_config).run()
        except torch.OutOfMemoryError as error:
            raise PartnetError(
                f"{task.title}: {device} ran out of memory with {task.recipe_table}.device_batch = "
                f"{descent.device_batch}. Lower it: gradients are accumulated up to {task.recipe_table}.batch."
            ) from error
        finally:
            task.module.eval().zero_grad()


@contextmanager
def _compile_training_forward(module: nn.Module) -> Iterator[None]:
    """Evaluation stays eager, which saves compiling a second graph. So does the saved model."""
    eager, compiled = module.forward, torch.compile(module.forward, dynamic=False)
    module.forward = lambda *inputs: (compiled if module.training else eager)(*inputs)
    try:
        yield
    finally:
        del module.forward


class _Loop[Batch]:
    def __init__(self, task: Task[Batch], descent: Descent, device_config: DeviceConfig) -> None:
        self.task, self.descent, self.device_config, self.device = task, descent, device_config, device_config.device
        self.item_count = len(task.split.training) * task.repeats
        self.steps_per_epoch = math.ceil(self.item_count / descent.batch)
        self.chance = float(np.bincount(task.labels[task.split.training]).max() / len(task.split.training))
        self.stops_early = task.early_stopping_epochs is not None and len(task.split.validation) > 0
        rank_batch = self.item_count // self.steps_per_epoch // distributed.get_world_size()
        micro_batch_size = rank_batch // max(1, math.ceil(rank_batch / descent.device_batch))
        self.batch_norms = [one for one in task.module.modules() if isinstance(one, nn.modules.batchnorm._BatchNorm)]
        self.trains_batch_norm = not descent.freeze_batch_norm and micro_batch_size >= MIN_BATCH_NORM_IMAGES

    def run(self) -> FitResult:
        task, result_path = self.task, get_stage_path(self.task.cache_key)
        if result := distributed.broadcast_object(lambda: read_entry(result_path)):
            state = restore_checkpoint(result, task.module, None, self.device)
            logger.info(f"{task.title}: reused from the cache.")
        else:
            checkpoint_path = get_stage_path(f"{task.cache_key}-checkpoint")
            state = self._train(checkpoint_path)
            # Batch normalization statistics differ between ranks. All continue with those that are stored.
            weights, state.best_weights = state.best_weights or copy_weights(task.module), {}
            task.module.load_state_dict(distributed.broadcast_object(lambda: weights))
            if distributed.get_rank() == 0:
                write_entry(result_path, create_checkpoint(task.module, None, state))
                checkpoint_path.unlink(missing_ok=True)
        if self.descent.check_convergence:
            self._check_convergence()
        # Round as the cache does, so that a reused stage reports the same values as a trained one.
        history = parse_history(serialize_history(state.history))
        return FitResult(history, state.best_epoch if self.stops_early else task.epochs)

    def _train(self, checkpoint_path: Path) -> LoopState:
        task = self.task
        optimizer, set_learning_rates = task.create_optimizer(self.steps_per_epoch)
        state = self._create_state(checkpoint_path, optimizer)
        runner = self._wrap_module()
        self._set_training_mode()
        step_totals, checkpoint_time = torch.zeros(3, device=self.device), time.monotonic()

        def load(micro_batch: MicroBatch) -> tuple[MicroBatch, tuple[Batch, Tensor]]:
            return micro_batch, self._load(micro_batch.image_indices, micro_batch.noise)

        with track_progress(task.title, task.epochs * self.steps_per_epoch - state.step) as advance:
            for micro_batch, inputs in prefetch_map(load, self._iterate_micro_batches(state.step), PREFETCH_BATCHES):
                if self.stops_early and len(state.history) - state.best_epoch >= (task.early_stopping_epochs or 0):
                    logger.info(f"{task.title}: stopping early, {task.early_stopping_epochs} epochs after the best.")
                    break
                step_totals += self._accumulate_gradients(runner, micro_batch, *inputs)
                if not micro_batch.is_last:
                    continue
                set_learning_rates(state.step)
                gradient_norm = self._apply_gradients(optimizer)
                state.epoch_totals += torch.cat([distributed.all_reduce_sum(step_totals), gradient_norm[None]])
                step_totals.zero_()
                state.step += 1
                if state.step % self.steps_per_epoch == 0:
                    self._finish_epoch(state, optimizer.param_groups[0]["lr"])
                elif state.step % FINITE_CHECK_STEPS == 0:
                    self._check_finite(state)
                if distributed.get_rank() == 0 and time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS:
                    write_entry(checkpoint_path, create_checkpoint(task.module, optimizer, state))
                    checkpoint_time = time.monotonic()
                advance(1)
        return state

    def _create_state(self, checkpoint_path: Path, optimizer: torch.optim.Optimizer) -> LoopState:
        if checkpoint := distributed.broadcast_object(lambda: read_entry(checkpoint_path)):
            state = restore_checkpoint(checkpoint, self.task.module, optimizer, self.device)
            logger.info(f"{self.task.title}: resuming in epoch {min(len(state.history) + 1, self.task.epochs)}.")
            return state
        state = LoopState(torch.zeros(4, device=self.device))
        if self.stops_early:
            state.best_loss, accuracy = self._validate()
            state.best_weights = copy_weights(self.task.module)
            logger.info(f"{self.task.title}: before training, {_format_validation(state.best_loss, accuracy)}")
        return state

    def _iterate_micro_batches(self, first_step: int) -> Iterator[MicroBatch]:
        task, rank, world_size = self.task, distributed.get_rank(), distributed.get_world_size()
        for epoch in range(first_step // self.steps_per_epoch, task.epochs):
            order = np.random.default_rng([*task.seed, epoch]).permutation(self.item_count)
            # Batches of equal size, so that no step depends on a remainder of a few images.
            for step, items in enumerate(np.array_split(order, self.steps_per_epoch), epoch * self.steps_per_epoch):
                if step < first_step:
                    continue
                positions, repeat_indices = np.divmod(items, task.repeats)
                noise = np.random.default_rng([*task.seed, step, 1]).random((len(items), NOISE_COLUMNS), np.float32)
                noise[:, 0] = (repeat_indices + noise[:, 0]) / task.repeats
                shard = np.arange(rank, len(items), world_size)
                # A rank with an empty shard must still join the all-reduce of the gradients.
                shard, loss_weight = (shard, world_size / len(items)) if len(shard) else (np.arange(1), 0.0)
                chunks = np.array_split(shard, math.ceil(len(shard) / self.descent.device_batch))
                for index, rows in enumerate(chunks):
                    image_indices, is_last = task.split.training[positions[rows]].tolist(), index + 1 == len(chunks)
                    yield MicroBatch(step, index, is_last, image_indices, torch.from_numpy(noise[rows]), loss_weight)

    def _load(self, indices: list[int], noise: Tensor | None) -> tuple[Batch, Tensor]:
        labels = copy_to_device(torch.from_numpy(self.task.labels[indices]), self.device)
        return self.task.load_batch(indices, None if noise is None else copy_to_device(noise, self.device)), labels

    def _wrap_module(self) -> nn.Module:
        module = _LossModule(self.task)
        if distributed.get_world_size() == 1:
            return module
        # Some timm models keep parameters of their removed classifier, and DDP would wait for their gradients.
        module.eval()
        with self.device_config.autocast():
            self.task.compute_loss(*self._load(self.task.split.training[:1].tolist(), None)).losses.sum().backward()
        unused = [value for value in module.parameters() if value.requires_grad and value.grad is None]
        module.zero_grad()
        for parameter in unused:
            parameter.requires_grad_(False)
        return DistributedDataParallel(module)

    def _set_training_mode(self) -> None:
        self.task.module.train()
        for batch_norm in self.batch_norms:
            batch_norm.train(self.trains_batch_norm)

    @torch.no_grad()
    def _recompute_batch_norm(self) -> None:
        """Replace the running statistics by their mean over a sample of the training images."""
        self.task.module.eval()
        indices = np.random.default_rng(self.task.seed).permutation(self.task.split.training)[:SAMPLED_IMAGES]
        chunks = np.array_split(indices, math.ceil(len(indices) / self.descent.device_batch))
        momentums = [batch_norm.momentum for batch_norm in self.batch_norms]
        for count, chunk in enumerate(chunks if self.batch_norms else [], 1):
            for batch_norm in self.batch_norms:
                batch_norm.train().momentum = 1 / count
            with self.device_config.autocast():
                self.task.compute_loss(*self._load(chunk.tolist(), None))
        for batch_norm, momentum in zip(self.batch_norms, momentums, strict=True):
            batch_norm.momentum = momentum

    def _accumulate_gradients(self, runner: nn.Module, micro_batch: MicroBatch, batch: Batch, labels: Tensor) -> Tensor:
        """Run the forward and backward passes. Return the summed loss, correct count and detector entropy."""
        seed = np.random.SeedSequence(
            [*self.task.seed, micro_batch.step, micro_batch.index_in_step, distributed.get_rank()]
        )
        torch.manual_seed(seed.generate_state(1)[0])
        with (
            runner.no_sync()
            if isinstance(runner, DistributedDataParallel) and not micro_batch.is_last
            else nullcontext()
        ):
            with self.device_config.autocast():
                losses, scores, entropy = runner(batch, labels)
            (losses.sum() * micro_batch.loss_weight).backward()
        entropy = torch.full_like(losses, torch.nan) if entropy is None else entropy
        metrics = torch.stack([losses, scores.argmax(dim=1) == labels, entropy]).detach()
        return metrics.sum(dim=1) * (micro_batch.loss_weight > 0)

    def _apply_gradients(self, optimizer: torch.optim.Optimizer) -> Tensor:
        """Take one optimizer step. Return the gradient norm before clipping."""
        parameters = [value for group in optimizer.param_groups for value in group["params"] if value.grad is not None]
        gradient_norm: Tensor = nn.utils.get_total_norm([value.grad for value in parameters])
        if self.task.max_gradient_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.task.max_gradient_norm, gradient_norm)
        optimizer.step()
        optimizer.zero_grad()
        return gradient_norm

    def _finish_epoch(self, state: LoopState, learning_rate: float) -> None:
        task, epoch = self.task, len(state.history) + 1
        self._check_finite(state)
        loss, correct_count, entropy, gradient_norm = state.epoch_totals.tolist()
        state.epoch_totals.zero_()
        if epoch == task.epochs and state.step < BATCH_NORM_SETTLING_STEPS and self.trains_batch_norm:
            self._recompute_batch_norm()
        validation = self._validate() if len(task.split.validation) else None
        record = EpochRecord(
            stage=task.stage,
            epoch=epoch,
            learning_rate=learning_rate,
            loss=loss / self.item_count,
            train_accuracy=100 * correct_count / self.item_count,
            validation_loss=validation and validation[0],
            validation_accuracy=validation and validation[1],
            gradient_norm=gradient_norm / self.steps_per_epoch,
            detector_entropy=None if math.isnan(entropy) else entropy / self.item_count,
        )
        state.history.append(record)
        logger.info(
            f"{task.title}: epoch {epoch}/{task.epochs}: loss {record.loss:.3g}, train accuracy "
            f"{record.train_accuracy:.1f}% (chance {self.chance:.1%})"
            + (f", {_format_validation(*validation)}" if validation else "")
        )
        if self.stops_early and validation and validation[0] < state.best_loss:
            state.best_epoch, state.best_loss, state.best_weights = epoch, validation[0], copy_weights(task.module)
        if epoch < task.epochs:
            task.between_epochs()
        self._set_training_mode()

    def _validate(self) -> tuple[float, float]:
        """Return the mean loss and the top-1 percentage of the validation images."""
        losses, correct = self._evaluate(self.task.split.validation)
        return float(losses.mean()), 100 * float(correct.mean())

    @torch.no_grad()
    def _evaluate(self, indices: np.ndarray) -> np.ndarray:
        """Return (2, len(indices)): each image's loss and whether it is correct, in eval mode with no augmentation."""
        self.task.module.eval()
        shard = np.array_split(indices, distributed.get_world_size())[distributed.get_rank()].tolist()
        chunks = map(list, batched(shard, self.descent.device_batch))
        results = [torch.zeros(2, 0, device=self.device)]
        with self.device_config.autocast():
            for batch, labels in prefetch_map(lambda chunk: self._load(chunk, None), chunks, PREFETCH_BATCHES):
                losses, scores, _ = self.task.compute_loss(batch, labels)
                results.append(torch.stack([losses, (scores.argmax(dim=1) == labels) & losses.isfinite()]))
        return np.hstack(distributed.all_gather_object(torch.cat(results, dim=1).cpu().numpy()))

    def _check_finite(self, state: LoopState) -> None:
        loss, _, _, gradient_norm = state.epoch_totals.tolist()
        if not math.isfinite(loss + gradient_norm):
            raise ConvergenceError(
                f"{self.task.title}: the loss is not finite in epoch {len(state.history) + 1}. "
                "Lower the learning rate (--learning-rate)."
            )

    def _check_convergence(self) -> None:
        """Fail if the trained module, run as it will predict, is at chance on its own training images."""
        task = self.task
        shuffled = np.random.default_rng(task.seed).permutation(task.split.training)
        # Taking the classes in turn makes chance 1/C, however imbalanced they are.
        order = np.argsort(task.labels[shuffled], kind="stable")
        rank_in_class = np.arange(len(order)) - np.searchsorted(*[task.labels[shuffled[order]]] * 2)
        positions = np.argsort(rank_in_class, kind="stable")[:SAMPLED_IMAGES]
        indices = shuffled[order][positions]
        _, classes, class_sizes = np.unique(task.labels[indices], return_inverse=True, return_counts=True)
        accuracy = float((np.bincount(classes, self._evaluate(indices)[1]) / class_sizes).mean())
        chance = 1 / (task.labels.max() + 1)
        standard_error = math.sqrt(chance * (1 - chance) / len(indices))
        if accuracy <= chance + min(2 * standard_error, (1 - chance) / 4):
            raise ConvergenceError(
                f"{task.title} learned nothing: its balanced accuracy on its own training images is {accuracy:.1%} "
                f"(chance {chance:.1%}). Check the labels, train for more epochs, raise descent.batch or change the "
                "learning rate. To keep such a model, set descent.check_convergence = false."
            )


def format_duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:.1f} minutes"


def _format_validation(loss: float, accuracy: float) -> str:
    return f"validation loss {loss:.3g}, validation accuracy {accuracy:.1f}%"
