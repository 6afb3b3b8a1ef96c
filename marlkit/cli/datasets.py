"""What the commands that read datasets share."""

from argparse import Namespace
from pathlib import Path

import marlkit
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output


def add_dataset(parser: Parser, name: str = "dataset", nargs: str | None = None) -> None:
    meaning = "a dataset's folder, or HDF5, an OG-MARL Vault, MADT's files or an .npz file"
    parser.add_argument(name, metavar="DATASET", type=Path, nargs=nargs, help=meaning)
    parser.add_argument(
        "--episode-length",
        type=int,
        metavar="STEPS",
        help="the time limit of imported episodes, where their files do not give it",
    )


def load(path: Path, arguments: Namespace, env: str | None = None) -> "marlkit.Dataset":
    return marlkit.load_dataset(path, episode_length=arguments.episode_length, env=env)


def saved(data: "marlkit.Dataset", out: Path, arguments: Namespace) -> Output:
    summary = data.summarise()
    data.save(out, overwrite=arguments.overwrite)
    return Output({"out": str(out), **summary.to_dict()}, f"{summary.summary()}\n\nSaved to {out}")
