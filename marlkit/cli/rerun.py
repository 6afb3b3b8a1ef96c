"""Start a run from a settings file, or resume one."""

from argparse import Namespace
from pathlib import Path

import marlkit
from marlkit.cli.learning import add_run_options, learning_settings
from marlkit.cli.parsing import Parser, StoreOption
from marlkit.cli.shared import Output, add_copies, add_out, copies_of, output_folder


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "settings", metavar="SETTINGS", type=Path, help="a settings.json, or its run's folder"
    )
    parser.add_argument("envs", metavar="ENV", nargs="*", help="default: the file's")
    add_copies(parser)
    parser.add_argument("--seed", action=StoreOption, help="default: the file's")
    add_out(parser)
    add_run_options(parser)
    parser.accept_algorithm_options()


def run(arguments: Namespace) -> Output:
    from marlkit.learning.rerun import settings_file

    home = settings_file(arguments.settings).parent
    in_place = arguments.resume and arguments.out is None
    out = home if in_place else output_folder(arguments, home.absolute().name)
    changes = learning_settings(arguments, out) | {"resume": arguments.resume}
    if arguments.envs:
        changes["env"] = [copies_of(env, arguments) for env in arguments.envs]
    elif arguments.env_option or arguments.copies or arguments.workers or arguments.hang_seconds:
        raise marlkit.MarlkitError("The flags of an environment need ENV, after SETTINGS.")
    marlkit.rerun(arguments.settings, **changes)
    return Output({"out": str(out)}, f"Saved to {out}")
