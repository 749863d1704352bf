"""The service's settings, and the checks that refuse unsafe ones."""

import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy
from wearout.policies.policy_file import PolicyFile
from wearout.serving.arms.arm import ServedArm

TOKEN_VARIABLE = "WEAROUT_TOKEN"
_SHORTEST_TOKEN = 8


@dataclass(frozen=True)
class ServerSettings:
    """The options of `wearout serve`. The store's URL and the token are secrets, so `repr` hides them."""

    model: str
    store: str = field(repr=False)
    policy: Policy | PolicyFile = field(default_factory=Policy)
    reading: ReadOptions = field(default_factory=ReadOptions)
    keep_days: float | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    token: str | None = field(default=None, repr=False)
    arms: Sequence[ServedArm] = ()
    """If there are any, they are served in place of `model` and `policy`."""
    experiment: str = ""
    memory: str | None = None
    """What loading the history may use."""
    spill_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"Other machines could reach {self.host or 'every address'}, so it needs a bearer token. "
                f"Set {TOKEN_VARIABLE} or --token-file, or leave --host out."
            )
        if self.token is not None and not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", self.token):
            raise InputError(
                f"The token must be {_SHORTEST_TOKEN} or more ASCII characters without spaces. "
                "'openssl rand -hex 32' makes a good one."
            )
        if self.workers > 1 and self.store == ":memory:":
            raise InputError("Workers cannot share a store in memory. Name a file or a Redis URL.")


def read_token(file: Path | None) -> str | None:
    """The bearer token from a file or, without one, from the environment."""
    if file is None:
        return os.environ.get(TOKEN_VARIABLE, "").strip() or None
    try:
        return file.expanduser().read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(f"Cannot read the token in {file}: {error.strerror}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
