"""The argument parser."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from marlkit.core.errors import MarlkitError, unknown_name

_NUMBERS = re.compile(r"[-+]?\.?\d[\d.,_eE+-]*")

_VECTOR_SYNTAX = re.compile(r"[][(){}=:;]")
SIGMA_HELP = "Several values are separate runs, each with one σ on every feature"


class Parser(argparse.ArgumentParser):
    """Makes each mistake one line, and can pass flags that it does not know on to an algorithm."""

    def __init__(self, **settings: Any) -> None:
        self._flags: list[str] = []
        self._list_flags: list[str] = []
        self._passes_on = False
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self._flags += [name for name in action.option_strings if name.startswith("--")]
        return action

    def has_flag(self, flag: str) -> bool:
        return flag in self._flags

    def add_sigmas(self, meaning: str) -> None:
        """--sigma, which rejects values that look like one σ for each feature."""
        self.add_numbers("--sigma", f"{meaning}. {SIGMA_HELP}", _ExtendSigmas)

    def add_numbers(
        self, flag: str, meaning: str, action: str | type[argparse.Action] = "extend"
    ) -> None:
        """A flag that takes numbers between spaces or commas, and that a positional may follow."""
        self._list_flags.append(flag)
        self.add_argument(flag, action=action, type=_split, metavar="X [X ...]", help=meaning)

    def accept_algorithm_options(self) -> None:
        """Other flags go into `options`, where the algorithm checks them."""
        self._passes_on = True
        self.set_defaults(options={})
        self.epilog = (
            "Every option of the algorithm is a flag too, such as --lr 0.001 or --net gru. "
            "`marlkit list ALGORITHM` shows them."
        )

    def parse_command(self, words: Sequence[str]) -> argparse.Namespace:
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in (*self._flags, "--"):
                if not self._passes_on:
                    raise unknown_name("option", flag, self._flags)
                self.add_argument(flag, action=StoreOption, nargs="?", const="true")
        return self.parse_intermixed_args(self._with_lists_joined(words))

    def _with_lists_joined(self, words: Sequence[str]) -> list[str]:
        joined: list[str] = []
        for word in words:
            flag, equals, _ = joined[-1].partition("=") if joined else ("", "", "")
            # argparse alone would take -1e3 for a flag.
            is_value = flag in self._flags and not equals and word.startswith("-")
            if (is_value or flag in self._list_flags) and _NUMBERS.fullmatch(word):
                joined[-1] += ("," if equals else "=") + word
            else:
                joined.append(word)
        return joined

    def error(self, message: str) -> NoReturn:
        raise MarlkitError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _split(numbers: str) -> list[str]:
    return re.split(r"[,\s]+", numbers.strip(", "))


class _ExtendSigmas(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        namespace.sigma = texts = [*(namespace.sigma or []), *values]
        numbers = []
        for text in texts:
            # Text that is no number is reported when the value is checked.
            with suppress(ValueError):
                numbers.append(float(text))
        causes = {
            "the syntax of a list or a mapping": any(map(_VECTOR_SYNTAX.search, texts)),
            "a repeated value": len(set(numbers)) < len(numbers),
            "a zero": len(texts) > 1 and 0 in numbers,
        }
        for cause in filter(causes.get, causes):
            raise MarlkitError(
                f"--sigma {','.join(texts)[:200]} has {cause}, but a σ for each feature or agent "
                f"is not supported. {SIGMA_HELP}: pass distinct positive numbers."
            )


class StoreOption(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        namespace.options = namespace.options | {self.dest: values}
