"""`PolicyFile`: following the edits of a policy file while serving."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wearout.errors import InputError
from wearout.policies.policy import Policy
from wearout.runtime.progress import notes

_SETTLING_SECONDS = 0.3
"""An edit is taken once the file has been left alone this long. A half-written file may be a valid policy."""


@dataclass(frozen=True)
class PolicyFile:
    """The path of a policy file, and the shorthand, such as `--cap`, that is added to whatever it holds."""

    path: Path
    shorthand: Policy = field(default_factory=Policy)

    def load(self) -> Policy:
        return self.shorthand.with_file(self.path)


class PolicyWatcher:
    """Notices when a policy file has changed. It is safe to share between threads.

    Attributes:
        first: The policy that the file held at the start.
        refusal: Why the policy that is now in the file is not the one in use; None if it is.
    """

    def __init__(self, file: PolicyFile):
        self._file = PolicyFile(file.path.expanduser().absolute(), file.shorthand)
        self._tried = self._seen = self._version()
        self._seen_at, self._looking = time.monotonic(), threading.Lock()
        self.first = file.load()
        self.refusal: str | None = None

    def look(self, use: Callable[[Policy], None]) -> None:
        """If the file has been edited, pass its policy to `use`, which refuses it by raising `InputError`."""
        if self._version() == self._tried or not self._looking.acquire(blocking=False):
            return
        try:
            self._take_if_settled(use)
        finally:
            self._looking.release()

    def _take_if_settled(self, use: Callable[[Policy], None]) -> None:
        version = self._version()
        if version != self._seen:
            self._seen, self._seen_at = version, time.monotonic()
        # The file's own time serves a caller who looks seldom. Ours serves when the file's clock is ahead.
        quiet = max(time.monotonic() - self._seen_at, time.time() - version[-1] / 1e9 if version else 0)
        if quiet < _SETTLING_SECONDS:
            return
        try:
            policy = self._file.load()
            if self._version() != version:
                return
            use(policy)
        except InputError as error:
            self.refusal = str(error)
            notes.warning("The edited policy was refused, and the earlier rules stay. %s", error)
        else:
            self.refusal = None
            notes.info("Now applying the edited policy %s.", self._file.path)
        self._tried = version

    def _version(self) -> tuple[int, ...]:
        """What changes with every edit, ending with the time of the last; empty if there is no file."""
        try:
            status = self._file.path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
