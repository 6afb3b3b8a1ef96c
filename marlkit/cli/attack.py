"""Measure a policy's return while its observations are attacked."""

from argparse import Namespace

from marlkit.cli.parsing import Parser
from marlkit.cli.policies import (
    add_policy_and_env,
    add_pymarl_options,
    add_sigma_note,
    add_smoothing,
    load_policy_and_env,
    smoothed_at_each_sigma,
)
from marlkit.cli.shared import Output, add_out, add_seed, given, lock_output_directory, reject_flags
from marlkit.core.errors import MarlkitError


def add_arguments(parser: Parser) -> None:
    add_policy_and_env(parser)
    parser.add_numbers("--radius", "the ℓ2 norm for each agent at each step; several make a curve")
    parser.add_numbers("--budget", "the ℓ2 norm for an episode, over all agents and steps")
    parser.add_argument("--method", default="pgd", help="pgd (default), random, or pgd,random")
    parser.add_argument("--agents", help="those attacked, such as agent_0,agent_2 (default: all)")
    add_smoothing(parser, "default: attack the policy itself", "default: 1001")
    parser.add_argument("--episodes", help="how many to play (default: 10)")
    parser.add_argument("--iterations", help="PGD's steps for each observation (default: 20)")
    parser.add_argument("--draws", help="noisy copies behind each gradient (default: 32)")
    parser.add_argument("--same-start", action="store_true", help="start every episode from --seed")
    add_seed(parser, "the episodes and the attacker")
    add_out(parser)
    add_pymarl_options(parser)


def run(arguments: Namespace) -> Output:
    from marlkit.reports.robustness import attack_each

    methods = list(dict.fromkeys(arguments.method.split(",")))
    if methods == ["random"]:
        reject_flags(arguments, ["iterations", "draws"], "is for --method pgd, and not random.")
    if arguments.sigma is None:
        smoothing_flags = ["votes", "noise_seed", "draws"]
        reject_flags(arguments, smoothing_flags, "is for a smoothed policy. Add --sigma.")
    if arguments.budget and len(arguments.radius or []) > 1:
        raise MarlkitError("With --budget, give at most one --radius.")
    policy, env = load_policy_and_env(arguments)
    victims = smoothed_at_each_sigma(policy, env, arguments, {}) if arguments.sigma else [policy]
    out = lock_output_directory(arguments, arguments.policy.stem, "attacked")
    limits = [
        {"radius": radius, "budget": budget}
        for budget in arguments.budget or [None]
        for radius in arguments.radius or [None]
    ]
    options = given(arguments, "episodes", "iterations", "draws", "same_start", "seed")
    agents = arguments.agents and arguments.agents.split(",")
    options |= {"agents": agents, "progress": True}
    findings = attack_each(victims, env, methods, limits, out, **options)
    fields = {"env": env.env, "out": str(out), "attacks": findings.to_dict()["attacks"]}
    return add_sigma_note(Output(fields, f"{findings.summary()}\nSaved to {out}"), arguments)
