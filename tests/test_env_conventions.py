"""Environments that follow other conventions give the same episodes as standard ones."""

import warnings
from functools import partial, wraps

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

import marlkit
from helpers import Scripted, indifferent
from marlkit import AgentSpec, Ending, MarlkitError, Part, TeamSpec
from marlkit.core.masks import convert_action_list
from marlkit.envs.adaptation import as_parallel
from marlkit.envs.name_options import join_name, split_name
from marlkit.envs.snapshots import verify_snapshots
from marlkit.testing import check_env

AGENTS = ["a", "b"]
BOX, DISCRETE = spaces.Box(0, 9, (2,)), spaces.Discrete(3)
HORIZON = 3
THREE_ACTIONS = dict.fromkeys(AGENTS, DISCRETE)


class Rules:
    """Agent i observes (step, a seeded number), and may play only action (step + i) % 3."""

    def start(self, seed):
        self.step_count, self.number = 0, np.random.default_rng(seed).random()

    def get_features(self):
        return np.array([self.step_count, self.number], np.float32)

    def compute_row(self, index):
        return np.arange(3) == (self.step_count + index) % 3

    def advance(self):
        self.step_count += 1
        return self.step_count == HORIZON


class Duck(Rules):
    """The parallel API, with no base class and none of its optional members."""

    possible_agents = AGENTS

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return DISCRETE

    def get_observations(self):
        return dict.fromkeys(AGENTS, self.get_features())

    def get_infos(self):
        return {a: {"action_mask": self.compute_row(i)} for i, a in enumerate(AGENTS)}

    def reset(self, seed=None, options=None):
        self.start(seed)
        self.agents = list(AGENTS)
        return self.get_observations(), self.get_infos()

    def step(self, actions):
        done = self.advance()
        self.agents = [] if done else self.agents
        rewards, never, flags = (dict.fromkeys(AGENTS, value) for value in (0.5, False, done))
        return self.get_observations(), rewards, never, flags, self.get_infos()


class Standard(Duck, ParallelEnv):
    pass


class DictSpaces(Standard):
    observation_space, action_space = ParallelEnv.observation_space, ParallelEnv.action_space
    observation_spaces, action_spaces = dict.fromkeys(AGENTS, BOX), dict.fromkeys(AGENTS, DISCRETE)


class LazySpaces(Standard):
    possible_agents = ()

    def action_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        self.possible_agents, self.space = AGENTS, DISCRETE
        return super().reset(seed)


class MaskMethodByAgent(Standard):
    def get_infos(self):
        return {}

    def action_mask(self, agent):
        return self.compute_row(AGENTS.index(agent))


class OldParallel(MaskMethodByAgent):
    def seed(self, seed):
        self.next_seed = seed

    def reset(self, **ignored):
        return super().reset(self.next_seed)[0]

    def step(self, actions):
        observations, rewards, _, dones, _ = super().step(actions)
        return observations, rewards, dones, {a: {"TimeLimit.truncated": dones[a]} for a in AGENTS}


class TeamInfo(Standard):
    def get_infos(self):
        return {"avail_actions": [self.compute_row(0), self.compute_row(1)]}


class ActionLists(Standard):
    def get_infos(self):
        return {a: {"legal_actions": [(self.step_count + i) % 3]} for i, a in enumerate(AGENTS)}


def embed_mask(features_key, mask_key):
    class EmbeddedMask(Standard):
        def observation_space(self, agent):
            return spaces.Dict({features_key: BOX, mask_key: spaces.MultiBinary(3)})

        def get_infos(self):
            return {}

        def get_observations(self):
            return {
                agent: {features_key: self.get_features(), mask_key: self.compute_row(index)}
                for index, agent in enumerate(AGENTS)
            }

    return EmbeddedMask


class Rllib(Rules, gymnasium.Env):
    """RLlib's MultiAgentEnv: shared spaces, a set of agents, and only "__all__" ends it."""

    observation_space, action_space, agents, _agent_ids = BOX, DISCRETE, [], {"b", "a"}
    get_observations, get_infos = Duck.get_observations, Duck.get_infos

    def get_agent_ids(self):
        return self._agent_ids

    def reset(self, *, seed=None, options=None):
        self.start(seed)
        return self.get_observations(), self.get_infos()

    def step(self, actions):
        flags = {"__all__": False}, {"__all__": self.advance()}
        return self.get_observations(), dict.fromkeys(AGENTS, 0.5), *flags, self.get_infos()


