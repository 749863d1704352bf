"""Showing a group of options as keywords in `help()`, for a function that takes them as `**keywords`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def documents_keywords(*groups: Any) -> Callable[[Function], Function]:
    """A decorator that lists each field of some option dataclasses in a function's signature and docstring.

    The function itself is unchanged, and still receives the fields in its `**keywords`. For editors and type
    checkers, annotate that parameter with a TypedDict, as in `**reading: Unpack[ReadKeywords]`.

    Args:
        *groups: Dataclasses whose fields were declared with `runtime.options.option`.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        lines = []
        for group in groups:
            defaults = group()
            for field in fields(group):
                if field.name not in signature.parameters:
                    default = getattr(defaults, field.name)
                    keyword = inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default)
                    parameters.append(keyword.replace(annotation=field.type))
                    lines.append(f"{field.name}: {field.metadata['help'].removesuffix(' Repeatable.')}")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        section = "\n\nKeyword Args:\n" + textwrap.indent("\n".join(lines), "    ")
        before, *after = re.split(r"(?=\n\n(?:Returns|Raises):\n)", inspect.getdoc(function) or "")
        function.__doc__ = "".join([before, section, *after])
        return function

    return decorate
