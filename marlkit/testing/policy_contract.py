"""What every policy promises, tried on random episodes. Each test says what it saw, or raises."""

from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from marlkit.core.actions import Masks, check_scores_shape, greedy_actions
from marlkit.core.devices import placed
from marlkit.core.env import NO_ACTION
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.policy import Memory, Policy, acting
from marlkit.core.spec import TeamSpec
from marlkit.data.policies import load_policy
from marlkit.smoothing import audit
from marlkit.smoothing.bank import Bank, Stream
from marlkit.smoothing.settings import Smoothing
from marlkit.testing.findings import Finding, attempt, skipped_after

EPISODES, STEPS = 3, 20
INPUT_BYTES = 64 << 20
"""Large observations get fewer steps, so as to stay near this."""
_SMOOTHING = Smoothing(
    sigma=0.1, samples=1, votes=1, alpha=0.5, beta=None, scope="history", seed=None
)


def random_observation(task: TeamSpec, reads_state: bool, rng: np.random.Generator) -> Observation:
    """`[EPISODES,T]` with random masks and absences. All agents are present at the start."""
    step_bytes = 4 * task.size * (task.features + reads_state * task.state_size)
    steps = int(np.clip(INPUT_BYTES // max(EPISODES * step_bytes, 1), 3, STEPS))
    shape = (EPISODES, steps, task.size)
    is_real = np.arange(task.actions) < np.array([[agent.actions] for agent in task.agents])
    masks = is_real & (rng.random((*shape, task.actions)) < 0.7) & (rng.random((*shape, 1)) < 0.8)
    masks[:, 0] = is_real
    previous_actions = np.roll(greedy_actions(rng.random(masks.shape), masks), 1, axis=1)
    previous_actions[:, 0] = NO_ACTION
    step = np.tile(np.arange(steps), (EPISODES, 1))
    return Observation.from_arrays(
        rng.random((*shape, task.features), np.float32) * task.is_real_feature,
        masks,
        step,
        previous_actions,
        rng.random(step.shape) * (step > 0),
        rng.random((*step.shape, task.state_size), np.float32) if reads_state else None,
    )


class Contract:
    def __init__(self, policy: Policy, task: TeamSpec, seed: int) -> None:
        self.policy, self.task = placed(policy, "cpu"), task
        self._seen = random_observation(task, policy.reads_state, np.random.default_rng(seed))
        self.legal: Masks = self._seen.mask.numpy()

    @property
    def seen(self) -> Observation:
        """A new copy each time, since the policy may spoil it."""
        return self._seen.map(torch.clone)

    def findings(self) -> list[Finding]:
        # Each of these takes the ones before it for granted.
        in_order = {
            "scores": (
                self.scores,
                "Return scores [episodes, steps, agents, actions] without NaN, and a tuple of "
                "tensors that begin with [episodes, agents] and keep their shapes.",
            ),
            "mutation": (
                self.mutation,
                "Build new tensors in forward, and update running statistics in observe.",
            ),
            "repeatability": (
                self.repeatability,
                "Keep all that it remembers in its memory, and leave sampling to explore.",
            ),
            "rows": (self.rows, "Take no statistic over the batch in forward."),
            "stepwise": (
                self.stepwise,
                "Read no later step, and carry all that an earlier one leaves in the memory.",
            ),
            "teammates": (self.teammates, "Work out each agent's scores from its own row."),
        }
        findings: list[Finding] = []
        with acting(self.policy):
            for topic, (test, fix) in in_order.items():
                findings.append(attempt(topic, test, fix))
                if findings[-1].status == "failed":
                    rest = [*in_order, "window", "reactive", "saving"][len(findings) :]
                    return findings + skipped_after(findings[-1], rest)
            return [
                *findings,
                attempt("window", self.window, "Declare a longer window, or None."),
                attempt("reactive", self.reactive, "Let `reactive` be False."),
                self._saving(),
            ]

    def scores(self) -> str:
        memory = self._initial_memory()
        scores, after = self.policy(self.seen, memory)
        check_scores_shape(tuple(scores.shape), self.legal.shape)
        rows = (EPISODES, self.task.size)
        for each in (memory, after):
            if not isinstance(each, tuple) or any(tensor.shape[:2] != rows for tensor in each):
                raise MarlkitError("Its memory is not a tuple of tensors [episodes, agents, ...].")
        audit.check_memory_shapes(memory, after)
        # It refuses NaN, and on any other scores it gives a legal action.
        greedy_actions(scores.numpy(), self.legal)
        return "Scores and memory have the right shapes, and give each agent a legal action."

    def mutation(self) -> str:
        memory, weights = self._initial_memory(), deepcopy(self.policy.state_dict())
        # A whole sequence from the start, and then single steps from a memory that is in use.
        for piece in (self.seen, *self.seen.pieces(1)[:2]):
            given = {f"`observation.{name}`": value for name, value in vars(piece).items()}
            given |= {f"`memory[{index}]`": tensor for index, tensor in enumerate(memory)}
            before = {name: value.clone() for name, value in given.items() if value is not None}
            _, memory = self.policy(piece, memory)
            _check_unchanged((name, old, given[name]) for name, old in before.items())
        now = self.policy.state_dict()
        _check_unchanged((f"its own `{name}`", old, now[name]) for name, old in weights.items())
        return "forward changes neither the observation, the memory nor the weights."

    def repeatability(self) -> str:
        self._compare(self.policy.scores(self.seen), "The same input gave other scores.")
        return "The same input gives the same scores."

    def rows(self) -> str:
        alone = [self.policy.scores(self.seen.rows(slice(r, r + 1))) for r in range(EPISODES)]
        self._compare(torch.cat(alone), "An episode's scores depend on the others in its batch.")
        return "An episode has the same scores alone as in a batch."

    def stepwise(self) -> str:
        for steps in (1, 7):
            scores, _ = audit.play_in_pieces(self._bank, self.seen, self._initial_memory(), steps)
            self._compare(scores, "Acting step by step gives other scores than training sees.")
        return "Acting step by step gives the scores of the whole sequence."

    def teammates(self) -> str:
        audit.check_independence(self._bank, self.seen.rows(slice(1)), None)
        return "An agent's scores do not depend on what its teammates see."

    def window(self) -> str:
        window = self.policy.window
        if window is None:
            return "It claims no limit to what it remembers."
        if window < 1:
            raise MarlkitError(f"Its window is {window}, and the present step alone makes 1.")
        audit.check_window(self._bank, self.seen.rows(slice(1)))
        return f"It remembers no more than its window of {window:,}."

    def reactive(self) -> str:
        if not self.policy.reactive:
            return "It does not claim to be reactive."
        audit.check_reactive(self._bank, self.seen.rows(slice(1)))
        return "It reads only each agent's own features, mask and previous action, as it claims."

    def _saving(self) -> Finding:
        if self.policy.origin is None and type(self.policy).save is Policy.save:
            return Finding("saving", "skipped", "Only a policy that marlkit trained has a file.")
        fix = "Keep what it learns in parameters or buffers, and its options in its Config."
        return attempt("saving", self._save_and_load, fix)

    def _save_and_load(self) -> str:
        origin = self.policy.origin
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.policy.save(Path(folder) / "policy")
            loaded = load_policy(Path(folder) / "policy", origin.algorithm if origin else None)
        scores = loaded.fitted_to(self.task).scores(self.seen)
        self._compare(scores, "After saving and loading, it gives other scores.")
        return "After saving and loading, it gives the same scores."

    def _compare(self, scores: Tensor, fault: str) -> None:
        """Only legal actions count, so an absent agent's scores may be anything."""
        # `agree` ignores a constant offset, which changes a value. A column of zeros exposes it.
        expected, actual = (pad(each, (0, 1)) for each in (self.policy.scores(self.seen), scores))
        where = np.append(self.legal, self.legal.any(-1, keepdims=True), -1)
        if not audit.agree(expected, actual, where):
            raise MarlkitError(fault)

    def _initial_memory(self) -> Memory:
        return self.policy.initial_memory(EPISODES, self.task.size)

    @property
    def _bank(self) -> Bank:
        return Bank(self.policy, self.task, _SMOOTHING, Stream.SAMPLES)


def _check_unchanged(tensors: Iterable[tuple[str, Tensor, Tensor]]) -> None:
    for name, before, after in tensors:
        if before.shape != after.shape or not before.isclose(after, 0, 0, equal_nan=True).all():
            raise MarlkitError(f"forward changed {name}.")
