"""The encoding of a text file: chardet's answer if it is clear, and otherwise a request for `--encoding`."""

import re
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
_RARE = ("iso8859-2", "mac-roman", "cp850", "cp866", "cp1257", "koi8-r", "cp874", "big5hkscs", "euc_jis_2004")
"""Never chosen. They compete, at half their score, so that such a file is refused rather than misread."""
_FEW_WORDS, _MOST_WORDS = 5, 5000

_SPACE_BESIDE_DIGIT = re.compile(rb"(?<=[0-9])\xa0|\xa0(?=[0-9])")
"""A no-break space, as in `1 000` or `5 km`. It is no letter, and so no evidence."""
_WORD_BREAKS = bytes.maketrans(bytes(range(0x40)), b" " * 0x40)
_LONE_SYMBOLS = set("€ £ • \u2013 — … © ® °".encode(_WESTERN).split()) | {b"\xa0"}
_OTHER_SCRIPT = r"[\p{Cyrillic}\p{Greek}\p{Hebrew}\p{Arabic}\p{Thai}\p{Han}]"
"""Not Hangul, whose endings are often joined to a Latin word."""
_GARBLED = (
    rf"[a-z]{_OTHER_SCRIPT}|{_OTHER_SCRIPT}[a-z]"  # Two scripts in one word.
    r"|\p{Ll}[\p{Lu}--A-Z]|\p{L}[\p{Lu}--A-Z]\p{Ll}"  # An accented capital inside a word.
    r"|[[\p{S}\p{No}§¶†‡‰]--[\x00-\x7f\xb4]]\p{Ll}|\p{L}[¿¡º„”\u201a\u2039]\p{L}"  # A sign for a letter.
    r"|[À-ž]{4}|[ƒ\u02c6\u02dc]|ŕ$"  # A run of accented letters, a bare accent, or a final à read as cp1250.
)


class _Reading(NamedTuple):
    encoding: str
    score: float
    words: list[str]
    is_garbled: bool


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
        pieces = _SPACE_BESIDE_DIGIT.sub(b" ", block).translate(_WORD_BREAKS).split()
        words.update(word for word in set(pieces) if not word.isascii())
        if len(words) > _MOST_WORDS:
            break
    words -= _LONE_SYMBOLS
    return _code_page(name, sorted(words)) if words else _WESTERN


def _code_page(name: str, words: list[bytes]) -> str:
    """The code page in which the file's distinct non-ASCII `words` clearly read best."""
    ranked = sorted(_readings(words), key=lambda reading: -reading.score)
    readings = [reading for reading in ranked if not reading.is_garbled]
    western = next((reading for reading in readings if reading.encoding == _WESTERN), None)

    def leads(reading: _Reading, factor: float) -> bool:
        return all(reading.score > factor * other.score for other in readings if other.words != reading.words)

    if western and leads(western, _western_lead(western.words)):
        return _WESTERN
    # On a few words, chardet often prefers another code page for Italian or Catalan.
    enough_words = western is None or len(words) >= _FEW_WORDS
    best = ranked[0] if ranked and not ranked[0].is_garbled else None
    if best and best.encoding in _USUAL and leads(best, 2) and enough_words:
        return best.encoding
    choices = [f"{each.encoding} gives {quoted(' '.join(each.words))}" for each in readings[:3]]
    raise InputError(
        f"{name} is not UTF-8, and its words do not show which encoding it has. Name it with --encoding, or "
        f"save the file as UTF-8. {'; '.join(choices)}"
    )


def _western_lead(words: list[str]) -> float:
    """The factor by which Windows-1252 must outscore every different reading, if it gives these `words`."""
    if sum(bool(re.search("(?i)[ðþ]", word)) for word in words) > len(words) / 5:
        return 2  # Turkish and Baltic letters pass for these Icelandic ones.
    # chardet scores one language at a time, and so underrates a list of names from several.
    return 1.05 if len(words) < _FEW_WORDS else 0.7


def _readings(words: list[bytes]) -> Iterator[_Reading]:
    """chardet's candidates. One is garbled if it gives a control character or spoils a fifth of the words."""
    sample = b" " + b" ".join(words) + b" "
    for guess in chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=(*_USUAL, *_RARE), compat_names=False
    ):
        if encoding := guess["encoding"]:
            texts = pl.Series(sample.decode(encoding, "replace").strip(" ").split(" "))
            is_spoilt = texts.str.contains(_GARBLED).sum() >= len(texts) / 5
            score = guess["confidence"] / 2 if encoding in _RARE else guess["confidence"]
            yield _Reading(
                encoding, score, texts.to_list(), is_spoilt or texts.str.contains(r"[\x80-\x9f]").any()
            )
