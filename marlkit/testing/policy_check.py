"""`check_policy`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marlkit.core.actions import is_legal
from marlkit.core.algorithm import Algorithm, OfflineConfig, find_algorithm
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Seed, checked, configure, option_names, refuse_unknown_options
from marlkit.core.policy import Policy
from marlkit.core.policy_file import Origin
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.playing import collect
from marlkit.learning.training import finetune, pretrain, train
from marlkit.nets.plain import PolicyLike, check_policy_like, fit_policy
from marlkit.smoothing.smoothed import SmoothedPolicy
from marlkit.testing.findings import Check, Finding, attempt, explain, none_failed
from marlkit.testing.obstacle_course import ObstacleCourse
from marlkit.testing.policy_contract import Contract, random_observation
from marlkit.testing.random_play import IndifferentPolicy

BRIEFLY = {"steps": 200, "round_steps": 100, "updates": 5, "batch_steps": 64, "replay_ratio": 2}
"""Enough for a few updates."""


def check_policy(
    policy: PolicyLike | str | type[Algorithm],
    env: EnvLike | None = None,
    seed: int = 0,
    **options: Any,
) -> Check:
    """Try a policy on random inputs of the sizes of `env`, or else of its own task.

    An algorithm, by name or class, first learns briefly with `options`, in `env` or else in
    `ObstacleCourse`.
    """
    seed = checked("seed", seed, Seed)
    if isinstance(policy, str | type):
        kind = find_algorithm(policy)
        subject = Origin(kind, None).algorithm_name
        findings = _check_algorithm(kind, env or ObstacleCourse, seed, options)
    elif options:
        raise MarlkitError(f"The option {next(iter(options))!r} needs an algorithm, not a policy.")
    else:
        subject, findings = "The policy", _check_given(policy, env, seed)
    return Check(subject, none_failed(findings), tuple(findings))


def _check_given(policy: PolicyLike, env: EnvLike | None, seed: int) -> list[Finding]:
    check_policy_like(policy)
    if isinstance(policy, SmoothedPolicy):
        raise MarlkitError("A smoothed policy is random by design. Check its `.policy`.")
    if env is not None:
        with open_env(env) as (team, _):
            return Contract(fit_policy(policy, team.spec), team.spec, seed).findings()
    if not isinstance(policy, Policy):
        raise MarlkitError("A plain module or function needs `env`, which gives its sizes.")
    return Contract(policy, policy.task, seed).findings()


def _check_algorithm(
    kind: type[Algorithm], env: EnvLike, seed: int, options: Mapping[str, Any]
) -> list[Finding]:
    for member in ("Policy", "Config"):
        if not hasattr(kind, member):
            fix = f"Set the class attribute `{member}`."
            return [Finding("learning", "failed", f"{kind.__name__} names no {member}.", fix)]
    # The caller's mistakes raise here, before an error would be put down to the algorithm.
    configs = (kind.Policy.Config, kind.Config, (kind.Pretraining or kind).Config)
    refuse_unknown_options(options, option_names(*configs))
    for config in configs:
        configure(config, options)
    with open_env(env):
        pass
    try:
        policy, stages = _learn_briefly(kind, env, seed, {**BRIEFLY, **options})
    except Exception as error:
        fix = (
            "The loss must be one finite number, also where agents are absent or rows are "
            "padding, and explore must obey the masks."
        )
        return [Finding("learning", "failed", explain(error), fix)]
    findings = [Finding("learning", "ok", f"A few updates of {stages} left every weight finite.")]
    if not issubclass(kind.Config, OfflineConfig):
        fix = "Choose with greedy_actions, sampled_actions or epsilon_greedy_actions."
        findings.append(attempt("exploring", lambda: _explore(kind, policy, seed, options), fix))
    return findings + Contract(policy, policy.task, seed).findings()


def _learn_briefly(
    kind: type[Algorithm], env: EnvLike, seed: int, options: Mapping[str, Any]
) -> tuple[Policy, str]:
    """The policy, and the stages that it went through."""

    def settings(learner: type[Algorithm]) -> dict[str, Any]:
        known = option_names(learner.Config, kind.Policy.Config)
        return {name: options[name] for name in known if name in options} | {"seed": seed}

    offline = kind.Pretraining or kind
    if not issubclass(offline.Config, OfflineConfig):
        policy, stages = train(kind, env, **settings(kind)), "train"
    else:
        data = collect(IndifferentPolicy(), env, episodes=8, seed=seed, epsilon=1)
        policy, stages = pretrain(kind, data, **settings(offline)), "pretrain"
        if not issubclass(kind.Config, OfflineConfig):
            policy, stages = finetune(policy, env, **settings(kind)), "pretrain and finetune"
    for name, weight in policy.named_parameters():
        if not weight.isfinite().all():
            raise MarlkitError(f"After {stages}, `{name}` holds NaN or infinity.")
    return policy, stages


def _explore(kind: type[Algorithm], policy: Policy, seed: int, options: Mapping[str, Any]) -> str:
    with torch.random.fork_rng(devices=[]):
        learner = kind(policy, configure(kind.Config, options))
    rng = np.random.default_rng(seed)
    masks = random_observation(policy.task, False, rng).mask.flatten(0, 1).numpy()
    for progress in (0.0, 0.5, 1.0):
        learner.progress = progress
        for scale in (1, 1e30):
            # The forbidden actions are the most tempting.
            scores = (scale * (rng.normal(size=masks.shape) + 10 * ~masks)).astype(np.float32)
            actions = learner.explore(scores, masks.copy(), rng)
            if actions.shape != masks.shape[:-1] or not is_legal(actions, masks).all():
                raise MarlkitError(
                    "explore chose a forbidden action, or did not give an absent agent NO_ACTION."
                )
    return "explore chooses legal actions, even from extreme scores."
