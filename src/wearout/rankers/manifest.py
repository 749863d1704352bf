"""A saved model's manifest: the JSON file that describes the model and checksums its other files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from wearout.errors import InputError
from wearout.runtime.outputs import complete_version

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


class Manifest(BaseModel):
    """The content of `manifest.json`. Format 1 lacks the fields that have a default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int
    wearout_version: str
    model: str
    settings: dict[str, Any]
    inputs: list[str]
    """The optional columns that the model was trained with."""
    trained_until: int | None = None
    """The time of the newest event in the training log, in microseconds since 1970."""
    similar_threshold: float | None = None
    """The least cosine similarity of near-duplicates, if the model counts them."""
    notes: list[str] = []
    """What a user should know about the training, such as that a time limit cut it short."""
    state: dict[str, Any]
    """What the ranker learned, other than its files. For trees, this includes the order of the features."""
    checksums: dict[str, str]
    """The SHA-256 of each file. The entry for the manifest itself covers the fields above."""

    def own_checksum(self) -> str:
        """The SHA-256 of the fields that the file has, other than `checksums`."""
        content = json.dumps(self.model_dump(exclude={"checksums"}, exclude_unset=True), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()


def write_manifest(folder: Path, **fields: Any) -> None:
    """Write the manifest for the files that are in `folder`. `fields` are those of `Manifest`."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    checksums = {file.relative_to(folder).as_posix(): _checksum(file) for file in files}
    manifest = Manifest(format_version=FORMAT_VERSION, checksums=checksums, **fields)
    manifest.checksums[MANIFEST] = manifest.own_checksum()
    content = manifest.model_dump_json(exclude_unset=True, indent=1)
    (folder / MANIFEST).write_text(content + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """Read a folder's manifest, and verify every file that it lists.

    Raises:
        InputError: The model has a newer format.
        ValueError: The manifest is not valid, or a file is missing or changed.
    """
    document = json.loads((folder / MANIFEST).read_bytes(), parse_constant=int)  # `int` refuses NaN.
    found = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise InputError(
            f"The model in {folder} has format version {found}, and this wearout reads up to "
            f"{FORMAT_VERSION}. Upgrade wearout."
        )
    manifest = Manifest.model_validate(document)
    if manifest.checksums.get(MANIFEST) != manifest.own_checksum():
        raise ValueError(f"{MANIFEST} was changed")
    for name, expected in manifest.checksums.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
            raise ValueError(f"{name} is missing")
        if name != MANIFEST and _checksum(folder / name) != expected:
            raise ValueError(f"{name} fails its checksum")
    return manifest


def model_folder(path: str | Path) -> Path:
    """The folder that holds the model: `path`, or `path/model` in the output of `wearout run`."""
    given = Path(path).expanduser()
    for folder in (given, given / "model"):
        if (complete_version(folder) / MANIFEST).is_file():
            return folder
    raise InputError(f"{path} is not a saved model: it has no {MANIFEST}. 'wearout train' writes one.")


def model_id(folder: Path) -> str | None:
    """The first 12 hexadecimal digits of the manifest's SHA-256; None if the folder has no manifest."""
    try:
        return _checksum(complete_version(folder) / MANIFEST)[:12]
    except OSError:
        return None


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
