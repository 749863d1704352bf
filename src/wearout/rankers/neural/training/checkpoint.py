"""What a killed fit needs to go on as if nothing had happened."""

import json
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from wearout.runtime.outputs import check_file

SECONDS = 60
"""Between checkpoints within an epoch, if saving one takes no more than `_QUICK_SAVE_SECONDS` seconds."""
_QUICK_SAVE_SECONDS = 3


class Checkpoint:
    """One file, named after the data, settings and seed, so that no other fit can take it up."""

    def __init__(self, folder: str, fingerprint: str):
        self.path = check_file(Path(folder) / f"network-{fingerprint}.safetensors")
        self._draft = self.path.with_suffix(".draft")  # A fixed name: what a kill leaves is written over.
        self._next = time.monotonic() + SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        started = time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        stored = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        save_file(stored, self._draft, {"position": json.dumps(position)})
        self._draft.replace(self.path)
        now = time.monotonic()
        self._next = now + SECONDS * max((now - started) / _QUICK_SAVE_SECONDS, 1)

    def restore(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Fill `tensors` and return the position. Returns None, and changes nothing, without a sound file."""
        try:
            with safe_open(self.path, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
                if shapes != {name: list(tensor.shape) for name, tensor in tensors.items()}:
                    return None
                for name, tensor in tensors.items():
                    tensor.detach().copy_(file.get_tensor(name))
                return json.loads(file.metadata()["position"])
        except (FileNotFoundError, SafetensorError):
            return None

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self._draft.unlink(missing_ok=True)
