"""The encoding of a text file: chardet's answer if it is clear, and otherwise a request for `--encoding`."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import chardet
import polars as pl

from wearout.errors import InputError
from wearout.io.sources.table import quoted

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = "cp1252"
_USUAL = (*(f"cp{page}" for page in range(1250, 1257)), "cp932", "cp949", "gb18030")
_RARE = {"iso8859-2": 0.5} | dict.fromkeys(
    ("mac-roman", "cp850", "cp1257", "koi8-r", "cp874", "big5hkscs", "euc_jis_2004"), 0.35
)
"""Never chosen. They compete, with these weights, so that such a file is refused rather than misread."""
_WESTERN_LEAD, _OTHER_LEAD = 1.05, 2.0
"""The factor by which a reading's score must exceed that of every different reading."""
_FEWEST_WORDS, _MOST_WORDS = 5, 5000
"""With fewer than the fewest, chardet often prefers another code page for Italian or Catalan."""

_WORD_BREAKS = bytes.maketrans(bytes(range(0x40)), b" " * 0x40)
_LONE_SYMBOLS = set("€ £ • \u2013 — … © ® °".encode(_WESTERN).split()) | {b"\xa0"}
_OTHER_SCRIPT = r"[\p{Cyrillic}\p{Greek}\p{Hebrew}\p{Arabic}\p{Thai}\p{Han}\p{Hangul}]"
_GARBLED = (
    rf"[a-z]{_OTHER_SCRIPT}|{_OTHER_SCRIPT}[a-z]"  # Two scripts in one word.
    r"|\p{Ll}[\p{Lu}--A-Z]|\p{L}[\p{Lu}--A-Z]\p{Ll}"  # An accented capital inside a word.
    r"|[[\p{S}\p{No}§¶†‡‰]--[\x00-\x7f\xb4]]\p{Ll}|\p{L}[¿¡º„\u201a]\p{L}"  # A sign in place of a letter.
    r"|[À-ž]{4}|[\u02c6\u02dc]|ŕ$"  # A run of accented letters, a bare accent, or a final à read as cp1250.
)


class _Reading(NamedTuple):
    encoding: str
    score: float
    words: list[str]


def find_encoding(name: str, blocks: Iterator[bytes]) -> str:
    """The encoding of the file `name`, whose bytes come in `blocks`. ASCII stretches are no evidence."""
    telling = (block for block in blocks if not block.isascii() or b"\0" in block)
    if (first := next(telling, None)) is None:
        return "utf-8"
    guess = chardet.detect(first, max_bytes=len(first), include_encodings=_UNICODE, no_match_encoding=None)
    if guess["encoding"]:
        return guess["encoding"].replace("ascii", "utf-8")
    if b"\0" in first:
        raise InputError(
            f"{name} is not text. Save it as CSV, JSON Lines or Parquet, or name its --encoding."
        )
    words: set[bytes] = set()
    for block in chain([first], telling):
        words.update(word for word in set(block.translate(_WORD_BREAKS).split()) if not word.isascii())
        if len(words) > _MOST_WORDS:
            break
    words -= _LONE_SYMBOLS
    return _code_page(name, sorted(words)) if words else _WESTERN


def _code_page(name: str, words: list[bytes]) -> str:
    """The code page in which the file's distinct non-ASCII `words` clearly read best."""
    readings = sorted(_readings(b" " + b" ".join(words) + b" "), key=lambda reading: -reading.score)
    western = next((reading for reading in readings if reading.encoding == _WESTERN), None)

    def leads(reading: _Reading, factor: float) -> bool:
        return all(reading.score > factor * other.score for other in readings if other.words != reading.words)

    if western and leads(western, _WESTERN_LEAD):
        return _WESTERN
    enough_words = western is None or len(words) >= _FEWEST_WORDS
    if readings and readings[0].encoding in _USUAL and leads(readings[0], _OTHER_LEAD) and enough_words:
        return readings[0].encoding
    choices = [f"{each.encoding} gives {quoted(' '.join(each.words))}" for each in readings[:3]]
    raise InputError(
        f"{name} is not UTF-8, and its words do not show which encoding it has. Name it with --encoding, or "
        f"save the file as UTF-8. {'; '.join(choices)}"
    )


def _readings(sample: bytes) -> Iterator[_Reading]:
    """chardet's candidates, unless they give a control character or garble over a fifth of the words."""
    for guess in chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=(*_USUAL, *_RARE), compat_names=False
    ):
        if encoding := guess["encoding"]:
            words = pl.Series(sample.decode(encoding, "replace").strip(" ").split(" "))
            if (
                words.str.contains(_GARBLED).sum() <= len(words) / 5
                and not words.str.contains(r"[\x80-\x9f]").any()
            ):
                yield _Reading(encoding, guess["confidence"] * _RARE.get(encoding, 1), words.to_list())
