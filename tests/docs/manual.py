"""The README and the pages, as the tests read them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from wearout.cli import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "examples/README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(<!-- parsed only -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    runs: bool
    place: str


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", text(page))


def blocks(page):
    whole = text(page)
    for fence in FENCE.finditer(whole):
        line = whole.count("\n", 0, fence.start()) + 1
        language = fence[2] or ("sh" if "wearout " in fence[3] else "text")
        yield Block(language, fence[3], not fence[1], f"{page}:{line}")


def commands(code):
    """The words of each command in a shell block. One goes on after a backslash or within quotes."""
    pending = ""
    for line in code.replace("\\\n", " ").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            yield words
    assert not pending, f"a quote is left open: {pending}"


def wearout_arguments(words):
    """What a command passes to wearout, also behind a variable or a launcher such as torchrun; else None."""
    for at, word in enumerate(words):
        if Path(word).name == "wearout" and (at == 0 or set(words[at + 1 : at + 2]) & {*COMMANDS}):
            return words[at + 1 :]
    return None
