"""The baseline, a linear probe: cross-validated logistic regression on a frozen backbone's image feature.

Its speed is that of a deployment: int8 in ONNX Runtime on a CPU, and bfloat16 fed by a `DataLoader` on a GPU.
"""

import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.timing import IS_CPU, Workload, repeat_for_gpu
from partnet.cache import compute_cache_key, get_cache_directory
from partnet.data.fingerprints import compute_digest
from partnet.data.samples import Sample
from partnet.files import atomic_write
from partnet.inference.onnx_session import import_onnx_runtime
from partnet.torch_backend.device import select_device_config
from partnet.training.feature_cache import get_stage_path, read_entry, write_entry

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
GPU_BATCH_SIZE = 128


@dataclass(frozen=True)
class Probe:
    backbone: str = DINOV2_SMALL
    size: int = 224
    center_crop: bool = False
    batch_size: int = 8
    int8: bool = False
    pretrained: bool = True

    @cached_property
    def model(self) -> torch.nn.Module:
        config = select_device_config()
        return self._create_model().to(config.device, torch.bfloat16 if config.bfloat16 else torch.float32)

    @cached_property
    def session(self):
        """Quantized by ONNX Runtime's own tool. The first use takes a minute, and is cached."""
        runtime = import_onnx_runtime()
        key = compute_cache_key(self.backbone, self.size, self.pretrained, runtime.__version__)
        path = get_cache_directory() / "probes" / f"{key}.onnx"
        if not path.exists():
            from onnxruntime.quantization import quantize_dynamic

            example = (torch.zeros(1, 3, self.size, self.size),)
            with tempfile.TemporaryDirectory() as directory, atomic_write(path) as output_path:
                proto = torch.onnx.export(self._create_model(), example, input_names=["x"], verbose=False).model_proto
                proto.graph.ClearField("value_info")
                (float_path := Path(directory) / "probe.onnx").write_bytes(proto.SerializeToString())
                # Without `reduce_range`, products saturate on a CPU that lacks VNNI.
                options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
                quantize_dynamic(float_path, output_path, **options)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        return runtime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def embed(self, samples: list[Sample]) -> np.ndarray:
        """Return (N, D) L2-normalized features, from the files."""
        paths, read = [sample.path for sample in samples], partial(read_square, self.size, self.center_crop)
        if not self.int8:
            with ThreadPoolExecutor() as pool:
                batches = (np.stack(list(pool.map(read, batch))) for batch in batched(paths, self.batch_size))
                return self.embed_batches(map(torch.from_numpy, batches))
        session, config = self.session, timm.get_pretrained_cfg(self.backbone)
        mean, std = (255 * np.array(values, np.float32) for values in (config.mean, config.std))

        def embed_image(path: Path) -> np.ndarray:
            return session.run(None, {"x": ((read(path) - mean) / std).transpose(2, 0, 1)[None]})[0][0]

        with ThreadPoolExecutor(os.process_cpu_count()) as pool:  # One single-threaded call on each core.
            features = np.stack(list(pool.map(embed_image, paths)))
        return features / np.linalg.norm(features, axis=1, keepdims=True)

    @torch.inference_mode()
    def embed_batches(self, batches) -> np.ndarray:
        """From (B, S, S, 3) uint8 tensors, which are normalized on the device."""
        config, weight = self.model.pretrained_cfg, next(self.model.parameters())
        mean, std = (255 * torch.tensor(config[name], device=weight.device) for name in ("mean", "std"))
        inputs = ((batch.to(weight.device, non_blocking=True) - mean) / std for batch in batches)
        features = torch.cat([self.model(batch.permute(0, 3, 1, 2).to(weight.dtype)).float() for batch in inputs])
        return functional.normalize(features).cpu().numpy()

    def store_features(self, samples: list[Sample], features: np.ndarray) -> np.ndarray:
        """Save features in partnet's cache, for the benchmarks that do not time the probe."""
        write_entry(self._get_cache_path(samples), {"features": torch.tensor(features)})
        return features

    def load_features(self, samples: list[Sample]) -> np.ndarray:
        stored = read_entry(self._get_cache_path(samples))
        return stored["features"].numpy() if stored else self.store_features(samples, self.embed(samples))

    def _create_model(self) -> torch.nn.Module:
        return timm.create_model(self.backbone, pretrained=self.pretrained, num_classes=0, img_size=self.size).eval()

    def _get_cache_path(self, samples: list[Sample]) -> Path:
        settings = self.backbone, self.size, self.center_crop, self.int8
        return get_stage_path(compute_cache_key("probe", *settings, list(map(compute_digest, samples))))


class SquareImages(torch.utils.data.Dataset):
    """Indexed by path, so that persistent workers can serve any list of files."""

    def __init__(self, probe: Probe) -> None:
        self.size, self.center_crop = probe.size, probe.center_crop

    def __getitem__(self, path: str) -> np.ndarray:
        return read_square(self.size, self.center_crop, path)


def read_square(size: int, center_crop: bool, path: Path | str) -> np.ndarray:
    with Image.open(path) as file:
        file.draft("RGB", (size, size))
        image = ImageOps.exif_transpose(file).convert("RGB")
    return np.array(ImageOps.fit(image, (size, size)) if center_crop else image.resize((size, size)))


def create_baseline_workloads(samples: list[Sample], pretrained: bool = True) -> dict[str, Workload]:
    """Return the probe in each setting that may be this device's fastest. Random weights take the same time."""
    if IS_CPU:
        return {"int8 probe": (Probe(int8=True, pretrained=pretrained).embed, samples)}
    probe, cpu_count = Probe(pretrained=pretrained), os.process_cpu_count()
    return {
        f"probe, {count} workers": (_create_loader_function(probe, count), repeat_for_gpu(samples))
        for count in sorted({max(1, cpu_count // 2), max(1, cpu_count - 2), cpu_count})
    }


def _create_loader_function(probe: Probe, worker_count: int):
    """The workers start once, in the warm-up."""
    paths = []
    options = {"num_workers": worker_count, "pin_memory": not IS_CPU, "persistent_workers": True}
    loader = DataLoader(SquareImages(probe), GPU_BATCH_SIZE, sampler=paths, **options)

    def embed(samples: list[Sample]) -> np.ndarray:
        paths[:] = [sample.file for sample in samples]
        return probe.embed_batches(loader)

    return embed


def fit_classifier(features: np.ndarray, labels: np.ndarray) -> LogisticRegressionCV:
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    classifier = LogisticRegressionCV(Cs=[3, 10, 30, 100, 300, 1000], cv=folds, max_iter=500, scoring="accuracy")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return classifier.fit(features, labels)
