"""The baseline for the paper's recipe: its network and input pipeline from timm, torchvision and a DataLoader."""

import os
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import ops
from torchvision.transforms import v2

from partnet.config.architecture import PAPER_EXTENTS

INPUT_SIZE, GRID_SIZE, CELL_SIZE = 448, 28, 7
CLASS_COUNT, DETECTOR_COUNT, HIDDEN_DIM = 200, 3, 4096

IMAGE_TRANSFORM = v2.Compose([v2.Resize(INPUT_SIZE), v2.RandomCrop(INPUT_SIZE)])
# A random box of a part's typical area costs the same as a stored one.
PART_TRANSFORM = v2.RandomResizedCrop(INPUT_SIZE, scale=(0.05, 0.3))


def create_dilated_resnet() -> nn.Module:
    return timm.create_model("resnet34", output_stride=INPUT_SIZE // GRID_SIZE, num_classes=CLASS_COUNT)


class StockPartNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = create_dilated_resnet()
        self.streams = nn.ModuleList(
            nn.Sequential(
                nn.Linear(512 * 3 * 3, HIDDEN_DIM),
                nn.ReLU(inplace=True),
                nn.Dropout(),
                nn.Linear(HIDDEN_DIM, count + 1),
            )
            for count in (CLASS_COUNT, DETECTOR_COUNT)
        )
        self.register_buffer("box_offsets", torch.tensor([(-x, -y, x, y) for x, y in PAPER_EXTENTS]))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, C) scores, and each detector's best box on the feature map, (B, P, 4)."""
        maps = self.backbone.forward_features(images)
        peaks = maps.flatten(2).argmax(dim=2)
        counts = peaks.new_zeros(len(maps), GRID_SIZE**2).scatter_add(1, peaks, torch.ones_like(peaks)).float()
        counts = counts.view(-1, 1, GRID_SIZE, GRID_SIZE)
        anchors = functional.max_pool2d(counts, CELL_SIZE, return_indices=True)[1].flatten(1)
        corners = torch.stack([anchors % GRID_SIZE, anchors // GRID_SIZE] * 2, dim=2)
        boxes = (corners[:, :, None] + self.box_offsets).clamp(0, GRID_SIZE - 1).flatten(1, 2).float()
        pooled = ops.roi_pool(maps.float(), list(boxes), 3).reshape(*boxes.shape[:2], -1).to(maps.dtype)
        class_scores, part_scores = (stream(pooled).softmax(dim=2)[..., :-1] for stream in self.streams)
        weights = part_scores.softmax(dim=1).mT
        return (weights @ class_scores).mean(dim=1), boxes.take_along_dim(weights.argmax(dim=2)[..., None], dim=1)


class StockFull(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.partnet = StockPartNet()
        self.classifiers = nn.ModuleList(create_dilated_resnet() for _ in range(1 + DETECTOR_COUNT))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        scores, boxes = self.partnet(images)
        pixel_boxes = (boxes + boxes.new_tensor([0, 0, 1, 1])) * (INPUT_SIZE // GRID_SIZE)
        float_images = images.float()
        crops = (
            ops.roi_align(float_images, list(part_boxes), INPUT_SIZE, sampling_ratio=1).to(images)
            for part_boxes in pixel_boxes.split(1, dim=1)
        )
        members = [model(view).softmax(dim=1) for model, view in zip(self.classifiers, [images, *crops], strict=True)]
        return torch.stack([functional.normalize(scores, p=1), *members]).mean(dim=0), boxes


class ImageFiles(Dataset):
    """Augmented uint8 images, which are normalized on the device."""

    def __init__(self, paths: list[Path], labels: list[int], transform: nn.Module) -> None:
        self.paths, self.labels = paths, labels
        self.transform = v2.Compose([v2.PILToTensor(), transform, v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.labels[index]


def create_loader(dataset: Dataset, batch_size: int, device: torch.device) -> DataLoader:
    """On a GPU, all cores but two decode. On a CPU, the cores are better spent on the network."""
    is_cuda = device.type == "cuda"
    worker_count = max(1, os.cpu_count() - 2) if is_cuda else 0
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=worker_count, pin_memory=is_cuda, drop_last=True)
