"""A file on disk or in a zip archive, and its bytes, decompressed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from xopen import xopen

from wearout.errors import InputError
from wearout.io.sources.table import POLARS_ERRORS


@dataclass(frozen=True)
class DataFile:
    """A file on disk, a member of a zip archive, or the folder of a Delta table."""

    path: Path
    member: str = ""

    def __str__(self) -> str:
        return str(self.full_path)

    @property
    def full_path(self) -> Path:
        """The path, with an archive taken as a folder."""
        return self.path / self.member

    def matches(self, patterns: Sequence[str]) -> bool:
        """Whether its name fits one of the lower-case glob patterns, in any letter case."""
        return any(map(Path(self.full_path.name.lower() or "_").match, patterns))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The bytes, decompressed. Any failure within the block is reported as this file's."""
        if not self.path.is_file():
            raise InputError(f"{self} is not an ordinary file. Save the log to a file first.")
        with file_errors(self), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member:
                file = stack.enter_context(ZipFile(file).open(self.member))
            else:  # Without its name, xopen goes by the content: browsers unpack a download and keep `.gz`.
                file = stack.enter_context(open(file.fileno(), "rb", closefd=False))
            yield stack.enter_context(xopen(file, "rb", threads=0))

    def magic(self) -> bytes:
        """The first four bytes, which tell Parquet and workbooks from text."""
        with self.open() as stream:
            return stream.read(4)


@contextmanager
def file_errors(file: object) -> Iterator[None]:
    """Report a failure of a decompressor or file parser, each of which has exceptions of its own."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, *POLARS_ERRORS) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None
        cause = str(error).partition("\n")[0]
        raise InputError(f"{file} is cut short or damaged ({cause}). Copy or export it again.") from None
