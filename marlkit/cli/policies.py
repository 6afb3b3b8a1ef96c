"""What the commands that read policies share."""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

import marlkit
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_copies, copies_of, given
from marlkit.core.errors import MarlkitError
from marlkit.envs.name_options import check_stored_name

POLICY = "a run folder, a policy file, or a network of your own as FILE.py:NAME"


def add_policy_and_env(parser: Parser) -> None:
    parser.add_argument("policy", metavar="POLICY", type=Path, help=POLICY)
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="default: the environment that it learned in"
    )
    parser.add_argument("--device", help="where the policy runs: cpu (default), cuda or auto")
    parser.set_defaults(inputs=None, logits=None)
    add_copies(parser)


def add_pymarl_options(parser: Parser) -> None:
    parser.add_argument(
        "--inputs", help="what an agent.th reads, such as obs,agent_id (default: from its width)"
    )
    parser.add_argument(
        "--logits",
        action=BooleanOptionalAction,
        help="whether an agent.th gives logits (default: if a critic.th lies beside it)",
    )


def load(arguments: Namespace) -> Any:
    """A marlkit policy, or a plain module or function."""
    from marlkit.data.own_network import load_own_network, names_own_network

    settings = given(arguments, "inputs", "logits", "device")
    if not names_own_network(arguments.policy):
        return marlkit.load_policy(arguments.policy, **settings)
    if given(arguments, "inputs", "logits"):
        raise MarlkitError("--inputs and --logits are for an agent.th.")
    return load_own_network(arguments.policy, **settings)


def load_policy_and_env(arguments: Namespace) -> tuple[Any, "marlkit.Copies"]:
    policy = load(arguments)
    is_ours = isinstance(policy, marlkit.Policy)
    env = arguments.env or (is_ours and policy.origin and policy.origin.env)
    if not env:
        raise MarlkitError(f"{arguments.policy} does not name its environment. Add ENV after it.")
    if not arguments.env:
        check_stored_name(env, arguments.policy)
    copies = copies_of(env, arguments)
    if arguments.env and is_ours and policy.spec.blocks:
        with marlkit.open_env(copies) as (team, _):
            policy = policy.fitted_to(team.spec)
    return policy, copies


def add_smoothing(parser: Parser, sigma_default: str, votes_default: str) -> None:
    parser.add_sigmas(f"the noise's standard deviation ({sigma_default})")
    parser.add_argument("--votes", help=f"noisy copies that choose each action ({votes_default})")
    parser.add_argument("--noise-seed", help="makes the noise repeatable (default: fresh entropy)")


def smoothed_at_each_sigma(
    policy: Any, env: "marlkit.Copies", arguments: Namespace, settings: dict[str, Any]
) -> list["marlkit.SmoothedPolicy"]:
    settings = settings | given(arguments, "votes") | {"seed": arguments.noise_seed}
    first_sigma, *sigmas = arguments.sigma or [0.1]
    # A policy that is played in the environment that it names is fitted to it already.
    first = marlkit.SmoothedPolicy(policy, first_sigma, env=arguments.env and env, **settings)
    return [first, *(marlkit.SmoothedPolicy(first.policy, sigma, **settings) for sigma in sigmas)]


def add_sigma_note(output: Output, arguments: Namespace) -> Output:
    """Begin `output` with the meaning of several values of --sigma, if there are several."""
    if len(arguments.sigma or ()) < 2:
        return output
    note = (
        f"--sigma has {len(arguments.sigma)} values ({', '.join(arguments.sigma)}). Each is a "
        "separate run with that σ on every feature of every agent, and not a σ for one feature."
    )
    return Output(output.fields | {"note": note}, f"{note}\n\n{output.text}")
