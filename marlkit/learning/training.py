"""`train`, `pretrain` and `finetune`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, cast

from marlkit.core.algorithm import Algorithm, OfflineConfig, OnlineConfig, find_algorithm
from marlkit.core.env import TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Seed, checked, configure
from marlkit.core.policy import Policy
from marlkit.core.policy_file import Origin
from marlkit.core.spec import TeamSpec
from marlkit.data.dataset import Dataset
from marlkit.data.policies import load_policy
from marlkit.envs.names import Label
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.checksums import data_checksum, sizes_checksum, weights_checksum
from marlkit.learning.jobs import Request, new_policy, online_source, seeded_torch
from marlkit.learning.loop import Callback
from marlkit.learning.options import check_network_options, check_same_network, with_preset
from marlkit.learning.run_folder import Folder, find_original_start
from marlkit.learning.settings import MAX_TASKS, EnvSource, JobKind, Settings
from marlkit.learning.sources import OfflineSource
from marlkit.learning.tasks import PaddingConfig, RewardConfig, RewardScales, task_key

Envs = EnvLike | Sequence[EnvLike]
Opened = Sequence[tuple[TeamEnv, Label]]


def train(
    algorithm: str | type[Algorithm],
    env: Envs,
    *,
    room: Envs = (),
    seed: int = 0,
    out: Folder = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Policy:
    """Learn a policy from scratch, in one environment or several.

    It is also made large enough for the environments in `room`. The `options` are the
    algorithm's, such as `steps` and `net`.
    """
    kind, seed = find_algorithm(algorithm), checked("seed", seed, Seed)
    provided, options = options, with_preset(kind, options, "train")
    request = Request(out, overwrite, resume, progress, callback)
    with _open_envs(env) as opened, seeded_torch(seed):
        origin = Origin(kind, opened[0][1].name)
        options = _defaults(origin, opened, {}) | options
        specs = [team.spec for team, _ in opened]
        policy, settings = _start("train", origin, specs, room, options, seed)
        check_network_options(policy.config, provided)
        return _learn_online(policy, kind, opened, options, settings, request)


def finetune(
    policy: Policy,
    env: Envs,
    *,
    seed: int = 0,
    out: Folder = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Policy:
    """Go on learning with the policy's own algorithm, in one environment or several.

    `policy` itself is not changed.
    """
    if not isinstance(policy, Policy) or policy.origin is None:
        raise MarlkitError("Only a policy that marlkit trained or pre-trained can be fine-tuned.")
    kind, seed = policy.origin.algorithm, checked("seed", seed, Seed)
    given, options = options, with_preset(kind, options, "finetune")
    check_same_network(policy, given)
    if resume and (start_file := find_original_start(policy.file, out)):
        policy = load_policy(start_file, kind).to(policy.input_device)
    learned_in = policy.origin.env if policy.origin else None
    request = Request(out, overwrite, resume, progress, callback, policy)
    with _open_envs(env) as opened, seeded_torch(seed):
        specs = [team.spec for team, _ in opened]
        for spec in specs:
            policy.check_room_for(spec, with_state=True)
        origin, pupil = Origin(kind, opened[0][1].name), deepcopy(policy)
        pupil.switch_to(specs[0])
        pupil.origin, pupil.report, pupil.file = origin, None, None
        pupil.reward_scales = policy.reward_scales or {task_key(learned_in, policy.task): 1.0}
        settings = Settings(
            job="finetune",
            algorithm=origin.algorithm_name,
            seed=seed,
            sizes=sizes_checksum(specs),
            learned_from=weights_checksum(policy),
        )
        options = _defaults(origin, opened, kind.finetune_options) | options
        return _learn_online(pupil, kind, opened, options, settings, request)


def pretrain(
    algorithm: str | type[Algorithm],
    data: Dataset | Sequence[Dataset],
    *,
    room: Envs = (),
    seed: int = 0,
    out: Folder = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Policy:
    """Learn a policy from one dataset, or from several. `act` then expects the first one's task.

    It is also made large enough for the environments in `room`.
    """
    kind, seed = find_algorithm(algorithm), checked("seed", seed, Seed)
    offline = kind.Pretraining or kind
    provided, options = options, with_preset(kind, options, "pretrain")
    config = cast(OfflineConfig, configure(offline.Config, options))
    datasets = _several(data)
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise MarlkitError("`data` must be a dataset, or a list of them: see load_dataset.")
    parts = [each.split(config.held_out, seed) for each in datasets] if config.held_out else []
    held_out, learned = zip(*parts, strict=True) if parts else ((), datasets)
    with seeded_torch(seed):
        specs, origin = [each.spec for each in datasets], Origin(kind, datasets[0].env)
        policy, settings = _start("pretrain", origin, specs, room, options, seed)
        check_network_options(policy.config, provided)
        settings = replace(
            settings,
            data=tuple(each.source for each in datasets),
            # It reads all of the data, and only a run's directory stores it.
            learned_from="" if out is None else data_checksum(datasets),
        )
        keys = [task_key(each.env, each.spec) for each in datasets]
        scales = RewardScales(policy, keys, configure(RewardConfig, options).reward_scales)
        scales.measure(learned, exactly=True)
        source = OfflineSource(offline(policy, config), config, scales, seed, learned, held_out)
        return Request(out, overwrite, resume, progress, callback).run(source, settings, options)


def _several(given: Any) -> list[Any]:
    several = list(given) if isinstance(given, list | tuple) else [given]
    if len(several) > MAX_TASKS:
        raise MarlkitError(f"A run takes up to {MAX_TASKS:,} tasks. See join_datasets.")
    return several


@contextmanager
def _open_envs(env: Envs) -> Iterator[Opened]:
    if not _several(env):
        raise MarlkitError("`env` must be an environment, or a list of at least one.")
    with ExitStack() as stack:
        yield [stack.enter_context(open_env(each)) for each in _several(env)]


def _defaults(origin: Origin, opened: Opened, own: Mapping[str, Any]) -> dict[str, Any]:
    """What the first environment suggests, under `own`. Each task gets the default steps."""
    suggested = opened[0][1].suggested_for(origin.algorithm_name)
    defaults = {**suggested, **own}
    # An environment that asks for less is slow, or has large observations.
    for name in {"steps", "round_steps"} & suggested.keys():
        defaults[name] = min(defaults[name], suggested[name])
    if "lr" in own:
        # Between two rounds of one task, the others' updates add up like a random walk.
        defaults["lr"] /= len(opened) ** 0.5
    config = configure(origin.algorithm.Config, defaults)
    is_online = isinstance(config, OnlineConfig)
    return defaults | ({"steps": asdict(config)["steps"] * len(opened)} if is_online else {})


def _start(
    job: JobKind,
    origin: Origin,
    tasks: Sequence[TeamSpec],
    room: Envs,
    options: Mapping[str, Any],
    seed: int,
) -> tuple[Policy, Settings]:
    """A new policy for `tasks`, with `room` for more."""
    padding, specs, names = configure(PaddingConfig, options), list(tasks), []
    for env in _several(room):
        with open_env(env) as (team, label):
            specs.append(team.spec)
            names.append(label.name)
    if padding.padding == "end" or not origin.algorithm.Policy.aligns:
        specs = [spec.without_blocks() for spec in specs]
    _check_alignment(specs, len(tasks))
    policy = new_policy(origin.algorithm, TeamSpec.union(specs), options)
    policy.switch_to(tasks[0])
    policy.origin = origin
    policy.leave_room(tasks)
    return policy, Settings(
        job=job,
        algorithm=origin.algorithm_name,
        room=tuple(names),
        seed=seed,
        options=asdict(padding),
        sizes=sizes_checksum([policy.spec, *tasks]),
    )


def _check_alignment(specs: Sequence[TeamSpec], task_count: int) -> None:
    """Raise if a task without blocks would prevent the alignment of those that have them."""
    layouts = {spec.blocks for spec in specs} - {()}
    # One layout of the same width as every task needs neither padding nor alignment.
    if not layouts or len(layouts) == len({spec.features for spec in specs}) == 1:
        return
    for index, spec in enumerate(specs):
        if not spec.blocks:
            name = f"Task {index + 1}" if index < task_count else f"room[{index - task_count}]"
            raise MarlkitError(
                f"{name} declares no blocks, so its {spec.features} features cannot be aligned "
                "with those of the tasks that do. Give a dataset its environment's blocks with "
                "load_dataset(path, env=...) (--env), or pad without alignment: padding='end'."
            )


def _learn_online(
    policy: Policy,
    kind: type[Algorithm],
    opened: Opened,
    options: Mapping[str, Any],
    settings: Settings,
    request: Request,
) -> Policy:
    keys = [task_key(label.name, team.spec) for team, label in opened]
    # Two environments are two tasks, though nothing may tell them apart.
    keys = [f"{key}#{n}" if key in keys[:n] else key for n, key in enumerate(keys)]
    teams = [team for team, _ in opened]
    source = online_source(kind, policy, teams, keys, options, settings.seed)
    envs = tuple(EnvSource(label.name, team.max_copies, label.checksum) for team, label in opened)
    return request.run(source, replace(settings, envs=envs), options)
