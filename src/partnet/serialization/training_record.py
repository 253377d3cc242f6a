"""`training.safetensors`: what a model remembers of its training images. It holds no pixels or paths."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from partnet.evaluation.metrics import HeldOut

HELD_OUT_PREFIX = "held_out."


@dataclass(frozen=True)
class TrainingRecord:
    digests: frozenset[str] = frozenset()  # Hexadecimal content hashes.
    signatures: np.ndarray | None = None  # (N, K) perceptual signatures. Formats 1 and 2 have none.
    held_out: HeldOut | None = None

    def serialize(self) -> bytes:
        digests = [list(bytes.fromhex(digest)) for digest in sorted(self.digests)]
        arrays = {"digests": np.array(digests, np.uint8)}
        if self.signatures is not None:
            arrays["signatures"] = self.signatures
        if self.held_out:
            arrays |= {HELD_OUT_PREFIX + name: array for name, array in self.held_out.to_arrays().items()}
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @classmethod
    def parse(cls, content: bytes) -> TrainingRecord:
        arrays = safetensors.numpy.load(content)
        digests, signatures = arrays.pop("digests"), arrays.pop("signatures", None)
        held_out = {name.removeprefix(HELD_OUT_PREFIX): array for name, array in arrays.items()}
        return cls(
            frozenset(row.tobytes().hex() for row in digests),
            signatures,
            HeldOut.from_arrays(held_out) if held_out else None,
        )
