"""Split a dataset at random, by whole episodes."""

from argparse import Namespace

from marlkit.cli.datasets import add_dataset, load
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_out, add_seed, checked_output_folder, given


def add_arguments(parser: Parser) -> None:
    add_dataset(parser)
    parser.add_numbers("--shares", "of each part; any remainder is one more part (default: 0.9)")
    add_seed(parser, "the split")
    add_out(parser)


def run(arguments: Namespace) -> Output:
    from marlkit.data.dataset import save_parts

    out = checked_output_folder(arguments, arguments.dataset.stem, "split")
    split = load(arguments.dataset, arguments).split(**given(arguments, "shares", "seed"))
    parts = save_parts(split, out, arguments.overwrite).items()
    fields = [{"out": str(folder), **part.summarise().to_dict()} for folder, part in parts]
    lines = [
        f"Saved {len(part):,} episodes, of mean return {part.mean_return:.2f}, to {folder}"
        for folder, part in parts
    ]
    return Output({"out": str(out), "parts": fields}, "\n".join(lines))
