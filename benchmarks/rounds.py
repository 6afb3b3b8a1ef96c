"""The pace of `marlkit.train` once it is under way, for comparisons with other libraries."""

import time
from typing import NamedTuple

import marlkit
from marlkit_policies.mappo import MAPPO
from marlkit_policies.qmix import QMIX

ALGORITHMS = {"mappo": MAPPO, "qmix": QMIX}


class Pace(NamedTuple):
    seconds: float
    steps: int
    updates: int
    learned: int
    """The team steps in all the updates' batches, without padding."""

    @classmethod
    def between(cls, first, last):
        return cls(*(late - early for early, late in zip(first, last, strict=True)))

    @property
    def rate(self):
        return self.steps / self.seconds


def pace(algorithm, env, options, *, skipped, rounds):
    """Of `rounds` whole rounds after the first `skipped`; and how many weights are trained."""
    batches, marks = [], []

    class Counted(ALGORITHMS[algorithm]):
        def loss(self, batch):
            batches.append(int(batch.played.sum()))
            return super().loss(batch)

    def mark(metrics, policy):
        marks.append((time.perf_counter(), metrics["steps"], len(batches), sum(batches)))
        if len(marks) > skipped + rounds:
            raise marlkit.StopRun

    policy = marlkit.train(Counted, env, callback=mark, **options)
    weights = sum(weight.numel() for weight in policy.parameters())
    return Pace.between(marks[skipped], marks[-1]), weights
