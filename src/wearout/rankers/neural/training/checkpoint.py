"""Checkpoints, from which an interrupted fit resumes with exactly the same result."""

import json
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from wearout.runtime.outputs import check_file

SECONDS = 60
"""The time between checkpoints within an epoch. It grows if a save takes over `_QUICK_SAVE_SECONDS`."""
_QUICK_SAVE_SECONDS = 3


class Checkpoint:
    """One checkpoint file. Its name has a hash of the data, settings and seed, so no other fit loads it."""

    def __init__(self, folder: str, fingerprint: str):
        self.path = check_file(Path(folder) / f"network-{fingerprint}.safetensors")
        self._draft = self.path.with_suffix(".draft")  # Fixed, so that a leftover is overwritten.
        self._next = time.monotonic() + SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        """Replace the file with `tensors`, and with `progress`, which must be JSON values."""
        started = time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        stored = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        save_file(stored, self._draft, {"progress": json.dumps(progress)})
        self._draft.replace(self.path)
        now = time.monotonic()
        self._next = now + SECONDS * max((now - started) / _QUICK_SAVE_SECONDS, 1)

    def restore(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Fill `tensors` and return the progress. Without a usable file, change nothing and return None."""
        try:
            with safe_open(self.path, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
                if shapes != {name: list(tensor.shape) for name, tensor in tensors.items()}:
                    return None
                for name, tensor in tensors.items():
                    tensor.detach().copy_(file.get_tensor(name))
                return json.loads(file.metadata()["progress"])
        except (FileNotFoundError, SafetensorError):
            return None

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self._draft.unlink(missing_ok=True)
