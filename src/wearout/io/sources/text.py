"""Text files, compressed or not, as chunks of whole lines."""

import io
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import IO

import polars as pl

from wearout.errors import InputError
from wearout.io.sources.encoding import find_encoding
from wearout.io.sources.files import DataFile

CHUNK_CHARACTERS = 16 << 20
LONGEST_LINE = 64 << 20
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class TextFile:
    name: str
    open_bytes: Callable[[], AbstractContextManager[IO[bytes]]]
    encoding: str

    @classmethod
    def open(cls, file: DataFile, encoding: str | None) -> "TextFile":
        """`file` in the given encoding, or else in the one that its bytes show."""
        if encoding is None:
            with file.open() as stream:
                encoding = find_encoding(str(file), iter(lambda: stream.read(_BLOCK_BYTES), b""))
        return cls(str(file), file.open, encoding)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.encoding.lower().startswith("utf"):
            return ()
        return (f"{self.name} is read as {self.encoding}; --encoding names another.",)

    def head(self, count: int) -> list[str]:
        """The first lines; fewer if they take over a million characters."""
        with closing(self.chunks(characters=1 << 20)) as chunks:
            return next(chunks, "").removesuffix("\n").split("\n", count)[:count]

    def chunks(self, skip_lines: int = 0, characters: int | None = None) -> Generator[str, None, None]:
        """The text, about `characters` at a time and in whole lines. Every line ending reads as a newline."""
        with self.open_bytes() as stream, io.TextIOWrapper(stream, self.encoding) as text:
            try:
                for _ in range(skip_lines):
                    text.readline()
                while chunk := text.read(characters or CHUNK_CHARACTERS):
                    chunk += text.readline(LONGEST_LINE + 1)
                    last_line = chunk[chunk.rfind("\n", 0, -1) + 1 :].removesuffix("\n")
                    if len(last_line) > LONGEST_LINE:
                        raise InputError(
                            f"{self.name} has a line of over {LONGEST_LINE:,} characters. Split it."
                        )
                    yield chunk.lstrip("\ufeff")
            except UnicodeError as error:
                raise InputError(
                    f"{self.name} is not {self.encoding} text ({error}). Name its --encoding, as in cp1252."
                ) from None


def split_lines(text: bytes) -> pl.Series:
    # The leading newline keeps Polars from taking text that starts with `x^` for a zlib stream.
    return pl.read_lines(b"\n" + text).to_series()[1:]


def join_lines(lines: pl.Series) -> bytes:
    return (lines.str.join("\n").item() + "\n").encode() if len(lines) else b""
