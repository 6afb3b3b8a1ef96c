"""`check_policy` passes the built-in algorithms, and finds one planted fault at a time."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import marlkit
from helpers import NETS
from marlkit import MarlkitError
from marlkit.cli.main import main
from marlkit.core.registry import ALGORITHMS, plugin_names
from marlkit.testing import MaskProbe, check_policy


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("algorithm", plugin_names(ALGORITHMS))
def test_every_built_in_algorithm_passes(algorithm, net):
    varied = {"shared": net != "gru", "state": net == "transformer"}
    varied |= {"context": 3} if net == "transformer" else {}
    check = check_policy(algorithm, net=net, width=8, **varied)
    assert {finding.status for finding in check.findings} == {"ok"}, check.summary()


class Sums(marlkit.Policy):
    """A sound policy: each agent's scores follow the running sum of what it has seen."""

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.layer = nn.Linear(spec.features, spec.actions)

    def initial_memory(self, episodes, agents):
        return (torch.zeros(episodes, agents, self.spec.features),)

    def forward(self, observation, memory):
        sums = memory[0][:, None] + observation.features.cumsum(1)
        return self.adjust(self.layer(sums), observation, memory), (sums[:, -1],)

    def adjust(self, scores, observation, memory):
        return scores


class Shrink(marlkit.Algorithm):
    Policy = Sums
    Config = marlkit.OnPolicyConfig

    def loss(self, batch):
        scores = self.policy.scores(batch.observation)
        return marlkit.masked_mean(marlkit.take(scores, batch.actions).square(), batch.acted)


def counts_its_calls(policy, scores, observation, memory):
    policy.calls = getattr(policy, "calls", 0) + 1
    return scores + policy.calls


def halving(choose):
    def adjust(policy, scores, observation, memory):
        choose(policy, observation, memory).data.mul_(0.5)
        return scores

    return {"adjust": adjust}


def adding(extra):
    return {"adjust": lambda policy, scores, seen, memory: scores + extra(scores, seen)}


FAULTS = {
    "narrow": ({"adjust": lambda p, scores, *_: scores[..., :1]}, "scores", "of shape"),
    "NaN": (adding(lambda scores, seen: torch.nan), "scores", "NaN"),
    "flat memory": (
        {"forward": lambda p, seen, m: (Sums.forward(p, seen, m)[0], (m[0].flatten(0, 1),))},
        "scores",
        "[episodes, agents",
    ),
    "growing memory": (
        {"forward": lambda p, seen, m: (Sums.forward(p, seen, m)[0], m * 2)},
        "scores",
        "keep the shapes",
    ),
    "memory": (halving(lambda p, seen, memory: memory[0]), "mutation", "`memory[0]`"),
    "features": (halving(lambda p, seen, memory: seen.features), "mutation", "features`"),
    "weights": (halving(lambda p, seen, memory: p.layer.bias), "mutation", "`layer.bias`"),
    "random": (adding(lambda scores, seen: torch.rand_like(scores)), "repeatability", "other"),
    "hidden state": ({"adjust": counts_its_calls}, "repeatability", "other"),
    "batch mean": (adding(lambda scores, seen: scores.mean(0)), "rows", "others in its batch"),
    "peeks": (adding(lambda scores, seen: scores.roll(-1, 1)), "stepwise", "step by step"),
    "forgets": (
        {"forward": lambda p, seen, m: (Sums.forward(p, seen, m)[0], m)},
        "stepwise",
        "step by step",
    ),
    "gossips": (adding(lambda scores, seen: scores.flip(2) / 100), "teammates", "teammates'"),
    "short window": ({"window": 3}, "window", "more than the 3 steps"),
    "no window": ({"window": 0}, "window", "window is 0"),
    "not reactive": ({"reactive": True}, "reactive", "says that it is `reactive`"),
}


@pytest.fixture(scope="module")
def task():
    with marlkit.open_env("Switch2-v0") as (team, _):
        return team.spec


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_policy_fails_its_own_topic_and_gets_a_fix(task, fault):
    members, topic, detail = FAULTS[fault]
    with torch.random.fork_rng():
        check = check_policy(type("Faulty", (Sums,), members)(task))
    assert (check.passed, check.topics("failed")) == (False, [topic])
    assert detail in check[topic].detail
    assert check[topic].fix


