"""How each command reads its words."""

from typing import Any

from typer.core import TyperCommand, TyperOption


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""  # Or the help would show `<bool>`, as if it took a value.
        return parameters

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets `--history` take every file that follows it, once the command has its own arguments.

        A shell spreads `--history logs/*` into several words, and `rank` would take the rest for candidates.
        """
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        with_value = {flag for option in options if not option.is_flag for flag in option.opts}
        lacking, in_history, words = len(self.params) - len(options), False, []
        for before, word in zip(["", *args], args, strict=False):
            if before in with_value or word.startswith("-"):
                in_history = before == "--history"
            elif in_history and lacking <= 0:
                words.append("--history")
            else:
                lacking -= 1
            words.append(word)
        return super().parse_args(ctx, words)
