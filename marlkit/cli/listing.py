"""List the algorithms and environments, or one algorithm's options."""

import textwrap
from argparse import Namespace

from marlkit.cli.parsing import Parser, flag_for
from marlkit.cli.shared import Output
from marlkit.core.errors import MarlkitError
from marlkit.core.registry import (
    ALGORITHMS,
    environment_names,
    load_plugin,
    name_clashes,
    plugin_names,
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", nargs="?", help="show its options")


def run(arguments: Namespace) -> Output:
    return _options(arguments.algorithm) if arguments.algorithm else _plugins()


def _plugins() -> Output:
    algorithms, errors = _algorithm_names()
    environments, more_errors = environment_names()
    errors += more_errors + name_clashes()
    wrap = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False).fill
    lists = {"algorithms": algorithms, "environments": environments}
    sections = [f"{kind.title()}\n{wrap(', '.join(names))}" for kind, names in lists.items()]
    if errors:
        sections.append("\n".join(["Errors", *map(wrap, errors)]))
    return Output(lists | {"errors": errors}, "\n\n".join(sections))


def _algorithm_names() -> tuple[list[str], list[str]]:
    """The algorithms that load, and the errors of the others."""
    from marlkit.core.algorithm import Algorithm

    names, errors = [], []
    for name in plugin_names(ALGORITHMS):
        try:
            found = load_plugin(ALGORITHMS, name)
            if not (isinstance(found, type) and issubclass(found, Algorithm)):
                raise MarlkitError(f"The plugin {name!r} is not a subclass of marlkit.Algorithm.")
            names.append(name)
        except MarlkitError as error:
            errors.append(str(error))
    return names, errors


def _options(name: str) -> Output:
    from marlkit.learning.options import describe_options
    from marlkit.reports.tables import markdown_table

    groups = describe_options(name)
    tables = [
        f"Options of {title}\n\n"
        + markdown_table(
            ["Flag", "Default", "Meaning"],
            [(flag_for(k), o["default"], o["meaning"]) for k, o in options.items()],
        )
        for title, options in groups.items()
    ]
    return Output(groups, "\n\n".join(tables))
