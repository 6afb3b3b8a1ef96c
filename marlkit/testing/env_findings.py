"""What random play says of an environment, one topic to a function."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from marlkit.core.algorithm import ReplayConfig
from marlkit.core.env import TeamEnv, breaks_floor
from marlkit.core.masks import LEGAL_ACTION_KEYS, is_mapping
from marlkit.core.spaces import find_mask
from marlkit.core.spec import TeamSpec
from marlkit.envs.conventions import get_unwrapped, split_parallel_reset
from marlkit.envs.copies import PettingZooCopies
from marlkit.envs.team_of_one import TeamOfOne
from marlkit.testing.findings import Finding, counted
from marlkit.testing.random_play import Glimpse, Play

_MASK_LIKE = re.compile(r"mask|(avail|legal|valid).*(action|move)", re.IGNORECASE)
_SLOW_STEPS_A_SECOND = 1000


def spaces(spec: TeamSpec) -> Finding:
    kinds = Counter(
        (" + ".join("×".join(map(str, p.shape)) or "1" for p in a.parts), a.features, a.actions)
        for a in spec.agents
    )
    lines = [
        f"{counted(count, 'agent')} with {counted(features, 'feature')}"
        + ("" if shapes == str(features) else f" (from {shapes})")
        + f" and {counted(actions, 'action')}"
        for (shapes, features, actions), count in kinds.items()
    ]
    return Finding("spaces", "ok", f"{'; '.join(lines)}.")


def played(play: Play) -> Finding:
    span = _span(value for glimpse in _shown(play) for value in (glimpse.lowest, glimpse.highest))
    detail = f"{counted(play.steps, 'random step')} had no NaN and no wrong shape."
    return Finding("play", "ok", f"{detail} The features were {span}.")


def masks(team: TeamEnv, play: Play) -> Finding:
    choices = np.concatenate([_choices(episode) for episode in play.episodes])
    if not choices.any():
        fix = "Put 1 in the mask for a legal action, and 0 for an illegal one."
        return Finding("masks", "failed", "No agent ever had a legal action.", fix)
    offered = (choices > 0) * [agent.actions for agent in team.spec.agents]
    if forbidden := 1 - choices.sum() / offered.sum():
        return Finding("masks", "ok", f"They forbid {forbidden:.1%} of present agents' actions.")
    if source := next(_find_unread_masks(team), None):
        fix = 'If that is the mask, publish it as "action_mask" in the observation or the info.'
        return Finding("masks", "warning", f"Every action was legal, and {source}.", fix)
    return Finding("masks", "ok", "Every action of a present agent was legal.")


def _find_unread_masks(team: TeamEnv) -> Iterator[str]:
    """Describe the keys and methods whose names suggest a mask, and that are not read as one."""
    keys = [str(key) for agent in team.spec.agents for part in agent.parts for key in part.path]
    for key in filter(_MASK_LIKE.search, keys):
        yield f"{key!r} in the observation is read as features"
    if not isinstance(team, PettingZooCopies):
        return
    env = team.envs[0]
    observations, infos = split_parallel_reset(env.reset(seed=0))
    if any(find_mask(observations[agent], infos.get(agent)) is not None for agent in observations):
        return
    keys = [str(key) for info in (infos, *infos.values()) if is_mapping(info) for key in info]
    for key in filter(_MASK_LIKE.search, keys):
        if key not in LEGAL_ACTION_KEYS:
            yield f"{key!r} in the info is ignored"
    cls = type(get_unwrapped(env.env if isinstance(env, TeamOfOne) else env))
    for name in filter(_MASK_LIKE.search, dir(cls)):
        if not name.startswith("_") and callable(getattr(cls, name)):
            yield f"the method {name}() is ignored"


def deaths(team: TeamEnv, play: Play) -> Finding:
    presences = [_choices(episode) > 0 for episode in play.episodes]
    turns = np.concatenate(presences).sum(0)
    if idle := [name for name, count in zip(team.spec.names, turns, strict=True) if not count]:
        fix = "Unless it joins only in better play, give it a legal action or remove it."
        return Finding("deaths", "warning", f"Agent {idle[0]!r} never acted.", fix)
    left = sum(int((present[:-1] & ~present[1:]).sum()) for present in presences)
    joined = sum(int((~present[:-1] & present[1:]).sum()) for present in presences)
    if not left and not joined:
        return Finding("deaths", "ok", "No agent left or joined during an episode.")
    detail = f"An agent left or fell idle {counted(left, 'time')}, and joined or came back"
    return Finding("deaths", "ok", f"{detail} {counted(joined, 'time')}.")


def rewards(team: TeamEnv, play: Play) -> Finding:
    earned = [glimpse.reward for episode in play.episodes for glimpse in episode[1:]]
    kind = "shared" if team.spec.shared_reward else "the sum of the agents'"
    detail = f"The team's reward is {kind}, and was {_span(earned)} a step."
    if breaks_floor(min(earned), team.least_reward):
        detail += f" It declares a least_reward of {team.least_reward:g}."
        return Finding("rewards", "failed", detail, "Lower that: certified returns rest on it.")
    if not any(earned):
        fix = "If the reward is not meant to be this sparse, look at what step returns."
        return Finding("rewards", "warning", detail, fix)
    return Finding("rewards", "ok", detail)


def state(team: TeamEnv, play: Play) -> Finding:
    size = counted(team.spec.state_size, "feature")
    seen = _shown(play)
    if all(glimpse.state_is_joined for glimpse in seen):
        return Finding("state", "ok", f"The agents' observations joined: {size}.")
    if len({g.digests["states"] for g in seen}) == 1 < len({g.digests["features"] for g in seen}):
        detail = f"The environment's own, of {size}. It never changed, though the observations did."
        fix = "Keep state() current, or remove it so that the observations stand in."
        return Finding("state", "warning", detail, fix)
    return Finding("state", "ok", f"The environment's own: {size}.")


def time_outs(team: TeamEnv, play: Play) -> Finding:
    horizon = team.spec.horizon
    ended = [len(episode) - 1 for episode in play.episodes if episode[-1].terminated]
    timed_out = [e[-1] for e in play.episodes if e[-1].truncated and not e[-1].terminated]
    unfinished = len(play.episodes) - len(ended) - len(timed_out)
    longest = max(map(len, play.episodes)) - 1
    detail = (
        (f"The limit is {counted(horizon, 'step')}. " if horizon else "No limit is declared. ")
        + f"Of {counted(len(play.episodes), 'episode')}, {len(ended)} terminated and "
        + f"{len(timed_out)} timed out"
        + (f"; the check stopped {unfinished} at step {longest:,}." if unfinished else ".")
    )
    if horizon and team.enforces_horizon and longest > horizon:
        fix = "Truncate each episode at spec.horizon, or set enforces_horizon = False."
        return Finding("time-outs", "failed", f"{detail} One ran past the limit.", fix)
    if not all(glimpse.choices.any() for glimpse in timed_out):
        detail += " A time-out left no agent with a legal action, so it has no value to go on from."
        fix = "At a truncation, give the observations and masks as if play went on."
        return Finding("time-outs", "warning", detail, fix)
    if unfinished and not horizon:
        fix = 'Declare a time limit, in metadata["horizon"].'
        return Finding("time-outs", "warning", detail, fix)
    at_longest = ended.count(longest)
    # Random episodes seldom share the greatest length, unless a clock ends them.
    looks_timed = longest == horizon or at_longest > max(2, len(play.episodes) / 2)
    if at_longest and looks_timed and longest > 1 and not timed_out:
        detail += f" {at_longest} terminated at exactly step {longest:,}."
        fix = "If that is a time limit that the agents cannot see, report it as a truncation."
        return Finding("time-outs", "warning", detail, fix)
    if not horizon:
        detail += ' certify_return needs a limit: declare it in metadata["horizon"].'
    return Finding("time-outs", "ok", detail)


def speed(team: TeamEnv, play: Play) -> Finding:
    copies, rate = min(team.max_copies, len(play.episodes)), play.steps_per_second
    detail = f"{rate:,.0f} team steps a second, with {copies} of up to {team.max_copies} copies."
    if rate < _SLOW_STEPS_A_SECOND:
        detail += " At this speed, worker processes may pay off (--workers, or marlkit.Copies)."
    return Finding("speed", "ok", detail)


def memory(step_bytes: int) -> Finding:
    config = ReplayConfig()
    fitting = int(config.buffer_gib * 2**30 / step_bytes)
    detail = (
        f"A stored step takes {step_bytes:,} bytes, so a replay buffer of {config.buffer_steps:,} "
        f"steps takes {step_bytes * config.buffer_steps / 2**20:,.0f} MiB."
    )
    if fitting >= config.buffer_steps:
        return Finding("memory", "ok", detail)
    detail += f" The default limit of {config.buffer_gib:g} GiB holds {fitting:,} steps."
    fix = "Shrink the observations and the state, or raise buffer_gib."
    return Finding("memory", "warning", detail, fix)


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    return f"always {low:.4g}" if low == high else f"from {low:.4g} to {high:.4g}"


def _choices(episode: list[Glimpse]) -> NDArray[np.int64]:
    """[T,N], before each step."""
    return np.stack([glimpse.choices for glimpse in episode[:-1]])


def _shown(play: Play) -> list[Glimpse]:
    """The frames that were acted on. The one after a termination may be blank."""
    return [glimpse for episode in play.episodes for glimpse in episode[:-1]]
