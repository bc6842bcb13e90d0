"""Options that take several values, as in `--m 1 16 64`. Typer's take one each time."""

import os
import re
from typing import Any

from typer.core import TyperCommand

_NUMBER_LISTS = ("--m", "--tp-sizes", "--ep-sizes", "--users")
_NAME_LISTS = ("--models",)
# What the engines call them. Typer's guess by spelling would offer --gpu for --tp.
_ENGINE_NAMES = {
    "--tp-sizes": ("--tp", "-tp", "--tp-size", "--tensor-parallel-size"),
    "--ep-sizes": ("--ep", "--ep-size", "--expert-parallel-size", "--enable-expert-parallel"),
}
_ANOTHER_GPU = "For a GPU that you do not have, use `narrowbench estimate MODEL --on GPU`."


class ListOptionsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {name for parameter in self.params for name in parameter.opts}
        for typed in (argument.partition("=")[0] for argument in args):
            if typed == "--on" and typed not in known:
                ctx.fail(f"No such option: --on. {_ANOTHER_GPU}")
            for own, theirs in _ENGINE_NAMES.items():
                if typed in theirs and own in known:
                    ctx.fail(f"No such option: {typed}. Here it is {own} N.")
        return super().parse_args(ctx, _repeat_options(args))


def _repeat_options(arguments: list[str]) -> list[str]:
    """Give each value its own option. Commas separate values too, except in a path."""
    repeated: list[str] = []
    option = None
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if name in (*_NUMBER_LISTS, *_NAME_LISTS):
            option = name
            repeated += _each(option, value) if equals else [option]
        elif option and repeated[-1] == option and not argument.startswith("--"):
            repeated[-1:] = _each(option, argument)
        elif option and _continues(option, argument):
            repeated += _each(option, argument)
        else:
            option = None
            repeated.append(argument)
    return repeated


def _each(option: str, text: str) -> list[str]:
    if option in _NAME_LISTS and os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return [f"{option}={text}"]
    return [f"{option}={value}" for value in re.findall(r"[^,\s]+", text) or [""]]


def _continues(option: str, argument: str) -> bool:
    """Tell whether an argument goes on with a list, which ends at an option or an environment."""
    if option in _NUMBER_LISTS:
        return bool(re.match(r"-?\d", argument))
    from narrowbench.matrix.catalog.environments.vendors import load_matrix

    # A further version may be in the user's own matrix, which is not known yet.
    vendors = "|".join(map(re.escape, load_matrix().vendors))
    is_environment = re.fullmatch(rf"({vendors})(-\d[\w.-]*)?(\+.*)?", argument)
    return not (argument.startswith("-") or is_environment)
