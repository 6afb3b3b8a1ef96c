"""What `certify_step` and `certify` return."""

from dataclasses import dataclass, field
from typing import Any

from marlkit.core.dicts import ActMemory
from marlkit.core.identity import IdentifiedResult
from marlkit.core.results import NOT_IN_JSON
from marlkit.smoothing.radii import StepRadii
from marlkit.smoothing.terms import Terms, shown, statement


@dataclass(frozen=True, kw_only=True)
class StepCertificate(Terms, StepRadii):
    statement: str = field(repr=False)
    memory: ActMemory[Any] = field(repr=False, compare=False, metadata=NOT_IN_JSON)
    """For the next call of `act` or `certify_step`."""


@dataclass(frozen=True, kw_only=True)
class EpisodeCertificate(IdentifiedResult, Terms):
    episode_return: float
    radius: float
    """The ideal policy's budget for each agent at each step."""
    deployed_radius: float
    """The deployed vote's."""
    history_radius: float = field(repr=False)
    """The ideal policy's budget for each agent over the whole episode."""
    preset_radius: float | None = field(repr=False)
    """If there is one, a radius that reached it was not pursued further."""
    env_seed: int = field(repr=False)
    statement: str = field(repr=False)
    steps: tuple[StepRadii, ...] = field(repr=False)

    def summary(self) -> str:
        weakest = min(self.steps, key=lambda step: step.radius)
        return (
            f"Return {self.episode_return:.2f} in {len(self.steps)} steps. Radius for each step: "
            f"{shown(self.radius)} ideal (least at step {weakest.step}), "
            f"{shown(self.deployed_radius)} deployed. For the whole episode: "
            f"{shown(self.history_radius)} ideal.\n{self.statement}"
        )


def step_certificate(
    terms: Terms, radii: StepRadii, actions: dict[Any, Any], memory: ActMemory[Any]
) -> StepCertificate:
    when = "at this step" if terms.window == 1 else "at each step so far"
    words = statement(terms, "takes these actions", when, radii.radius, radii.deployed_radius)
    fields: dict[str, Any] = vars(terms) | vars(radii) | {"actions": actions}
    return StepCertificate(**fields, statement=words, memory=memory)


def episode_certificate(
    terms: Terms,
    steps: list[StepRadii],
    episode_return: float,
    env_seed: int,
    preset_radius: float | None,
) -> EpisodeCertificate:
    radius = min(step.radius for step in steps)
    deployed = min(step.deployed_radius for step in steps)
    episode = f"this episode (environment seed {env_seed})"
    if "memory" in terms.trusted:
        # Given the memory, the steps' claims do not add up to one about the return.
        outcome, when = f"keeps its actions at any one step of {episode}", "at that step alone"
    else:
        earns = f"earns {episode_return:.6g} if the seed fixes the environment's randomness"
        outcome, when = f"keeps its actions in {episode}, and so {earns},", "at every step"
    return EpisodeCertificate(
        **vars(terms),
        episode_return=episode_return,
        radius=radius,
        deployed_radius=deployed,
        history_radius=min(step.history_radius for step in steps),
        preset_radius=preset_radius,
        env_seed=env_seed,
        statement=statement(terms, outcome, when, radius, deployed),
        steps=tuple(steps),
    )
