"""Distil a policy into one that certifies at larger radii."""

import warnings
from argparse import Namespace

import marlkit
from marlkit.cli.learning import add_learning, learning_settings
from marlkit.cli.parsing import Parser, StoreOption
from marlkit.cli.policies import add_policy_and_env, add_pymarl_options, load_policy_and_env
from marlkit.cli.shared import Output, output_folder
from marlkit.core.errors import MarlkitError


def add_arguments(parser: Parser) -> None:
    add_policy_and_env(parser)
    parser.add_numbers("--sigma", "the noise to prepare for, one value (default: 0.1)")
    parser.add_argument(
        "--max-return-loss",
        action=StoreOption,
        help="the return that the student may lose, as a fraction of the teacher's gain over "
        "random play; beyond it, the teacher is returned (default: 0)",
    )
    add_learning(parser, "--steps", "team steps of practice (default: 400000)")
    add_pymarl_options(parser)
    parser.epilog = (
        "More flags: --attempts, --updates and --episodes, and the student's --net, --width, "
        "--layers, --shared and --previous-action."
    )


def run(arguments: Namespace) -> Output:
    from marlkit.core.policy_file import POLICY_FILE
    from marlkit.reports.robustness import certify_steps

    sigma, *other_sigmas = arguments.sigma or [0.1]
    if other_sigmas:
        raise MarlkitError(
            f"harden trains one student for one --sigma, and got {', '.join(arguments.sigma)}. "
            "Run it once for each value."
        )
    teacher, env = load_policy_and_env(arguments)
    out = output_folder(arguments, arguments.policy.stem, "hardened")
    with warnings.catch_warnings():
        # The output has the same text.
        warnings.filterwarnings("ignore", "Hardening returned the teacher")
        policy = marlkit.harden(teacher, env, sigma, **learning_settings(arguments, out))
    report = policy.report
    fields = {"env": env.env, "out": str(out), **report.to_dict(), "certificate": None}
    lines = [report.summary()]
    if report.accepted or report.teacher_radius is not None:
        smoothed = marlkit.SmoothedPolicy(policy, sigma)
        findings = certify_steps([smoothed], env, seed=arguments.seed, progress=True)
        findings.save(out, env)
        fields["certificate"] = findings.certificates[0].to_dict()
        lines.append(findings.summary())
    if (out / POLICY_FILE).exists():
        lines.append(f"Saved to {out}")
    else:
        lines.append(f"Saved the report to {out}, without a policy: this teacher cannot be saved.")
    return Output(fields, "\n".join(lines))
