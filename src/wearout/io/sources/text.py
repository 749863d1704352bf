"""Text files, compressed or not, as batches of lines."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import chardet
import polars as pl

from wearout.errors import InputError

CHUNK_CHARACTERS = 16 << 20
LONGEST_LINE = 64 << 20
_SAMPLE_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030",
)  # fmt: skip
"""What exports are saved in. Left open, the guess takes a few Western accents for some rare code page."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None) -> "TextFile":
        if encoding is None:
            with _bytes(path) as stream:
                sample = stream.read(_SAMPLE_BYTES)
            guess = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
            encoding = (
                "utf-8" if guess["encoding"] == "ascii" else guess["encoding"]
            )  # Accents may come later.
        if encoding is None:
            raise InputError(
                f"{path} is not text. Save it as CSV, JSON Lines or Parquet, or name its --encoding."
            )
        return cls(path, encoding)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.encoding.lower().startswith("utf"):
            return ()
        return (f"{self.path} is read as {self.encoding}; --encoding names another.",)

    @contextmanager
    def stream(self) -> Iterator[IO[str]]:
        """The text, with any line ending read as a newline."""
        try:
            with _bytes(self.path) as stream, io.TextIOWrapper(stream, self.encoding) as text:
                yield text
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not {self.encoding} text ({error}). Name its --encoding, as in cp1252."
            ) from None

    def head(self, count: int) -> list[str]:
        """The first lines; fewer if they are very long."""
        lines, size = list[str](), 0
        with self.stream() as stream:
            while len(lines) < count and size < LONGEST_LINE and (line := self.read_line(stream)):
                lines.append(line.strip("\ufeff\n"))
                size += len(line)
        return lines

    def read_line(self, stream: IO[str], begun: int = 0) -> str:
        """The rest of a line, of which `begun` characters have been read."""
        line = stream.readline(LONGEST_LINE + 1 - begun)
        if begun + len(line) - line.endswith("\n") > LONGEST_LINE:
            raise InputError(
                f"{self.path} has a line of over {LONGEST_LINE:,} characters. Put one row on a line."
            )
        return line

    def read_chunk(self, stream: IO[str]) -> str:
        """The next few megabytes, in whole lines. Empty at the end."""
        text = stream.read(CHUNK_CHARACTERS)
        return (text + self.read_line(stream, len(text) - text.rfind("\n") - 1)).lstrip("\ufeff")


def split_lines(text: bytes) -> pl.Series:
    # The leading newline keeps Polars from taking text that starts with `x^` for a zlib stream.
    return pl.read_lines(b"\n" + text).to_series()[1:]


def joined(lines: pl.Series) -> bytes:
    return (lines.str.join("\n").item() + "\n").encode()


@contextmanager
def _bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            opener = next(
                (opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None
            )
            yield file if opener is None else opener(file)
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
