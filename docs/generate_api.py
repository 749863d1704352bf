"""Write docs/api.md from the docstrings of the public names: `python docs/generate_api.py`."""

import inspect
import re
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path

import wearout
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions

PAGE = Path(__file__).with_name("api.md")
SHARED_KEYWORDS = {"Reading keywords": ReadOptions, "Resource keywords": Resources}
"""Many functions take these, so the page lists them once."""

INTRODUCTION = """\
# Python reference

Every name here is an attribute of `wearout`. [Extending](extending.md) has the names for plug-ins. This page
is generated from the docstrings by `docs/generate_api.py`."""


def reference():
    parts = [INTRODUCTION]
    for name in wearout.__all__:
        value = getattr(wearout, name)
        if callable(value):
            parts += describe(name, value, "##")
        if inspect.isclass(value):
            for member_name, member in public_members(value):
                parts += describe(f"{name}.{member_name}", member, "###")
    for title, group in SHARED_KEYWORDS.items():
        parts += [f"## {title}", "\n".join(f"- `{f.name}`: {f.metadata['help']}" for f in fields(group))]
    return "\n\n".join(parts) + "\n"


def public_members(owner):
    """The methods and properties that have a docstring, by name."""
    members = {}
    for name, member in vars(owner).items():
        is_documented_kind = isinstance(member, property | cached_property | classmethod | staticmethod)
        if not name.startswith("_") and (is_documented_kind or inspect.isfunction(member)):
            members[name] = getattr(owner, name)
    return [(name, member) for name, member in sorted(members.items()) if member.__doc__]


def describe(name, value, heading):
    """The heading, the call and the docstring of one name, as paragraphs of Markdown."""
    parts, omitted, groups = [f"{heading} {name}"], set(), []
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        parameters = dict(inspect.signature(value).parameters)
        parameters.pop("self", None)
        for title, group in SHARED_KEYWORDS.items():
            keywords = {field.name for field in fields(group)}
            if keywords <= parameters.keys():
                omitted |= {key for key in keywords if parameters[key].kind == inspect.Parameter.KEYWORD_ONLY}
                groups.append(f"[{title.lower()}](#{title.lower().replace(' ', '-')})")
        shown = [without_type(each) for each in parameters.values() if each.name not in omitted]
        if not is_dataclass(value) or "Args:" in value.__doc__:
            parts.append(f"```text\n{name}{inspect.Signature(shown)}\n```")
    parts += [as_markdown(section, omitted) for section in inspect.cleandoc(value.__doc__).split("\n\n")]
    if groups:
        parts.append(f"It also takes the {' and the '.join(groups)}.")
    return [part for part in parts if part]


def without_type(parameter):
    return parameter.replace(annotation=inspect.Parameter.empty)


def as_markdown(section, omitted):
    """One paragraph of a Google-style docstring."""
    title, _, body = section.partition(":\n")
    if title in ("Returns", "Raises"):
        return f"**{title}** {' '.join(body.split())}"
    if title in ("Args", "Keyword Args", "Attributes"):
        entries = (entry.strip().split(": ", 1) for entry in re.split(r"\n(?=    \S)", body))
        return "\n".join(
            f"- `{key}`: {' '.join(text.split())}" for key, text in entries if key not in omitted
        )
    return section


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
