"""The errors that a user can put right."""

import shlex
import sys
from importlib.util import find_spec

NEURAL_MODULES = ("torch", "onnx", "onnxruntime", "safetensors")
"""What the 'neural' extra installs."""


class InputError(ValueError):
    """A file, table, option or setting cannot be used. The message names the cause and the way out."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless the `modules` that the optional `extra` installs are there."""
    if any(find_spec(module) is None for module in modules):
        # This very interpreter's pip, which finds wearout installed and adds only what the extra needs.
        install = f'{shlex.quote(sys.executable)} -m pip install "wearout[{extra}]"'
        raise InputError(f"{purpose} needs the '{extra}' extra. Run: {install}")
