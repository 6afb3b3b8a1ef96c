"""Run a grid of algorithms, environments, seeds, options and σ, here or on a Ray cluster."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import marlkit
from marlkit.cli.parsing import Parser, StoreOption
from marlkit.cli.policies import add_sigma_note
from marlkit.cli.shared import Output, given
from marlkit.core.errors import MarlkitError


def add_arguments(parser: Parser) -> None:
    for flag, name, meaning in (
        ("--algorithms", "ALGORITHM", "see `marlkit list`"),
        ("--envs", "ENV", "to train in; each is a run of its own"),
        ("--data", "DATASET", "for the algorithms that learn offline"),
        ("--policies", "POLICY", "run folders or policy files to certify"),
    ):
        parser.add_argument(
            flag, metavar=name, nargs="+", action="extend", default=[], help=meaning
        )
    parser.add_numbers("--seeds", "the seeds themselves (default: 0 1 2)")
    parser.add_sigmas("certify every policy at this standard deviation of the noise")
    parser.add_argument(
        "--certify",
        action=StoreOption,
        dest="certify.kind",
        metavar="KIND",
        help="steps (default), return or expected-return",
    )
    parser.add_argument("--episodes", help="in each trained policy's evaluation (default: 32)")
    parser.add_argument(
        "--out", type=Path, required=True, help="the sweep's folder; what is done there is skipped"
    )
    parser.add_argument("--workers", help="how many jobs run at once (default: one for each core)")
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster: HOST:PORT, or auto")
    parser.add_argument("--dry-run", action="store_true", help="only show what has finished")
    parser.add_argument("--copies", help="episodes played side by side (default: set by ENV)")
    parser.accept_algorithm_options()
    parser.epilog = (
        "Every option of an algorithm is a flag too, and commas make it an axis: --lr 0.001,0.002. "
        "--qmix.lr 0.001 is for one algorithm. --certify.samples 1000 and the like are the flags "
        "of `marlkit certify`."
    )


def run(arguments: Namespace) -> Output:
    settings = given(arguments, "algorithms", "seeds", "out", "data", "policies", "episodes")
    settings |= {
        "envs": [marlkit.Copies(env, copies=arguments.copies) for env in arguments.envs],
        "sigmas": arguments.sigma or (),
        "workers": arguments.workers,
        "ray": arguments.ray,
        "dry_run": arguments.dry_run,
        "progress": True,
    }
    options = _nested(arguments.options)
    for name in settings.keys() & options.keys():
        raise MarlkitError(f"--{name} is not an option of an algorithm. See --help.")
    found = marlkit.sweep(**settings, **options)
    output = Output({"passed": not found.failures, **found.to_dict()}, found.summary())
    return add_sigma_note(output, arguments)


def _nested(flags: dict[str, str]) -> dict[str, Any]:
    """`--a.b 1,2` as `a={"b": ["1", "2"]}`."""
    options: dict[str, Any] = {}
    for flag, text in flags.items():
        owner, _, name = flag.rpartition(".")
        if owner in flags:
            raise MarlkitError(f"There is no flag --{owner}. See --help.")
        (options.setdefault(owner, {}) if owner else options)[name] = text.split(",")
    return options
