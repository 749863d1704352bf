"""The classes of `wearout` and its commands, which adjust how arguments are parsed and help is shown."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from wearout.errors import InputError


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""  # Or the help would show `<bool>`, as if it took a value.
    return parameters


class CommandGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second value for an option that takes one. By default it would replace the first."""
        args = self._with_history_flags(args)
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise InputError(
                    f"{option.opts[0]} is given {count} times, but takes one value. Give it once."
                )
        return super().parse_args(ctx, args)

    def _with_history_flags(self, args: list[str]) -> list[str]:
        """Let `--history` take every file that follows it, once the command has its own arguments.

        A shell spreads `--history logs/*` into several words, and `rank` would take the rest for candidates.
        """
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        with_value = {flag for option in options if not option.is_flag for flag in option.opts}
        arguments_left, in_history, words = len(self.params) - len(options), False, []
        for before, word in zip(["", *args], args, strict=False):
            if before in with_value or word.startswith("-"):
                in_history = before == "--history"
            elif in_history and arguments_left <= 0:
                words.append("--history")
            else:
                arguments_left -= 1
            words.append(word)
        return words