def test_control_the_sound_policy_passes_whatever_it_gives_absent_agents(task):
    def rubbish(scores, seen):
        return torch.where(seen.present[..., None], 0, torch.nan)

    check = check_policy(type("Careless", (Sums,), adding(rubbish))(task))
    assert (check.passed, check.topics("skipped")) == (True, ["saving"])
    assert len(check_policy(Shrink).topics("ok")) == len(check.findings) + 2


class Unsaved(Sums):
    """Keeps what it learns in a plain attribute."""

    offset = 0

    def observe(self, batch):
        self.offset = batch.rewards.max()

    def adjust(self, scores, observation, memory):
        return scores + self.offset


def unmasked_loss(learner, batch):
    scores = learner.policy.scores(batch.observation)
    return -scores.masked_fill(~batch.observation.mask, -torch.inf).log_softmax(-1).exp().std()


def greedy_when_sure(learner, scores, masks, rng):
    return marlkit.greedy_actions(scores, masks | (scores > 1e6))


@pytest.mark.parametrize(
    ("members", "topic", "detail"),
    [
        ({"Policy": Unsaved}, "saving", "other scores"),
        ({"loss": marlkit.Algorithm.loss}, "learning", "NotImplementedError in loss"),
        ({"loss": unmasked_loss}, "learning", "not finite"),
        (
            {"explore": lambda _, scores, masks, rng: scores.argmax(-1)},
            "learning",
            "illegal action",
        ),
        ({"explore": greedy_when_sure}, "exploring", "forbidden action"),
    ],
)
def test_a_fault_in_an_algorithm_fails_its_own_topic(members, topic, detail):
    check = check_policy(type("Faulty", (Shrink,), members))
    assert check.topics("failed") == [topic]
    assert detail in check[topic].detail


def test_an_algorithm_without_a_policy_is_told_so():
    assert "names no Policy" in check_policy(marlkit.Algorithm)["learning"].detail


def test_a_plain_function_is_checked_at_an_environments_sizes():
    assert check_policy(lambda seen: seen.repeat(1, 2), MaskProbe).passed
    centred = check_policy(lambda seen: (seen - seen.mean(0)).repeat(1, 2), MaskProbe)
    assert centred.topics("failed") == ["rows"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["qmx"], {}, "Did you mean 'qmix'"),
        (["qmix"], {"gama": 1}, "Did you mean 'gamma'"),
        (["qmix"], {"gamma": 2}, "gamma=2"),
        (["qmix", "Checker-v0"], {}, "Did you mean 'Checkers-v0'"),
        ([nn.Identity()], {}, "needs `env`"),
        ([nn.Identity(), MaskProbe], {"net": "gru"}, "needs an algorithm"),
        ([marlkit.SmoothedPolicy(nn.Identity()), MaskProbe], {}, r"Check its `\.policy`"),
    ],
)
def test_the_callers_mistakes_raise(arguments, options, message):
    with pytest.raises(MarlkitError, match=message):
        check_policy(*arguments, **options)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("Switch2-v0 --copies 2 --episodes 3 --max-steps 9", 0, "with 2 of up to 2 copies"),
        ("mine.py:Unseeded", 1, "failed: repeatability"),
        ("--algorithm madt --net gru --width 8 --steps 20", 0, "no limit to what it remembers"),
        ("--policy run", 0, "The policy passed."),
        ("Switch2-v2 --policy run", 2, "does not fit"),
        ("Switch2-v0 --env-option max_steps=7", 0, "The limit is 7 steps"),
        ("--policy run --env-option max_steps=7", 2, "--env-option needs ENV"),
        ("", 2, "Name ENV"),
        ("qmix", 2, "use --algorithm qmix"),
        ("Switch2-v0 --net gru", 2, "no flag --net for checking an environment"),
        ("--algorithm vdn --policy run", 2, "no flag --policy"),
        ("--algorithm vdn --env Switch2-v0", 2, "no flag --env"),
    ],
)
def test_the_commands_status_says_whether_it_passed(
    trained, tmp_path, monkeypatch, capsys, words, status, said
):
    monkeypatch.chdir(tmp_path)
    trained("vdn").save("run/policy.safetensors")
    Path("mine.py").write_text(
        "from marlkit.testing import ObstacleCourse\n"
        "class Unseeded(ObstacleCourse):\n"
        "    def reset(self, seed=None, options=None):\n"
        "        return super().reset()\n"
    )
    assert main(["check", *words.split()]) == status
    assert said in capsys.readouterr()[status == 2]
    if status < 2:
        assert main(["check", *words.split(), "--json"]) == status
        printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert printed["passed"] == (status == 0)