class Pymarl(Rules):
    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 2, "state_shape": 4}

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        self.start(self.next_seed)

    def get_obs(self):
        return [self.get_features()] * 2

    def get_state(self):
        return np.concatenate(self.get_obs())

    def get_avail_actions(self):
        return [self.compute_row(0).tolist(), self.compute_row(1).tolist()]

    def step(self, actions):
        done = self.advance()
        return 1.0, done, {"episode_limit": done}


class OldLists(Rules):
    """Lists of spaces, observations, rewards and flags, as in the original MPE."""

    observation_space, action_space = [BOX] * 2, [DISCRETE] * 2

    def get_avail_agent_actions(self, index):
        return self.compute_row(index)

    def reset(self, seed=None):
        self.start(seed)
        return [self.get_features()] * 2

    def step(self, actions):
        done = self.advance()
        return [self.get_features()] * 2, [0.5] * 2, [done] * 2, {"TimeLimit.truncated": done}


class DuckAec(Rules):
    metadata, possible_agents = {"is_parallelizable": True}, AGENTS
    observation_space, action_space = Duck.observation_space, Duck.action_space
    action_mask = MaskMethodByAgent.action_mask

    def observe(self, agent):
        return self.get_features()

    def reset(self, seed=None):
        self.start(seed)
        self.agents, self.agent_selection = list(AGENTS), "a"
        self.terminations = self.truncations = dict.fromkeys(AGENTS, False)

    def step(self, action):
        is_last = self.agent_selection == "b"
        self.rewards = dict.fromkeys(AGENTS, 0.5 * is_last)
        if action is None:
            self.agents.remove(self.agent_selection)
        elif is_last:
            self.truncations = dict.fromkeys(AGENTS, self.advance())
        self.agent_selection = "a" if is_last else "b"


class MaskedPole(Rules, gymnasium.Env):
    observation_space, action_space = BOX, DISCRETE

    def action_masks(self):
        return self.compute_row(0)

    def reset(self, seed=None, options=None):
        self.start(seed)
        return self.get_features(), {}

    def step(self, action):
        done = self.advance()
        return self.get_features(), 1.0, False, done, {}


class OldGym(Rules):
    action_masks = MaskedPole.action_masks
    seed = Pymarl.seed

    def reset(self):
        self.observation_space, self.action_space = BOX, DISCRETE
        self.start(self.next_seed)
        return self.get_features()

    def step(self, action):
        done = self.advance()
        return self.get_features(), 1.0, done, {"TimeLimit.truncated": done}


def record_episode(env, action_count=3):
    return marlkit.collect(indifferent(action_count), env, episodes=1, epsilon=1)[0]


