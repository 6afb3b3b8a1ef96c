"""`load_policy`, for marlkit's files and those of other tools."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from torch import Tensor

from marlkit.core.algorithm import Algorithm, find_algorithm
from marlkit.core.devices import Device, find_device
from marlkit.core.errors import MarlkitError
from marlkit.core.files import damaged, read_tensors
from marlkit.core.options import configure
from marlkit.core.policy import Policy
from marlkit.core.policy_file import POLICY_FILE, Origin, PolicyHeader, restore_policy
from marlkit.core.registry import ALGORITHMS, plugin_names
from marlkit.data.lfs_pointers import report_lfs_pointers
from marlkit.data.pymarl_agent import AGENT_FILE, check_not_run_directory, read_agent_file
from marlkit.data.shards import check_stored_spec
from marlkit.data.state_dicts import is_plain_pickle, is_plain_safetensors
from marlkit.data.torch_file import is_torch_file
from marlkit.envs.opening import EnvLike, open_env
from marlkit.nets.actor import NetworkPolicy
from marlkit.nets.pymarl import IMPORTED, ImportedPolicy

MAX_FILE_BYTES = 8 << 30
"""Room for the most weights that a policy may have, at double precision."""
MAX_SETTINGS_LENGTH = 1 << 16


def load_policy(
    path: str | PathLike[str],
    algorithm: type[Algorithm] | None = None,
    *,
    env: EnvLike | None = None,
    inputs: str | Sequence[str] | None = None,
    logits: bool | None = None,
    device: Device = "cpu",
) -> Policy:
    """Read a policy file, a run folder, or PyMARL's or EPyMARL's agent.th or its folder.

    Args:
        path: The file or folder.
        algorithm: The class of an algorithm that is not an installed plugin.
        env: An environment that the policy must fit. An agent.th needs it to `act` or `save`.
        inputs: What an agent.th reads, out of "obs", "last_action" and "agent_id". By default,
            the default of PyMARL or EPyMARL that has the width of its first layer.
        logits: Whether an agent.th gives logits to sample from, and not values. By default,
            whether it was saved with a critic: in the file, or as critic.th or agent_opt.th.
        device: Where it is to run: "cpu", "cuda", or "auto" for a GPU if there is one.
    """
    place = find_device(device)
    file = _policy_file(Path(path))
    with report_lfs_pointers(file):
        policy = _read_policy_file(file, algorithm, inputs, logits)
    policy.to(place)
    if env is None:
        return policy
    with open_env(env) as (team, _):
        return policy.fitted_to(team.spec)


def _policy_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = [path / POLICY_FILE, path / AGENT_FILE]
    existing = [file for file in files if file.exists()]
    if not existing:
        check_not_run_directory(path)
    return (existing or files)[0]


def _read_policy_file(
    file: Path,
    algorithm: type[Algorithm] | None,
    inputs: str | Sequence[str] | None,
    logits: bool | None,
) -> Policy:
    if file.is_file() and file.stat().st_size > MAX_FILE_BYTES:
        raise damaged(file, "policy", f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
    policy: Policy
    if is_torch_file(file) or is_plain_safetensors(file):
        policy = read_agent_file(file, inputs, logits)
    elif is_plain_pickle(file):
        cause = "it is a Python pickle. Save an agent with torch.save(module.state_dict(), path)"
        raise damaged(file, "policy", cause)
    else:
        policy = _read_own_file(file, algorithm)
        if inputs is not None or logits is not None:
            raise MarlkitError(f"`inputs` and `logits` are for an agent.th, which {file} is not.")
    if algorithm is not None and policy.origin is None:
        raise MarlkitError(f"`algorithm` does not apply to {file}, an imported agent. Omit it.")
    return policy


def _read_own_file(file: Path, algorithm: type[Algorithm] | None) -> Policy:
    header, weights = read_tensors(file, "policy", PolicyHeader)
    if len(repr((header.algorithm, header.env, header.options))) > MAX_SETTINGS_LENGTH:
        raise damaged(file, "policy", f"its settings pass {MAX_SETTINGS_LENGTH:,} characters")
    if header.algorithm == IMPORTED:
        return _restore(file, ImportedPolicy, header, weights)
    if algorithm is None and header.algorithm not in plugin_names(ALGORITHMS):
        raise MarlkitError(
            f"{file} needs the algorithm {header.algorithm!r}. Install its plugin, "
            "or pass the class: load_policy(path, algorithm=...)."
        )
    algorithm = find_algorithm(algorithm or header.algorithm)
    policy = _restore(file, algorithm.Policy, header, weights)
    policy.origin = Origin(algorithm, header.env)
    return policy


def _restore(
    file: Path, kind: type[Policy], header: PolicyHeader, weights: Mapping[str, Tensor]
) -> Policy:
    try:
        check_stored_spec(header.spec)
        check_stored_spec(header.task)
        if issubclass(kind, NetworkPolicy):
            # Even without their weights, a network for each of many agents takes long to build.
            config = configure(kind.Config, header.options)
            if not config.shared and header.spec.size * config.layers > len(weights):
                raise ValueError("its weights do not match its options")
    except ValueError as error:
        raise damaged(file, "policy", str(error).rstrip(".")) from None
    policy = restore_policy(file, kind, header, weights)
    try:
        header.spec.check_room_for(header.task, with_state=policy.reads_state)
    except MarlkitError:
        raise damaged(file, "policy", "it has no room for its own task") from None
    return policy
