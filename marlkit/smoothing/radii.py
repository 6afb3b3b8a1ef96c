"""From the counts of consecutive steps to each agent's radii."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import Actions, Masks
from marlkit.core.observation import Observation
from marlkit.core.results import Result
from marlkit.core.spec import TeamSpec
from marlkit.smoothing.bank import Counts
from marlkit.smoothing.bounds import Floats, deployed_radius, ideal_radius, majority_margin
from marlkit.smoothing.selection import p_values, select, weights_from
from marlkit.smoothing.terms import Terms

FLOAT32_ERROR = float(np.finfo(np.float32).eps)


@dataclass(frozen=True, kw_only=True)
class StepRadii(Result):
    """One step. Radii are budgets for each step, except where they are named `history`.

    The dicts of radii and counts hold the agents that acted.
    """

    step: int
    """Counted from 1."""
    actions: dict[Any, int]
    radius: float
    """The least of `radii`."""
    deployed_radius: float
    history_radius: float = field(repr=False)
    radii: dict[Any, float]
    """For the ideal policy."""
    deployed_radii: dict[Any, float] = field(repr=False)
    history_radii: dict[Any, float] = field(repr=False)
    """For the ideal policy: the budget for all the steps that it can remember, together."""
    counts: dict[Any, tuple[int, ...]] = field(repr=False)
    importance: dict[Any, float] = field(repr=False)
    selected: tuple[Any, ...] = field(repr=False)
    """The agents whose action is taken to be their likeliest, at a false discovery rate of α."""
    selected_radius: float = field(repr=False)
    """The least of their `radii`, or 0 if there are none. It says nothing of the other agents."""


@dataclass(frozen=True)
class Preset:
    """A radius that was set beforehand, and the agents `[T,N]` for which sampling proved it."""

    radius: float
    proved: Masks


def error_rate(terms: Terms, *, preset: bool) -> float:
    """δ. A radius rests on two bounds, and with a preset radius on a sequential test too."""
    return terms.alpha / ((2 + preset) * terms.decisions)


def step_radii(
    terms: Terms,
    task: TeamSpec,
    history: Observation,
    actions: Actions,
    counts: Counts,
    importance: Floats,
    agents: dict[Any, int],
    preset: Preset | None = None,
) -> list[StepRadii]:
    """Radii of the last T steps of `history`, from `counts [T,N,A]` and the others `[T,N]`.

    `agents` gives the slot of each agent to report.
    """
    last = slice(-len(counts), None)
    steps, masks = history.step[0, last].numpy() + 1, history.mask[0, last].numpy()
    is_chosen = actions[..., None] == np.arange(task.actions)
    chosen, rival = (counts * is_chosen).sum(-1), (counts * ~is_chosen).max(-1)
    delta, root = error_rate(terms, preset=preset is not None), np.sqrt(terms.remembered(steps))
    ideal = ideal_radius(chosen, rival, terms.samples, terms.sigma, delta)
    deployed = deployed_radius(chosen, terms.samples, terms.sigma, delta, terms.votes, terms.beta)
    radii = ([ideal, deployed] - rounding(history, terms.window)[0, last]) / root[:, None]
    p = p_values(chosen, rival)
    if preset is not None:
        lost = terms.sigma * majority_margin(terms.votes, terms.beta) / root[:, None]
        radii = np.where(preset.proved, [preset.radius + 0 * lost, preset.radius - lost], radii)
        # Counts at a stopping time give no p-value, but the test that stopped them does.
        p = np.where(preset.proved, 0, p) + delta
    forced = masks.sum(-1) == 1
    (ideal, deployed), p = np.where(forced, np.inf, radii.clip(min=0)), np.where(forced, 0, p)
    if terms.window != 1:
        deployed = np.where(forced, np.inf, np.minimum(deployed, _earlier(deployed, masks, steps)))
    results = []
    for t, step in enumerate(steps.tolist()):
        acting = {agent: slot for agent, slot in agents.items() if masks[t, slot].any()}
        slots = list(acting.values())
        own, deployed_radii, history_radii, weighty = (
            dict(zip(acting, values[slots].tolist(), strict=True))
            for values in (ideal[t], deployed[t], ideal[t] * root[t], importance[t])
        )
        is_selected = select(p[t, slots], weights_from(importance[t, slots]), terms.alpha)
        selected = tuple(compress(acting, is_selected))
        results.append(
            StepRadii(
                step=step,
                actions={
                    a: task.agents[s].env_action(int(actions[t, s])) for a, s in acting.items()
                },
                radius=min(own.values(), default=np.inf),
                deployed_radius=min(deployed_radii.values(), default=np.inf),
                history_radius=min(history_radii.values(), default=np.inf),
                radii=own,
                deployed_radii=deployed_radii,
                history_radii=history_radii,
                counts={
                    agent: tuple(counts[t, slot, : task.agents[slot].actions].tolist())
                    for agent, slot in acting.items()
                },
                importance=weighty,
                selected=selected,
                selected_radius=min((own[agent] for agent in selected), default=0.0),
            )
        )
    return results


def _earlier(deployed: Floats, masks: Masks, steps: NDArray[np.int64]) -> Floats:
    """`[T,1]`: the least deployed radius before each step, or 0 if those steps are not covered.

    Voters that remember are biased by any close vote that they won, so only a history that was
    all but certain leaves them as good as fresh samples.
    """
    least = np.where(masks.any(-1), deployed, np.inf).min(-1)
    return np.minimum.accumulate(np.r_[np.inf if steps[0] == 1 else 0, least[:-1]])[:, None]


def rounding(history: Observation, window: int | None) -> Floats:
    """`[B,T,N]`: how much reading the remembered steps as float32 can add to a perturbation's norm.

    It is about 1e-7 of the observation's own norm, and matters where that dwarfs σ.
    """
    inputs = [each for each in (history.features, history.state) if each is not None]
    squares = np.sum([np.square(each.numpy(), dtype=np.float64).sum(-1) for each in inputs], 0)
    totals = squares.cumsum(1)
    if window is not None:
        totals[:, window:] = totals[:, window:] - totals[:, :-window]
    return np.asarray(np.sqrt(totals) * FLOAT32_ERROR, np.float64)