CONVENTIONS = {
    cls.__name__: cls
    for cls in (
        *(Duck, DictSpaces, LazySpaces, MaskMethodByAgent, OldParallel, TeamInfo, ActionLists),
        *(Rllib, Pymarl, OldLists, DuckAec, MaskedPole, OldGym),
    )
} | {
    "RLlib mask": embed_mask("observations", "action_mask"),
    "Tianshou mask": embed_mask("obs", "mask"),
    "avail_actions": embed_mask("obs", "avail_actions"),
    "wrapped Gymnasium": lambda: gymnasium.wrappers.TimeLimit(MaskedPole(), 9),
    "wrapped parallel": lambda: BaseParallelWrapper(MaskMethodByAgent()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CONVENTIONS)
def test_convention_gives_the_standard_episode_and_passes_the_check(name):
    episode, expected = record_episode(CONVENTIONS[name]), record_episode(Standard)
    assert expected.actions.tolist() == [[0, 1], [1, 2], [2, 0]]
    agent_count = episode.actions.shape[1]
    assert agent_count == (1 if name in ("MaskedPole", "OldGym", "wrapped Gymnasium") else 2)
    for field in ("features", "masks", "actions"):
        expected_array = getattr(expected, field)[:, :agent_count]
        np.testing.assert_array_equal(getattr(episode, field), expected_array)
    assert (episode.rewards.tolist(), episode.ending) == ([1, 1, 1], Ending.TRUNCATED)
    check = check_env(CONVENTIONS[name], episodes=2)
    assert (check.topics("failed"), check["snapshots"].status) == ([], "ok")


@pytest.mark.parametrize("name", ["MaskMethodByAgent", "ActionLists", "Tianshou mask", "OldGym"])
def test_act_obeys_the_same_masks(name):
    env = as_parallel(CONVENTIONS[name]())
    with marlkit.open_env(env) as (team, _):
        policy = marlkit.NetworkPolicy(team.spec)
    observations, infos = env.reset(seed=0)
    for step in range(HORIZON):
        actions, _ = policy.act(observations, infos=infos)
        assert list(actions.values()) == [step, (step + 1) % 3][: len(actions)]
        observations, *_, infos = env.step(actions)


def test_turn_based_mask_method_applies_to_the_selected_agent():
    class TurnBased(DuckAec, AECEnv):
        def __init__(self):
            self.metadata = {}

        def action_mask(self):
            return self.compute_row(AGENTS.index(self.agent_selection))

    actions = record_episode(TurnBased).actions
    assert actions.tolist() == [[0, -1], [-1, 1], [1, -1], [-1, 2], [2, -1], [-1, 0]]


def test_rllib_agents_act_only_when_they_have_an_observation():
    class TurnBased(Rllib):
        def get_observations(self):
            return {AGENTS[self.step_count % 2]: self.get_features()}

    assert record_episode(TurnBased).actions.tolist() == [[0, -1], [-1, 2], [2, -1]]


def test_old_done_flag_without_a_time_limit_is_a_termination():
    class Terminating(OldGym):
        def step(self, action):
            return *super().step(action)[:3], {}

    assert record_episode(Terminating).ending == Ending.TERMINATED


def test_old_gym_spaces_are_converted():
    with warnings.catch_warnings(action="ignore"):
        old = pytest.importorskip("gym").spaces
    env = Scripted({"a": (0, 1)}, see=lambda *_: {"cell": 6, "more": ([7], [1, 0], [1])})
    more = old.Tuple([old.Box(0, 9, (1,)), old.MultiDiscrete([2, 2]), old.MultiBinary(1)])
    env.observation_spaces["a"] = old.Dict({"cell": old.Discrete(2, start=5), "more": more})
    env.action_spaces["a"] = old.Discrete(2)
    assert record_episode(env, 2).features[0, 0].tolist() == [0, 1, 7, 0, 1, 1, 0, 1]


def test_concatenated_multi_discrete_mask():
    class Pairs(MaskedPole):
        action_space = spaces.MultiDiscrete([2, 3])

        def action_masks(self):
            return [False, True, True, False, True]

    assert np.flatnonzero(record_episode(Pairs, 6).masks[0, 0]).tolist() == [3, 5]


@given(st.lists(st.booleans(), min_size=3, max_size=6), st.integers(-2, 2))
def test_action_list_and_mask_decode_alike(mask, first_action):
    actions = np.flatnonzero(mask) + first_action
    for value in (mask, np.array(mask, int), actions, set(actions.tolist())):
        assert convert_action_list(value, first_action, len(mask)).tolist() == mask


def test_ambiguous_action_list_is_refused():
    assert convert_action_list(np.array([0, 1], np.int8), 0, 2).tolist() == [0, 1]
    for value, message in (([0, 1], "could be a mask or a list"), ([2], "neither")):
        with pytest.raises(ValueError, match=message):
            convert_action_list(value, 0, 2)


def test_policy_that_took_a_mask_as_features_is_refused():
    parts = Part((3,), ("avail_actions",)), Part((2,), ("obs",))
    policy = marlkit.NetworkPolicy(TeamSpec(tuple(AgentSpec(a, parts, 3) for a in AGENTS), 10))
    with pytest.raises(MarlkitError, match="'avail_actions' as features"):
        marlkit.evaluate(policy, CONVENTIONS["avail_actions"], 1)


def test_unseedable_environment_runs_and_does_not_appear_seeded():
    class Unseedable(Standard):
        def reset(self):
            return super().reset(0)

    with pytest.warns(UserWarning, match="takes no seed"):  # noqa: PT031
        assert record_episode(Unseedable).rewards.sum() == HORIZON
        assert check_env(Unseedable, 2).topics("failed") == ["repeatability"]
        with marlkit.open_env(Unseedable) as (team, _), pytest.raises(MarlkitError, match="seed"):
            verify_snapshots(team, 0)


@pytest.mark.parametrize(
    ("get_state", "expected"),
    [
        (lambda env: [env.step_count for _ in env.agents], 3),
        (lambda env: np.concatenate([[env.step_count] for _ in env.agents]), 3),
        (lambda env: [env.step_count + 0 / (HORIZON - env.step_count)] * 2, 2),
    ],
)
def test_final_state_of_a_truncated_episode(get_state, expected):
    env = type("Stateful", (Standard,), {"state": get_state})()
    assert record_episode(env).states[:, 0].tolist() == [0, 1, 2, expected]
    assert env.agents == []
    assert check_env(env, 2)["snapshots"].status == "ok"


def fail_at_step(method, step):
    inherited = getattr(MaskMethodByAgent, method)

    @wraps(inherited)
    def call(env, *arguments, **options):
        if getattr(env, "step_count", 0) == step:
            raise OverflowError("first\nsecond")
        return [0] if method == "state" else inherited(env, *arguments, **options)

    call.__code__ = call.__code__.replace(co_name=method)
    return type("Failing", (MaskMethodByAgent,), {method: call})


@pytest.mark.parametrize(
    ("method", "step", "context"),
    [
        ("reset", 0, "with seed=0"),
        ("reset", 3, r"with seed=\d{6,}"),
        ("step", 1, "at step 2"),
        ("state", 0, "at step 0"),
        ("state", 2, "at step 2"),
        ("action_mask", 1, "at step 1"),
        ("action_space", 0, "for agent 'a', even after reset"),
    ],
)
def test_exception_names_its_method_and_keeps_its_cause(method, step, context):
    env = marlkit.Copies(fail_at_step(method, step), copies=1)
    message = rf"^The environment's {method}\(\) raised OverflowError {context}.*: first second$"
    with pytest.raises(MarlkitError, match=message) as raised:
        marlkit.evaluate(indifferent(3), env, 2)
    assert type(raised.value.__cause__) is OverflowError
    assert not check_env(env, 2).passed


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            partial(Scripted, reward=lambda *_: [1, 2], chosen=THREE_ACTIONS),
            r"vector of shape \(2,\). step\(\)",
        ),
        (
            partial(Scripted, mask=lambda *_: [0, -1e9, 0], chosen=THREE_ACTIONS),
            "1 for a legal action",
        ),
        (partial(Scripted, horizon="long"), "horizon.*'long'"),
        (type("NoResult", (Standard,), {"step": lambda *_: None}), r"step\(\) must .* NoneType"),
        (type("NoDicts", (Duck,), {"get_observations": lambda _: 0}), r"reset\(\) must return"),
        (type("NoSpace", (Duck,), {"action_space": lambda *_: 3}), "action_space .* type int"),
        (Rules, r"Rules, which has no reset\(\)"),
    ],
)
def test_unsupported_value_is_named(env, message):
    with pytest.raises(MarlkitError, match=message):
        record_episode(env)


