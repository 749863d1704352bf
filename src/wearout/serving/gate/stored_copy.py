"""A copy of the served model in the store, for a server whose folder was replaced whole while it was down.

A new container image or `rsync --delete` removes the folder's own history. Without this copy, the restarted
server would have nothing to test the new model against, and nothing else to serve.
"""

import io
import tempfile
import zipfile
from hashlib import sha256
from pathlib import Path

import msgspec

from wearout.errors import InputError
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_ranker
from wearout.rankers.manifest import read_manifest
from wearout.serving.reranker import Reranker

_MOST_BYTES = 32 << 20
"""A larger model is not copied, because Redis answers no rank while it takes a value."""
_INDEX = "served-models"
_MOST_FOLDERS = 4


class StoredCopy:
    """The store's copy of the model that was last served from one folder.

    Each folder's path has its own, so that an operator who names another folder gets that folder's model.
    """

    def __init__(self, live: Reranker, folder: Path):
        self._live = live
        self._name = f"served-model/{sha256(bytes(folder)).hexdigest()[:16]}"

    def model_id(self) -> str | None:
        """The id of the copied model; None if the store has no copy."""
        return _decode(self._live.shared_value(_INDEX)).get(self._name)

    def load(self) -> Ranker:
        """Open the copy. Raises `InputError` if it is missing or damaged."""
        archive = self._live.shared_value(self._name) or b""
        with tempfile.TemporaryDirectory(prefix="wearout-") as folder:
            try:
                zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
            except zipfile.BadZipFile:
                raise InputError("The store's copy of it is damaged.") from None
            return load_ranker(folder)

    def save(self, source: Path, model_id: str) -> None:
        """Copy the model in `source`, unless that is done. Only the newest few folders' copies are kept."""
        if self.model_id() == model_id:
            return
        archive = _zipped(source)
        dropped: list[str] = []

        def register(stored: bytes | None) -> bytes:
            index = {name: copied for name, copied in _decode(stored).items() if name != self._name}
            if archive:
                index[self._name] = model_id
            dropped[:] = list(index)[:-_MOST_FOLDERS]
            return msgspec.json.encode({name: index[name] for name in index if name not in dropped})

        self._live.update_shared_value(self._name, lambda _: archive)
        self._live.update_shared_value(_INDEX, register)
        for name in dropped:
            self._live.update_shared_value(name, lambda _: None)


def _zipped(source: Path) -> bytes | None:
    """A model's files as a zip archive; None if they are too large."""
    names = read_manifest(source).checksums
    if sum((source / name).stat().st_size for name in names) > _MOST_BYTES:
        return None
    archive = io.BytesIO()
    # Reproducible container images date their files 1970, which is too early for a strict zip.
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as writer:
        for name in names:
            writer.write(source / name, name)
    return archive.getvalue()


def _decode(stored: bytes | None) -> dict[str, str]:
    """The id of the model in each copy, by the copy's name. The newest comes last."""
    return msgspec.json.decode(stored or b"{}", type=dict[str, str])
