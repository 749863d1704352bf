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
from wearout.rankers.bundle import load_ranker, write_ranker
from wearout.serving.reranker import Reranker

MOST_BYTES = 32 << 20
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

    def save(self, ranker: Ranker, model_id: str) -> None:
        """Replace the copy, unless it is this model's. Only the newest few folders' copies are kept."""
        if self.model_id() == model_id:
            return
        archive = _zipped(ranker)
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


def _zipped(ranker: Ranker) -> bytes | None:
    """The model's files as a zip archive; None if they are too large."""
    with tempfile.TemporaryDirectory(prefix="wearout-") as folder:
        write_ranker(ranker, Path(folder))
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        if sum(path.stat().st_size for path in files) > MOST_BYTES:
            return None
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as writer:
            for path in files:
                writer.write(path, path.relative_to(folder))
    return archive.getvalue()


def _decode(stored: bytes | None) -> dict[str, str]:
    """The id of the model in each copy, by the copy's name. The newest comes last."""
    return msgspec.json.decode(stored or b"{}", type=dict[str, str])