@given(
    st.text("ab ()'\"=1,./", max_size=12),
    st.sampled_from(["smac-sim/{}.toml", "{}.py:make"]),
    st.sampled_from([{}, {"a": "x.toml(b=1)"}, {"a": "c.py:d(", "b": (1,)}]),
)
def test_path_may_contain_parentheses_spaces_and_quotes(path, template, options):
    bare = template.format(path)
    assert split_name(join_name(bare, options)) == (bare, options)


def test_file_in_a_directory_named_like_a_plugin(tmp_path, monkeypatch):
    (tmp_path / "smac").mkdir()
    (tmp_path / "smac" / "Ann's (2).py").write_text("from marlkit.testing import MaskProbe\n")
    monkeypatch.chdir(tmp_path)
    assert str(marlkit.make_env("smac/Ann's (2).py:MaskProbe")) == "MaskProbe"


@pytest.mark.parametrize(
    "name",
    [
        "ma-gym/Checkers-v0(full_observable='no')",
        "ma-gym/Checkers-v0(max_steps=2.5)",
        "ma-gym/Switch2-v0(n_agents=9)",
        "gymnasium/CartPole-v1(max_episode_steps='many')",
        "pettingzoo/classic/rps-v2(num_actions=2)",
    ],
)
def test_invalid_option_is_named(name):
    if "ma-gym" in name:
        pytest.importorskip("gym")
    (option,) = split_name(name)[1]
    with pytest.raises(MarlkitError, match=option):
        marlkit.make_env(name)
