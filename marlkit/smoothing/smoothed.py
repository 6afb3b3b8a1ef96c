"""`SmoothedPolicy`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import Actions, greedy_actions
from marlkit.core.devices import Device
from marlkit.core.dicts import (
    ActMemory,
    ByAgent,
    Reward,
    inner_memory,
    slots_of,
    write_step,
)
from marlkit.core.errors import MarlkitError
from marlkit.core.identity import IdentifiedResult, compute_policy_checksum
from marlkit.core.observation import Observation
from marlkit.core.options import Seed, checked, configure
from marlkit.core.policy import Policy, acting
from marlkit.core.spaces import read_state
from marlkit.core.spec import TeamSpec
from marlkit.envs.names import Label
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.progress import progress_bar
from marlkit.nets.plain import Scorer, check_policy_like, fit_policy, place_policy, plain_policy_for
from marlkit.smoothing.audit import Twins, check_act_encoding, check_independence, check_window
from marlkit.smoothing.bank import Bank, Counts, Memories, Stream
from marlkit.smoothing.certificates import (
    EpisodeCertificate,
    StepCertificate,
    step_certificate,
)
from marlkit.smoothing.episode import certify_episode
from marlkit.smoothing.expected_return import (
    ExpectedReturnCertificate,
    Trial,
    certify_expected_return,
)
from marlkit.smoothing.importance import JointlyValued, importance, own_value
from marlkit.smoothing.least_return import Search, certify_least_return
from marlkit.smoothing.paper import PaperEpisode, PaperReturn, paper_episode, paper_return
from marlkit.smoothing.radii import step_radii
from marlkit.smoothing.return_certificate import ReturnCertificate
from marlkit.smoothing.settings import Radius, Scope, Smoothing
from marlkit.smoothing.terms import terms_for
from marlkit.smoothing.voting import VotingPolicy

KEPT_SAMPLE_BYTES = 1 << 30
"""`certify_step` keeps the samples' memories up to this size. Past it, it replays earlier steps."""


@dataclass(frozen=True)
class Trail:
    """What a smoothed policy carries between steps."""

    settings: Smoothing
    voters: Memories | None = None
    history: tuple[Observation, ...] = ()
    """The steps so far in pieces, for the samples to catch up on; without memory, the latest."""
    counted: int = 0
    """How many steps of `history` the two fields below have been through."""
    samples: list[Memories] = field(default_factory=list, compare=False)
    """The next `certify_step` takes them out, so that a list of certificates stays small. Another
    call with this trail replays them."""
    twins: Twins | None = None


