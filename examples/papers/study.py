"""A paper's command line, and the results of its jobs over the seeds."""

import argparse
import math
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import marlkit

NOTICE = {
    "smac-sim": "Figures for `smac-sim` are the simulator's, and not StarCraft II's.",
    "smac": "Figures for `smac` are StarCraft II's.",
}


class Study:
    """Jobs are named like `runs/Checkers-v0/vdn/seed-0`. All seeds go by `.../seed-*`."""

    def __init__(self, size, arguments):
        self.size, self.game, self.out = size, arguments.game, arguments.out
        self.results, self.summaries, self.has_failures = {}, [], False
        self._how = {name: vars(arguments)[name] for name in ("workers", "ray", "dry_run")}

    def run(self, jobs):
        done = marlkit.run_jobs(jobs, self.out, progress=True, **self._how)
        self.results |= done.results
        self.summaries.append(done.summary())
        self.has_failures |= bool(done.failures)

    def values(self, pattern, figure):
        """From each seed that has it. `figure` is an entry of the result, or a function of it."""
        names = [pattern.replace("*", str(seed)) for seed in self.size.seeds]
        results = [self.results[name] for name in names if name in self.results]
        found = [figure(each) if callable(figure) else each.get(figure) for each in results]
        return [float(value) for value in found if value is not None]

    def median(self, pattern, figure):
        return statistics.median(self.values(pattern, figure) or [math.nan])

    def cell(self, pattern, figure, form=".2f"):
        """The median and the range, and the number of seeds if some are missing."""
        if not (values := self.values(pattern, figure)):
            return ""
        low, middle, high = (format(each(values), form) for each in (min, statistics.median, max))
        spread = f" ({low} to {high})" if low != high else ""
        return middle + spread + f" [n={len(values)}]" * (len(values) < len(self.size.seeds))


def main(name, description, sizes, add_arguments, run, tables):
    """`run(study)` does the jobs, and `tables(study)` yields Markdown."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("size", choices=sizes)
    parser.add_argument("--seeds", nargs="+", type=int, help="default: those of the size")
    add_arguments(parser)
    parser.add_argument("--game", choices=NOTICE, default="smac-sim", help="smac is the real one")
    parser.add_argument("--out", type=Path, help=f"default: runs/{name}/SIZE")
    parser.add_argument("--workers", type=int, help="jobs at once (default: one for each core)")
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster")
    parser.add_argument("--dry-run", action="store_true", help="only tabulate what has finished")
    arguments = parser.parse_args()
    arguments.out = arguments.out or Path("runs", name, arguments.size)
    size = sizes[arguments.size]
    changes = {key: value for key, value in vars(arguments).items() if value and key in vars(size)}
    study = Study(replace(size, **changes), arguments)
    try:
        run(study)
        _publish(study, f"{description.splitlines()[0].rstrip('.')}: {arguments.size}", tables)
    except marlkit.MarlkitError as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. The same command goes on from here.\n")
    sys.exit(study.has_failures)


def _publish(study, title, tables):
    seeds = ", ".join(map(str, study.size.seeds))
    method = (
        f"Cells hold the median over seeds {seeds}, and the range. A claim holds or fails by the "
        f"medians alone, with no test of significance. {NOTICE[study.game]}"
    )
    text = "\n\n".join([f"# {title}", method, *tables(study), "## Jobs", *study.summaries])
    study.out.mkdir(parents=True, exist_ok=True)
    (study.out / "results.md").write_text(f"{text}\n", encoding="utf-8")
    print(*study.summaries, f"The tables are in {study.out / 'results.md'}.", sep="\n")
    if any(name.startswith("runs/") for name in study.results):
        page = marlkit.report(
            study.out / "runs", study.out, episodes=study.size.episodes, title=title, progress=True
        )
        print(f"The report is {page.page}.", *page.problems, sep="\n")
