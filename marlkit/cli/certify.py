"""Prove how much observation noise a policy withstands, and what it still earns."""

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

OPTIONS = {
    "steps": ("radius", "method"),
    "return": (
        "radii",
        "method",
        "horizon",
        "least_reward",
        "seconds",
        "memory_gib",
        "value_limits",
    ),
    "expected-return": ("budgets", "min_return", "episodes"),
}
SETTINGS = {
    "steps": ("samples", "beta"),
    "return": ("samples", "beta", "attack_episodes"),
    "expected-return": ("attack_episodes",),
}
"""The other flags that only some kinds take."""


def add_arguments(parser: Parser) -> None:
    add_policy_and_env(parser)
    for kind, meaning in {
        "steps": "each action of one episode (default)",
        "return": "the least return of one episode, by tree search",
        "expected-return": "the mean return and win rate, from many episodes",
    }.items():
        parser.add_argument(
            f"--{kind}", dest="kinds", action="append_const", const=kind, help=meaning
        )
    add_smoothing(parser, "default: 0.1", "default: 1001, or 1 with --expected-return")
    parser.add_argument("--samples", help="noisy copies for the certificate (default: 10000)")
    parser.add_argument("--alpha", help="the chance that any claim is false (default: 0.01)")
    parser.add_argument(
        "--beta", help="the chance that one vote strays (default: a share of alpha)"
    )
    parser.add_argument("--scope", help="history (default), or step to trust the policy's memory")
    parser.add_argument("--method", help="sound (default); for comparison, paper or crop")
    parser.add_argument("--radius", help="steps: stop sampling once this much is proved")
    parser.add_numbers("--radii", "return: for each agent and step (default: σ/4 to 2σ)")
    parser.add_argument("--horizon", help="return: steps to count (default: the time limit)")
    parser.add_argument("--least-reward", help="return: no step earns less (default: set by ENV)")
    parser.add_argument("--seconds", help="return: the limit for each σ (default: 30)")
    parser.add_argument("--memory-gib", help="return: the limit on memory (default: 2)")
    parser.add_numbers("--value-limits", "return: CROP's least and largest value")
    parser.add_numbers("--budgets", "expected return: for a whole episode (default: σ/4 to 2σ)")
    parser.add_argument("--min-return", help="expected return: no episode earns less")
    parser.add_argument("--episodes", help="expected return: how many to play (default: 1000)")
    parser.add_argument(
        "--attack-episodes",
        help="of PGD beside each bound on a return (default: 3, or 32 for a mean)",
    )
    add_seed(parser, "the episodes")
    add_out(parser)
    add_pymarl_options(parser)


def run(arguments: Namespace) -> Output:
    from marlkit.reports.robustness import certify_each, smoothing_defaults

    kind = _kind(arguments)
    _reject_inapplicable_flags(arguments, kind)
    policy, env = load_policy_and_env(arguments)
    settings = smoothing_defaults(kind) | given(arguments, "samples", "alpha", "beta", "scope")
    policies = smoothed_at_each_sigma(policy, env, arguments, settings)
    out = lock_output_directory(arguments, arguments.policy.stem, "certified")
    options = given(arguments, "seed", "attack_episodes", *OPTIONS[kind])
    findings = certify_each(policies, env, kind, out, progress=True, **options)
    fields = findings.to_dict()
    if len(policies) == 1:
        fields |= fields.pop("certificates")[0]
    fields = {"env": env.env, "out": str(out), **fields}
    return add_sigma_note(Output(fields, f"{findings.summary()}\nSaved to {out}"), arguments)


def _kind(arguments: Namespace) -> str:
    kind, *others = set(arguments.kinds or ["steps"])
    if others:
        raise MarlkitError("Give one of --steps, --return and --expected-return.")
    return str(kind)


def _reject_inapplicable_flags(arguments: Namespace, kind: str) -> None:
    takes = {each: (*OPTIONS[each], *SETTINGS[each]) for each in OPTIONS}
    for name in (name for names in takes.values() for name in names if name not in takes[kind]):
        owners = " or ".join(f"--{each}" for each in takes if name in takes[each])
        reject_flags(arguments, [name], f"is for {owners}, and not --{kind}.")
    if arguments.method == "crop" and kind != "return":
        raise MarlkitError(f"--method crop is for --return, and not --{kind}.")
    if arguments.method == "paper":
        names = ["beta", "scope", "memory_gib"]
        reject_flags(arguments, names, "does not apply to --method paper.")
    if (arguments.method == "crop" or arguments.horizon) and arguments.attack_episodes != "0":
        cause = "--horizon" if arguments.horizon else "--method crop"
        reason = f"does not apply with {cause}, whose bounds no attack is comparable with."
        reject_flags(arguments, ["attack_episodes"], reason)
