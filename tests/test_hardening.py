"""`harden`, and noise in ordinary training."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marlkit
from helpers import ALGORITHMS, Scripted, same_weights
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.cli.main import main
from marlkit.core.env import ABORTED
from marlkit.experiments.hardening_report import compare_returns
from marlkit.learning.rollout import Outcomes
from marlkit.testing import MemoryProbe
from marlkit_policies.mappo import MAPPO
from oracles import Game, sign

QUICK = {"updates": 2, "steps": 50, "episodes": 2, "width": 8, "attempts": 1}


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr("marlkit.smoothing.distillation.ROUND_STEPS", 100)


def corridor():
    """It shows +1, −1, +1, and pays for naming the sign."""
    game = Game(
        [[[1, 0]], [[-1, 0]], [[1, 0]]], [[0, 1], [1, 0], [0, 1]], [[1, 1], [2, 2], [-1, -1]], 3, 0
    )
    game.max_copies = 256
    return game.face()


def brittle(features):
    """Right on the path, and wrong as soon as the second feature moves."""
    return sign(features[..., :1] + 50 * features[..., 1:])


def harden_rejected(*arguments, **options):
    with pytest.warns(UserWarning, match="Hardening returned the teacher"):
        policy = marlkit.harden(*arguments, **options)
    assert (policy.report.accepted, policy.report.kept) == (False, False)
    return policy


def test_a_brittle_teacher_gives_a_student_with_a_large_radius(tmp_path):
    student = marlkit.harden(brittle, corridor, 0.2, updates=100, steps=2000, out=tmp_path)
    before, after = (
        SmoothedPolicy(policy, 0.2, seed=0).certify_return(corridor, [0.4]).bounds[0.4]
        for policy in (brittle, marlkit.load_policy(tmp_path))
    )
    assert (before, after) == (0, 3)
    assert (student.report.kept, student.report.practised, student.window) == (True, True, 1)
    assert student.report.teacher_radius < 0.02 < 0.4 < student.report.hardened_radius
    saved = json.loads((tmp_path / "hardening.json").read_text())
    assert (saved["version"], saved["teacher_return"], saved["hardened_return"]) == (1, 3, 3)


def test_the_student_learns_what_to_do_after_a_near_miss():
    """A slip at the first step leads to a state that the teacher never visits."""
    seen = [[[0.1, 0]], [[0.1, 5]], [[0.1, -5]]]
    game = Game(seen, [[0, 0], [0, 1], [1, 0]], [[2, 1], [-1, -1], [-1, -1]], 2, 0)

    def teacher(features):
        return sign(features[..., :1] + features[..., 1:])

    student = marlkit.harden(teacher, game.face(), updates=50, steps=0, previous_action=False)
    assert [student.act({"a": each[0]})[0]["a"] for each in seen] == [1, 1, 0]


class Remembers(marlkit.Policy):
    def initial_memory(self, episodes, agents):
        return (torch.zeros(episodes, agents, 2),)

    def forward(self, observation, memory):
        totals = memory[0][:, None] + observation.features.cumsum(1)
        return totals, (totals[:, -1],)


def test_a_loss_is_reported_and_a_student_with_memory_avoids_it():
    teacher = Remembers(marlkit.collect(sign, MemoryProbe, 1).spec)
    report = harden_rejected(teacher, MemoryProbe, updates=60, steps=0).report
    assert 0.3 <= report.teacher_return - report.hardened_return < 0.7
    report = marlkit.harden(teacher, MemoryProbe, updates=60, steps=0, net="gru", width=32).report
    assert (report.kept, report.hardened_return) == (True, 1)


def test_few_episodes_do_not_hide_a_loss():
    teacher = Remembers(marlkit.collect(sign, MemoryProbe, 1).spec)
    report = harden_rejected(teacher, MemoryProbe, seed=1, updates=2, steps=0, episodes=1).report
    assert report.episodes == 100


def test_max_return_loss_accepts_the_reported_trade(tmp_path):
    harden = partial(marlkit.harden, brittle, corridor, 3.0, updates=2, steps=0, width=8)
    policy = harden_rejected(*harden.args, **harden.keywords, out=tmp_path)
    report = policy.report
    assert marlkit.evaluate(policy, corridor).mean_return == report.teacher_return == 3
    assert report.random_return == pytest.approx(1.5, abs=0.2)
    assert report.required_return_loss == report.loss_bound / (3 - report.random_return)
    assert {file.name for file in tmp_path.glob("[!.]*")} == {"hardening.json"}
    assert report.to_dict().items() <= json.loads((tmp_path / "hardening.json").read_text()).items()

    offered = float(re.search(r"--max-return-loss ([\d.]+)", report.summary())[1])
    student = harden(max_return_loss=offered)
    assert student.report == replace(report, accepted=True, max_return_loss=offered)
    assert marlkit.evaluate(student, corridor).mean_return == report.unsmoothed_return
    harden_rejected(*harden.args, **harden.keywords, max_return_loss=offered - 0.002)


def test_a_teacher_that_cannot_be_saved_does_not_delete_the_previous_run(tmp_path):
    previous = marlkit.train("vdn", corridor, steps=10, out=tmp_path)
    with pytest.raises(MarlkitError, match=r"still holds its previous run.*--max-return-loss"):
        marlkit.harden(brittle, corridor, 3.0, updates=2, steps=0, out=tmp_path, overwrite=True)
    assert same_weights(marlkit.load_policy(tmp_path), previous)
    assert not (tmp_path / "hardening.json").exists()


@pytest.mark.filterwarnings("ignore:Hardening returned the teacher")
@pytest.mark.parametrize("max_return_loss", [0, 10])
def test_hardening_in_place_keeps_the_teacher(tmp_path, max_return_loss):
    data = marlkit.collect(sign, corridor, 10, greedy=True)
    teacher = marlkit.pretrain("bc", data, updates=50, net="mlp", lr=0.01, out=tmp_path)
    options = {"updates": 1, "steps": 0, "max_return_loss": max_return_loss}
    policy = marlkit.harden(teacher, corridor, 3.0, out=tmp_path, overwrite=True, **options)
    assert policy.report.accepted == bool(max_return_loss)
    assert (policy.origin.algorithm is MAPPO) == policy.report.accepted
    assert teacher.report is None
    assert same_weights(marlkit.load_policy(tmp_path / "start.safetensors"), teacher)
    assert same_weights(marlkit.load_policy(tmp_path), policy if max_return_loss else teacher)


def test_a_rejected_student_leaves_an_imported_agent_in_the_output_directory(tmp_path):
    weights = {"fc1.weight": torch.tensor([[-1.0, 0], [1, 0]])}
    weights |= {f"{layer}.weight": torch.eye(2) for layer in ("rnn", "fc2")}
    weights |= {f"{layer}.bias": torch.zeros(2) for layer in ("fc1", "rnn", "fc2")}
    torch.save(weights, tmp_path / "agent.th")
    teacher = marlkit.load_policy(tmp_path / "agent.th", inputs="obs")
    harden_rejected(teacher, corridor, 3.0, updates=1, steps=0, out=tmp_path / "out")
    assert marlkit.evaluate(marlkit.load_policy(tmp_path / "out"), corridor).mean_return == 3


def make_outcomes(returns, won=-1):
    returns = np.asarray(returns, float)
    return Outcomes(returns, returns, np.broadcast_to(won, returns.shape), returns)


@pytest.mark.parametrize(
    ("teacher", "vote", "unsmoothed", "expected"),
    [
        (10, 10, 10, 0),
        (0.1 + 0.2, 0.3, 0.3, 0),
        (10, 11, 12, 0),
        (10, 9.99, 10, 0.001),
        (10, 11, 8, 0.2),
        (-1, -1, -1, 0),
        (-1, -2, -1, np.inf),
    ],
)
def test_a_deterministic_loss_is_exact(teacher, vote, unsmoothed, expected):
    plays = (make_outcomes([value] * 100) for value in (teacher, 0, vote, unsmoothed))
    assert compare_returns(*plays, alpha=0.01).required_return_loss == pytest.approx(expected)


def test_a_loss_within_sampling_error_is_rejected_and_a_clear_gain_is_accepted():
    rng = np.random.default_rng(0)

    def compute_acceptance_rate(gain):
        accepted = []
        for teacher, student in rng.normal(10, 1, (100, 2, 100)):
            plays = map(make_outcomes, (teacher, 0 * teacher, student + gain, student + gain))
            accepted.append(compare_returns(*plays, alpha=0.01).required_return_loss == 0)
        return np.mean(accepted)

    assert compute_acceptance_rate(-0.1) <= 0.01
    assert compute_acceptance_rate(0.8) >= 0.99


def test_an_aborted_episode_does_not_count_as_a_gain():
    student = make_outcomes([0] * 40 + [-6] * 60, [ABORTED] * 40 + [0] * 60)
    teacher, random = make_outcomes([-5] * 100), make_outcomes([-15] * 100)
    comparison = compare_returns(teacher, random, student, student, alpha=0.01)
    assert (comparison.episodes, comparison.required_return_loss) == (60, 0.1)


def test_the_command_takes_one_sigma(capsys):
    assert main(["harden", "run", "--sigma", "0.1,0.2,0.3"]) == 2
    assert "one --sigma, and got 0.1, 0.2, 0.3" in capsys.readouterr().err


class Counts(marlkit.Policy):
    """It plays 0, 0, 0, 1 by its clock."""

    def forward(self, observation, memory):
        return sign(observation.step[..., None, None] - 2.5), ()


def test_practice_wins_back_what_distillation_cannot_copy():
    """A copy of the teacher plays 0 throughout, and earns 0."""

    def env():
        leads_to = [[1, 1], [2, 2], [3, 3], [-1, -1]]
        game = Game([[[0, 0]]] * 4, [[0, 0], [0, 0], [0, 0], [0, 1]], leads_to, 4, 0)
        game.max_copies = 256
        return game.face()

    teacher, effort = Counts(env().team.spec), {"updates": 100, "width": 16, "episodes": 10}
    assert harden_rejected(teacher, env, steps=0, **effort).report.loss_bound == 1
    assert marlkit.harden(teacher, env, steps=60_000, **effort).report.hardened_return == 1


def test_the_third_attempt_finds_a_plan_that_the_copy_hides():
    """The teacher's 0, 0, 0, 1 pays, and so does 1, 1, which alone needs no clock."""

    def env():
        leads_to = [[1, 4], [2, -1], [3, -1], [-1, -1], [-1, -1]]
        rewards = [[0, 0], [0, 0], [0, 0], [0.9, 1], [0, 1]]
        game = Game([[[0, 0]]] * 5, rewards, leads_to, 4, 0)
        game.max_copies = 256
        return game.face()

    teacher = Counts(env().team.spec)
    effort = {"updates": 100, "width": 16, "episodes": 10, "previous_action": False}
    report = harden_rejected(teacher, env, steps=20_000, attempts=2, **effort).report
    assert report.hardened_return == pytest.approx(0.9)
    assert marlkit.harden(teacher, env, steps=20_000, **effort).report.hardened_return == 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_plugin_hardens_repeatably_into_a_student_without_a_clock(
    trained, algorithm, monkeypatch
):
    monkeypatch.setattr("marlkit.experiments.hardening.MIN_EPISODES", 2)
    monkeypatch.setattr("marlkit.experiments.hardening.RADIUS_SAMPLES", 100)
    env, teacher = marlkit.make_env("Switch2-v0", max_steps=6), trained(algorithm, state=True)
    weights = {name: weight.clone() for name, weight in teacher.state_dict().items()}
    student, again = (marlkit.harden(teacher, env, net="transformer", **QUICK) for _ in range(2))
    assert student.report.accepted
    assert same_weights(student, again)
    assert all(torch.equal(weights[name], now) for name, now in teacher.state_dict().items())
    assert (student.config.position, student.reads_state) == ("none", False)
    assert marlkit.finetune(student, env, steps=10).report is None