class SmoothedPolicy:
    """A policy that votes under Gaussian noise, and proves how much perturbation it withstands.

    Args:
        policy: Any marlkit policy, or a torch module or function from observations
            `[...,features]` to action scores `[...,actions]`.
        sigma: The noise's standard deviation, in the observations' own units.
        samples: Noisy copies from which a certificate is worked out.
        votes: Other noisy copies, which choose the action.
        alpha: The chance that any radius in a certificate is too large.
        seed: For repeating experiments, never for deployment: an attacker who can predict
            the noise is not covered.
        beta: The chance that one deployed vote strays. By default, they add up to `alpha`.
        scope: "history" covers all that the policy remembers; "step" trusts its memory.
        device: "cpu", "cuda" or "auto"; by default, where the policy is. If it is elsewhere, a
            copy of it is smoothed.
        env: The environment whose spaces `act` and `certify_step` use. By default, those of the
            policy's own task; a module or function then reads raw arrays, and its actions count
            from 0.
    """

    def __init__(
        self,
        policy: Policy | Scorer,
        sigma: float = 0.1,
        samples: int = 10_000,
        votes: int = 1001,
        alpha: float = 0.01,
        seed: int | None = None,
        *,
        beta: float | None = None,
        scope: Scope = "history",
        device: Device | None = None,
        env: EnvLike | None = None,
    ) -> None:
        if isinstance(policy, SmoothedPolicy | VotingPolicy):
            raise MarlkitError("This policy is smoothed already. Wrap its `.policy`.")
        check_policy_like(policy)
        if isinstance(sigma, Mapping) or np.ndim(sigma):
            raise MarlkitError(
                "sigma must be one number, which applies to every feature of every agent. "
                "A sigma for each feature or agent is not supported."
            )
        self.policy = place_policy(policy, device)
        counts = {"samples": samples, "votes": votes, "seed": seed, "scope": scope}
        self.settings = configure(
            Smoothing, counts | {"sigma": sigma, "alpha": alpha, "beta": beta}
        )
        if env is not None:
            with open_env(env) as (team, _):
                self.policy = fit_policy(self.policy, team.spec)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self.settings).items())
        return f"SmoothedPolicy({type(self.policy).__name__}, {settings})"

    def fitted_to(self, task: TeamSpec) -> VotingPolicy:
        """The deployed vote in `task`. It is what `evaluate` and `collect` play."""
        return VotingPolicy(Bank(fit_policy(self.policy, task), task, self.settings, Stream.VOTES))

    def act(
        self,
        observations: ByAgent,
        memory: ActMemory[Trail] | None = None,
        infos: ByAgent | None = None,
        state: Any = None,
        reward: Reward = None,
    ) -> tuple[dict[Any, Any], ActMemory[Trail]]:
        """As a policy's `act`, with each agent's action chosen by the vote."""
        base = self._base(observations, infos)
        with acting(base):
            actions, _, trail = self._vote(base, observations, memory, infos, state, reward)
        return write_step(base.task, observations, memory, actions[0], trail)

    def certify_step(
        self,
        observations: ByAgent,
        memory: ActMemory[Trail] | None = None,
        infos: ByAgent | None = None,
        state: Any = None,
        reward: Reward = None,
    ) -> StepCertificate:
        """Act, and certify the actions. Calls may be mixed with those of `act`."""
        base = self._base(observations, infos)
        task = base.task
        bank = Bank(base, task, self.settings, Stream.SAMPLES)
        keep = bank.memory_bytes <= KEPT_SAMPLE_BYTES
        with acting(base):
            actions, votes, trail = self._vote(base, observations, memory, infos, state, reward)
            history = Observation.join_steps(trail.history)
            steps = history.step.shape[1]
            unseen = history.steps(trail.counted, steps)
            if trail.twins is None:
                check_window(bank, unseen)
            twins = check_independence(bank, unseen, trail.twins)
            kept = trail.samples.pop() if trail.samples else None
            first = trail.counted if kept else max(0, steps - (base.replay_steps or steps))
            played = history.steps(first, steps)
            (counts,), samples = bank.count(played, kept, keep_memories=keep)
            value = own_value(base, history, _valued_state(base, state, steps - 1))
            weights = importance(value, actions, votes)
        trail = replace(
            trail, history=(history,), counted=steps, samples=[samples] * keep, twins=twins
        )
        terms = terms_for(self.settings, base, task.size)
        slots = slots_of(task, observations)
        (radii,) = step_radii(terms, task, history, actions, counts[-1:], weights, slots)
        return step_certificate(
            terms, radii, *write_step(task, observations, memory, actions[0], trail)
        )

    @overload
    def certify(
        self,
        env: EnvLike,
        seed: int = 0,
        radius: float | None = None,
        *,
        method: Literal["sound"] = "sound",
        progress: bool = False,
    ) -> EpisodeCertificate: ...

    @overload
    def certify(
        self, env: EnvLike, seed: int = 0, *, method: Literal["paper"], progress: bool = False
    ) -> PaperEpisode: ...

    def certify(
        self,
        env: EnvLike,
        seed: int = 0,
        radius: float | None = None,
        *,
        method: str = "sound",
        progress: bool = False,
    ) -> EpisodeCertificate | PaperEpisode:
        """Play the episode that starts from `env.reset(seed=seed)`, and certify every action.

        With a `radius`, sampling stops wherever that much is proved. `method="paper"` runs the
        paper's Algorithms 1 and 2, which give no guarantee.
        """
        seed, radius = checked("seed", seed, Seed), checked("radius", radius, Radius | None)
        by_paper = checked("method", method, Literal["sound", "paper"]) == "paper"
        if by_paper and radius is not None:
            raise MarlkitError("The paper's method takes no preset radius.")
        with progress_bar("Certifying", progress) as report, open_env(env) as (team, label):
            voting = self._fit_for_certificate(team.spec)
            if by_paper:
                return _identify(
                    paper_episode(voting.base, team, self.settings, seed), voting, label
                )
            return _identify(certify_episode(voting, team, seed, radius, report), voting, label)

    @overload
    def certify_return(
        self, env: EnvLike, *, method: Literal["paper"], **settings: Any
    ) -> PaperReturn: ...

    @overload
    def certify_return(
        self,
        env: EnvLike,
        radii: Sequence[float] | None = None,
        seed: int = 0,
        *,
        method: Literal["sound", "crop"] = "sound",
        **settings: Any,
    ) -> ReturnCertificate: ...

    def certify_return(  # type: ignore[misc]
        self,
        env: EnvLike,
        radii: Sequence[float] | None = None,
        seed: int = 0,
        *,
        method: str = "sound",
        horizon: int | None = None,
        least_reward: float | None = None,
        seconds: float = 30.0,
        memory_gib: float = 2.0,
        value_limits: tuple[float, float] | None = None,
        progress: bool = False,
    ) -> ReturnCertificate | PaperReturn:
        """The least return from `env.reset(seed=seed)` at each radius.

        Args:
            env: An environment with exact snapshots, which are verified first.
            radii: Budgets for each agent at each step. By default ¼, ½, 1, 1½ and 2 times σ.
            seed: Of the environment.
            method: "sound"; "crop", the baseline for action values; or "paper", the paper's
                Algorithm 3, which finds a radius of its own and gives no guarantee.
            horizon: Count only this many steps. By default, the environment's time limit.
            least_reward: No step earns the team less. By default, what the environment declares.
                Without one, a search that meets a limit proves nothing. The paper's takes it as 0.
            seconds: The limit on time.
            memory_gib: The limit on memory.
            value_limits: CROP clips values to these. By default, those of a noiseless episode.
            progress: Show a progress bar.
        """
        self._check_bounds_a_return()
        if method == "paper" and radii is not None:
            raise MarlkitError("The paper's method finds its own radius, and takes no radii.")
        search = configure(
            Search,
            {"radii": self._default_radii if radii is None else radii, "seed": seed}
            | {"method": method, "horizon": horizon, "least_reward": least_reward}
            | {"seconds": seconds, "memory_gib": memory_gib, "value_limits": value_limits},
        )
        certify_by_search = partial(certify_least_return, open_instance=partial(open_env, env))
        run = paper_return if method == "paper" else certify_by_search
        with progress_bar("Searching", progress) as report, open_env(env) as (team, label):
            base = self._fit_for_certificate(team.spec).base
            certificate = run(base, team, self.settings, search, report)
        return _identify(certificate, base, label)

    def certify_expected_return(
        self,
        env: EnvLike,
        budgets: Sequence[float] | None = None,
        min_return: float | None = None,
        episodes: int = 1000,
        seed: int = 0,
        *,
        progress: bool = False,
    ) -> ExpectedReturnCertificate:
        """Bound the deployed vote's mean return and win rate. `votes=1` gives the best bounds.

        Args:
            env: An environment whose `reset` takes a seed. It needs no snapshots.
            budgets: Total ℓ2 norms, over all agents and steps. By default as `radii` above.
            min_return: No episode earns less. By default it follows from the environment's least
                reward. Without one, only the win rate is bounded.
            episodes: How many to play.
            seed: Of the episodes.
            progress: Show a progress bar.
        """
        self._check_bounds_a_return()
        trial = configure(
            Trial,
            {"budgets": self._default_radii if budgets is None else budgets, "seed": seed}
            | {"min_return": min_return, "episodes": episodes},
        )
        with progress_bar("Certifying", progress) as report, open_env(env) as (team, label):
            voting = self._fit_for_certificate(team.spec)
            certificate = certify_expected_return(voting, team, trial, report)
        return _identify(certificate, voting, label)

    @property
    def _default_radii(self) -> list[float]:
        return [float(f"{share * self.settings.sigma:.12g}") for share in (0.25, 0.5, 1, 1.5, 2)]

    def _check_bounds_a_return(self) -> None:
        if self.settings.scope == "step":
            raise MarlkitError(
                "The claims of scope='step' do not chain into a return. Use scope='history'."
            )

    def _base(self, observations: ByAgent, infos: ByAgent | None) -> Policy:
        if isinstance(self.policy, Policy):
            return self.policy
        return plain_policy_for(self.policy, observations, infos)

    def _fit_for_certificate(self, task: TeamSpec) -> VotingPolicy:
        voting = self.fitted_to(task)
        check_act_encoding(self.policy, task)
        return voting

    def _vote(
        self,
        base: Policy,
        observations: ByAgent,
        memory: ActMemory[Trail] | None,
        infos: ByAgent | None,
        state: Any,
        reward: Reward,
    ) -> tuple[Actions, Counts, Trail]:
        """The vote's actions `[1,N]` and counts `[1,N,A]`, and the trail with this step added."""
        trail = Trail(self.settings) if memory is None else inner_memory(memory, Trail)
        if trail.settings != self.settings:
            raise MarlkitError("This memory was made with other settings. Start again with None.")
        observation = base.read_step(observations, memory, infos, state, reward)
        bank = Bank(base, base.task, self.settings, Stream.VOTES)
        (votes,), voters = bank.count(observation, trail.voters)
        if bank.memory_bytes:
            trail = replace(trail, voters=voters, history=(*trail.history, observation))
        else:
            trail = Trail(self.settings, history=(observation,))
        return greedy_actions(votes.astype(np.float32), observation.mask.numpy()[0]), votes, trail


def _identify[ResultT: IdentifiedResult](result: ResultT, policy: Policy, label: Label) -> ResultT:
    checksum = compute_policy_checksum(policy)
    return replace(result, policy_checksum=checksum, env_checksum=label.checksum)


def _valued_state(policy: Policy, state: Any, step: int) -> NDArray[np.float32] | None:
    """`[1,S]`, if it is given and the policy's joint value reads it."""
    if state is None or not (isinstance(policy, JointlyValued) and policy.value_reads_state):
        return None
    return read_state(state, policy.task.state_size, step)[None].copy()
