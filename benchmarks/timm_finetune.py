"""The baseline for `finetune`: a plain timm fine-tune of the same backbone, scored on the test split.

It has what timm's training script would be given: RandomResizedCrop, RandAugment, random erasing, label smoothing,
AdamW with layer-wise decay, warm-up and a cosine schedule. It trains on every training image and keeps the last epoch.
"""

import argparse
import json
import time
from pathlib import Path

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and test/ class directories")
    parser.add_argument("--backbone", default="vit_small_patch14_reg4_dinov2.lvd142m")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--layer-decay", type=float, default=0.8)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--save", type=Path, help="write each test image's prediction here, for a paired test")
    options = parser.parse_args()
    torch.manual_seed(0)
    start_time, is_cuda = time.perf_counter(), torch.cuda.is_available()
    device = torch.device("cuda" if is_cuda else "cpu")
    training, test = ImageFolder(options.data / "train"), ImageFolder(options.data / "test")
    model = timm.create_model(
        options.backbone, pretrained=True, num_classes=len(training.classes), img_size=options.image_size
    ).to(device)
    config = resolve_model_data_config(model) | {"input_size": options.image_size}
    augmentation = {"scale": (0.4, 1.0), "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    training.transform = create_transform(**config, is_training=True, **augmentation)
    test.transform = create_transform(**config)
    workers = {"num_workers": options.workers, "persistent_workers": options.workers > 0, "pin_memory": is_cuda}
    loader = DataLoader(training, options.batch_size, shuffle=True, drop_last=True, **workers)
    optimizer = create_optimizer_v2(
        model, "adamw", options.learning_rate, weight_decay=0.05, layer_decay=options.layer_decay, fused=True
    )
    scheduler, _ = create_scheduler_v2(
        optimizer,
        num_epochs=options.epochs,
        warmup_epochs=max(1, options.epochs // 10),
        warmup_lr=0.0,
        step_on_epochs=False,
        updates_per_epoch=len(loader),
    )
    for epoch in range(options.epochs):
        for step, (images, labels) in enumerate(loader, epoch * len(loader) + 1):
            scheduler.step_update(step)
            with torch.autocast(device.type, torch.bfloat16, enabled=is_cuda):
                logits = model(images.to(device, non_blocking=True))
            functional.cross_entropy(logits.float(), labels.to(device), label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    training_seconds = time.perf_counter() - start_time

    model.eval()
    with torch.inference_mode():
        batches = DataLoader(test, options.batch_size, **workers)
        predicted = torch.cat([model(images.to(device)).argmax(dim=1).cpu() for images, _ in batches])
    if options.save:
        labels = {path: test.classes[index] for (path, _), index in zip(test.samples, predicted.tolist(), strict=True)}
        options.save.write_text(json.dumps(labels))
    top1 = 100 * (predicted == torch.tensor(test.targets)).float().mean().item()
    print(json.dumps({"top1": round(top1, 1), "training_seconds": round(training_seconds)}))


if __name__ == "__main__":
    main()