def test_agents_may_differ_and_come_and_go():
    def env():
        return Scripted(
            {"a": (0, 3), "b": (1, 2)},
            {"a": spaces.Box(0, 1, (3,))},
            {"a": spaces.Discrete(3, start=-1)},
            mask=lambda env, agent: np.int8([1, env.steps % 2, 1][: 2 + (agent == "a")]),
        )

    student = marlkit.harden(torch.nn.Identity(), env, **QUICK)
    assert (student.report.teacher_return, student.report.hardened_return) == (5, 5)


def test_mistakes_are_named_before_any_work():
    for options, message in [
        ({"sigma": 0}, "sigma"),
        ({"sigma": [0.1, 0.2]}, "sigma must be one number"),
        ({"max_return_loss": -0.1}, "max_return_loss=-0.1 is not valid"),
        ({"max_return_los": 0.1}, "Did you mean 'max_return_loss'"),
        ({"position": "learned"}, "'position' of train does not apply to harden"),
        ({"lr": 0.1}, "'lr' of train does not apply to harden"),
        ({"resume": True}, "'resume' of train does not apply to harden"),
        ({"stesp": 1}, "Did you mean 'steps'"),
        ({"net": "lstm"}, "Unknown net"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            marlkit.harden(brittle, corridor, **options)


def test_noise_in_training_teaches_a_policy_to_rely_on_the_sturdy_feature():
    """One feature is faint and never wrong. The other is plain, and wrong one time in ten."""

    def env():
        def see(agent, step):
            made.cue = made.rng.integers(2) if step == 0 else made.cue
            side = 2 * made.cue - 1
            return [0.05 * side, side * (-1 if made.rng.random() < 0.1 else 1)]

        made = Scripted({"a": (0, 1)}, see=see, reward=lambda *x: float(x[2] == made.cue))
        return made

    def follows_faint(noise):
        options = {"steps": 6000, "round_steps": 200, "net": "mlp", "lr": 0.01, "noise": noise}
        return marlkit.train("vdn", env, **options).act({"a": [0.05, -1]})[0]["a"] == 1

    assert (follows_faint(0), follows_faint(0.3)) == (True, False)


def test_held_noise_stays_for_an_episode_and_fresh_noise_does_not():
    seen = []

    class Watching(MAPPO):
        def prepare(self, batch):
            seen.append(batch.observation.features[:, :3].numpy())
            assert not batch.states.any()
            return super().prepare(batch)

    def spreads(**noise):
        seen.clear()
        marlkit.train(Watching, lambda: Scripted(see=lambda *_: [0, 0]), steps=900, **noise)
        features = np.concatenate(seen)
        return features.std(), np.diff(features, axis=1).std() / 2**0.5

    assert spreads(held_noise=0.5) == pytest.approx((0.5, 0), abs=0.04)
    assert spreads(noise=0.5) == pytest.approx((0.5, 0.5), abs=0.04)
