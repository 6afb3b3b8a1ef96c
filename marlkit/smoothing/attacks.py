"""`attack`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from marlkit.core.actions import greedy_actions
from marlkit.core.devices import Device
from marlkit.core.dicts import slots_of
from marlkit.core.errors import MarlkitError
from marlkit.core.identity import IdentifiedResult, compute_policy_checksum
from marlkit.core.options import Seed, checked, configure
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.playing import EpisodeCount, Evaluation, evaluation_of, play
from marlkit.learning.progress import progress_bar
from marlkit.learning.seeds import SeedRange
from marlkit.nets.plain import PolicyLike, check_policy_like, fit_policy, place_policy
from marlkit.smoothing.attacker import Attacked, Threat
from marlkit.smoothing.smoothed import SmoothedPolicy
from marlkit.smoothing.voting import VotingPolicy


@dataclass(frozen=True)
class Attack(IdentifiedResult, Evaluation):
    """An evaluation under attack."""

    method: str
    radius: float | None
    budget: float | None = field(repr=False)
    agents: tuple[str, ...] = field(repr=False)
    sigma: float | None = field(repr=False)
    """The victim's, if it is smoothed."""
    env_seed: int = field(repr=False)
    votes: int | None = field(repr=False)
    """The victim's, if it is smoothed."""
    iterations: int = field(repr=False)
    draws: int = field(repr=False)
    same_start: bool = field(repr=False)

    @property
    def size(self) -> float:
        """The budget, or else the radius."""
        return (self.radius or 0.0) if self.budget is None else self.budget

    @property
    def statement(self) -> str:
        limits = [] if self.radius is None else [f"{self.radius:g} for each at each step"]
        limits += [] if self.budget is None else [f"{self.budget:g} in all"]
        victim = "policy" if self.sigma is None else f"vote at σ={self.sigma:g}"
        means = "PGD" if self.method == "pgd" else "random noise"
        return (
            f"Nothing is guaranteed, since a stronger attack may exist: {means} on "
            f"{len(self.agents)} of the agents, with an ℓ2 norm of {' and '.join(limits)}, left "
            f"the {victim} a mean return of {self.mean_return:.2f} and at worst "
            f"{min(self.returns):.2f}."
        )

    def summary(self) -> str:
        return f"{super().summary()}\n{self.statement}"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"statement": self.statement}


def attack(
    policy: PolicyLike,
    env: EnvLike,
    radius: float | None = None,
    episodes: int = 10,
    seed: int = 0,
    *,
    method: str = "pgd",
    agents: Sequence[Any] | None = None,
    budget: float | None = None,
    iterations: int = 20,
    draws: int = 32,
    same_start: bool = False,
    device: Device | None = None,
    progress: bool = False,
) -> Attack:
    """Evaluate a plain or smoothed policy while its observations are perturbed.

    Args:
        policy: Whatever `evaluate` plays.
        env: As for `evaluate`.
        radius: The ℓ2 norm allowed for each agent at each step.
        episodes: How many to play.
        seed: Of the episodes and the attacker.
        method: "pgd" pushes each agent off its action; "random" adds noise of the full radius.
        agents: The names of those attacked; by default, all.
        budget: The ℓ2 norm allowed in an episode, over all agents and steps.
        iterations: PGD's steps for each observation.
        draws: Against a smoothed policy, the noisy copies that a gradient is averaged over.
        same_start: Start every episode from `seed` itself, as `certify_return` does.
        device: "cpu", "cuda" or "auto"; by default, where the policy is.
    """
    limits = {"radius": radius, "budget": budget, "iterations": iterations, "draws": draws}
    threat = configure(Threat, limits | {"method": method})
    episodes, seed = checked("episodes", episodes, EpisodeCount), checked("seed", seed, Seed)
    if agents is not None and not len(agents):
        raise MarlkitError("`agents` is empty. Name those to attack, or leave it out for all.")
    check_policy_like(policy)
    if isinstance(policy, SmoothedPolicy) and device:
        policy = SmoothedPolicy(policy.policy, **vars(policy.settings), device=device)
    elif callable(policy):
        policy = place_policy(policy, device)
    with open_env(env) as (team, label), progress_bar("Attacking", progress) as report:
        task, victim = team.spec, fit_policy(policy, team.spec)
        names = [agents] if isinstance(agents, str) else task.names if agents is None else agents
        slots = list(slots_of(task, dict.fromkeys(names)).values())
        attacked = Attacked(victim, task, threat, slots, seed)
        seeds = SeedRange.EVALUATION.derive_seeds(seed, episodes)
        if same_start:
            seeds[:] = seed
        outcomes = play(team, attacked, seeds, greedy_actions, report)
    return Attack(
        **vars(evaluation_of(outcomes)),
        method=threat.method,
        radius=threat.radius,
        budget=threat.budget,
        agents=tuple(task.names[slot] for slot in slots),
        sigma=victim.bank.settings.sigma if isinstance(victim, VotingPolicy) else None,
        env_seed=seed,
        votes=victim.bank.settings.votes if isinstance(victim, VotingPolicy) else None,
        iterations=threat.iterations,
        draws=threat.draws,
        same_start=same_start,
        policy_checksum=compute_policy_checksum(victim),
        env_checksum=label.checksum,
    )
