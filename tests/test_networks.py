"""What every network promises."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import marlkit
from helpers import NETS, play, same_weights
from marlkit import AgentSpec, Observation, Part, TeamSpec
from marlkit.core.files import read_tensors, write_tensors
from marlkit.core.policy_file import PolicyHeader
from marlkit.nets.attention import attend
from marlkit.nets.dense import Dense
from marlkit.nets.gru import run_gru
from marlkit.testing.probes import Probe

SPEC = TeamSpec(tuple(AgentSpec(name, (Part((4,)),), 3) for name in "abc"), state_size=5)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def network(**options):
    policy = marlkit.NetworkPolicy(SPEC, marlkit.NetworkConfig(width=16, state=True, **options))
    for tower in policy.towers:
        nn.init.normal_(tower.head.weight)
    return policy.requires_grad_(False)


def observation(episodes, steps, agents=3, features=4, actions=3):
    shape = (episodes, steps, agents)
    return Observation(
        features=torch.randn(*shape, features),
        mask=torch.ones(*shape, actions, dtype=torch.bool),
        present=torch.ones(shape, dtype=torch.bool),
        step=torch.arange(steps).expand(episodes, -1),
        previous_actions=torch.randint(-1, actions, shape),
        previous_reward=torch.rand(shape[:2]) / steps,
        state=torch.randn(*shape, 5),
    )


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("at_once", [1, 7])
def test_acting_in_pieces_gives_the_scores_that_training_sees(net, shared, at_once):
    policy, seen = (
        network(net=net, shared=shared, context=5, return_to_go=shared),
        observation(2, 140),
    )
    memory, pieces = policy.initial_memory(2, 3), []
    for piece in seen.pieces(at_once):
        before = [tensor.clone() for tensor in (*memory, piece.features)]
        scores, after = policy(piece, memory)
        assert all(map(torch.equal, before, (*memory, piece.features)))
        memory = after
        pieces.append(scores)
    torch.testing.assert_close(torch.cat(pieces, 1), policy.scores(seen), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({"net": "mlp"}, 1),
        ({"net": "transformer", "context": 1}, 1),
        ({"net": "transformer", "context": 3, "layers": 1}, 3),
        ({"net": "transformer", "context": 3, "layers": 3}, 7),
        ({"net": "gru"}, None),
    ],
)
def test_a_change_reaches_its_own_agent_for_exactly_the_window(options, window):
    policy, seen = network(**options), observation(2, 12)
    features = seen.features.clone()
    features[1, 2, 0] += 5
    changed = (policy.scores(replace(seen, features=features)) != policy.scores(seen)).any(-1)
    assert policy.window == window
    assert changed.nonzero().tolist() == [[1, t, 0] for t in range(2, 2 + (window or 10))]


def test_episodes_at_different_steps_share_a_transformers_batch():
    policy, seen = network(net="transformer"), observation(1, 4)
    fresh = policy.initial_memory(1, 3)
    _, older = policy(seen.steps(0, 3), fresh)
    memory = tuple(map(torch.cat, zip(fresh, older, strict=True)))
    both = seen.map(lambda field: field[0, [0, 3], None])
    torch.testing.assert_close(policy(both, memory)[0][:, 0], policy.scores(seen)[0, [0, 3]])


@pytest.mark.parametrize("position", ["sinusoidal", "learned", "none"])
def test_positions_have_no_last_step(position):
    scores = network(net="transformer", position=position).scores(observation(1, 1100))
    assert scores.isfinite().all()


@pytest.mark.parametrize("net", NETS)
def test_a_smaller_task_is_padded_inside_the_network(net):
    policy, small = network(net=net), observation(2, 3, agents=2, features=2, actions=2)
    policy.scaler.update(3 * torch.randn(50, 9) + 1)
    padded = replace(small, features=nn.functional.pad(small.features, (0, 2)))
    assert policy.scores(small).shape == (2, 3, 2, 2)
    torch.testing.assert_close(policy.scores(small), policy.scores(padded))


def test_scaling_inside_the_first_layer_equals_scaling_the_input():
    policy, seen = network(), observation(2, 3)
    plain = policy.scores(seen)
    policy.scaler.update(torch.tensor([[7.0], [13.0]]).expand(2, 9))
    moved = replace(seen, features=3 * seen.features + 10, state=3 * seen.state + 10)
    torch.testing.assert_close(policy.scores(moved), plain, atol=1e-4, rtol=1e-4)


def assert_same_with_gradients(ours, theirs, sources):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)
    weights = torch.randn_like(theirs)
    for mine, other in zip(
        *(torch.autograd.grad(y, sources, weights) for y in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(mine, other, atol=1e-4 * (1 + other.abs().max().item()), rtol=0)


@pytest.mark.parametrize("sizes", [[3], [700], [5, 5, 4, 2, 2, 1]])
@pytest.mark.parametrize(("width", "loudness"), [(5, 1), (64, 1), (40, 100)])
def test_the_gru_and_its_gradients_equal_torchs(sizes, width, loudness):
    cell = nn.GRUCell(width, width)
    inputs = (loudness * torch.randn(sum(sizes), width)).requires_grad_()
    hidden = first = torch.randn(sizes[0], width, requires_grad=True)
    theirs = torch.cat([hidden := cell(step, hidden[: len(step)]) for step in inputs.split(sizes)])
    assert_same_with_gradients(
        run_gru(cell, inputs, first, sizes), theirs, [inputs, first, *cell.parameters()]
    )


@given(st.integers(1, 9), st.integers(0, 20), st.sampled_from([(1, 8), (4, 8), (2, 32)]))
def test_compiled_attention_and_its_gradients_equal_torchs(steps, past, sizes):
    heads, size = sizes
    queries = (3 * torch.randn(3, steps, heads * size)).requires_grad_()
    seen = torch.randn(3, past + steps, 2 * heads * size, requires_grad=True)
    reach = torch.randint(30, (3, steps)).minimum(past + torch.arange(steps))
    # Any other type goes through plain torch.
    theirs = attend(queries.double(), seen.double(), reach, heads).float()
    assert_same_with_gradients(attend(queries, seen, reach, heads), theirs, [queries, seen])


@pytest.mark.parametrize("shape", [(7,), (3, 5), (40, 50, 2)])
@pytest.mark.parametrize("relu", [True, False])
def test_a_dense_layer_of_any_size_equals_torchs(shape, relu):
    layer, inputs = Dense(47, 33), torch.randn(*shape, 50, requires_grad=True)
    theirs = nn.Linear.forward(layer, inputs[..., 3:])
    assert_same_with_gradients(
        layer(inputs[..., 3:], relu=relu),
        theirs.relu() if relu else theirs,
        [inputs, *layer.parameters()],
    )


@pytest.mark.parametrize("net", NETS)
def test_a_nan_reaches_the_scores_of_its_own_agent(net):
    seen = observation(2, 3)
    seen.features[1, 2, 0, 0] = torch.nan
    assert network(net=net).scores(seen).isnan().any(-1).nonzero().tolist() == [[1, 2, 0]]


@pytest.mark.parametrize("net", ["gru", "transformer"])
def test_a_second_derivative_is_refused_where_it_would_be_wrong(net):
    policy, seen = network(net=net).requires_grad_(), observation(2, 3)
    with pytest.raises(marlkit.MarlkitError, match="float64"):
        torch.autograd.grad(policy.scores(seen).sum(), policy.parameters(), create_graph=True)
    seen = seen.map(lambda field: field.double() if field.is_floating_point() else field)

    def scores(features):
        return policy.double().scores(replace(seen, features=features)).sum()

    assert torch.autograd.gradgradcheck(scores, seen.features.requires_grad_(), fast_mode=True)


def test_the_mixer_never_falls_when_an_agents_value_rises():
    values = (5 * torch.randn(200, 1, 3)).requires_grad_()
    marlkit.MonotonicMixer(3, 4, 8)(values, torch.randn(200, 1, 4)).sum().backward()
    assert (values.grad >= 0).all()


@pytest.mark.parametrize("net", NETS)
def test_act_plays_the_episode_that_evaluate_does(trained, net):
    policy = trained("mappo", "TrafficJunction10-v0", net=net, state=True)
    env = marlkit.make_env("TrafficJunction10-v0")
    total, _ = play(env, policy.act, seed=3)
    assert total == pytest.approx(marlkit.evaluate(policy, env, episodes=1, seed=3).mean_return)
    with pytest.raises(marlkit.MarlkitError, match=r"pass state=env.state\(\)"):
        policy.act(env.reset()[0])


@pytest.mark.parametrize("net", NETS)
@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 20), st.integers(0, 99))
def test_skipping_the_absent_changes_no_score_or_gradient(net, context, layers, steps, seed):
    torch.manual_seed(seed)
    policy = network(net=net, context=context, layers=layers).requires_grad_()
    seen = replace(observation(3, steps), present=torch.rand(3, steps, 3) < 0.3)
    results = []
    for scores in (policy.scores(seen), policy(seen, policy.initial_memory(3, 3))[0]):
        gradients = torch.autograd.grad(scores[seen.present].sum(), list(policy.parameters()))
        results.append((scores[seen.present], gradients))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


class Spot(Probe):
    """A bar lies somewhere in a picture, across or upright. Agents are paid for saying which."""

    def __init__(self, shape, places):
        super().__init__()
        self.shape, self.places = shape, places
        seen = spaces.Dict(picture=spaces.Box(0, 255, shape), clock=spaces.Box(0, 1, (1,)))
        self.observation_spaces = dict.fromkeys(self.possible_agents, seen)

    def _observations(self):
        picture, (row, column) = np.zeros(self.shape), self.rng.choice(self.places, 2)
        np.moveaxis(picture, 0, -1 if len(picture) == 2 else 0)[
            row : row + 1 + 2 * self.cue, column : column + 3 - 2 * self.cue
        ] = 255
        return {agent: {"picture": picture, "clock": [0.5]} for agent in self.agents}

    def play(self, actions):
        return sum(action == self.cue for action in actions.values()) / 2, self.agents


@pytest.mark.parametrize("shape", [(12, 12, 3), (2, 12, 12), (16, 16), (70, 66, 1)])
def test_images_of_any_layout_are_learned_saved_and_certified(shape, tmp_path):
    env = partial(Spot, shape, [1, 4])
    policy = marlkit.train("mappo", env, steps=640, round_steps=128, width=16, out=tmp_path)
    assert policy.towers[0].images.networks[0].channels_last == (shape[0] != 2)
    assert marlkit.evaluate(marlkit.load_policy(tmp_path), env).mean_return == 1
    assert marlkit.SmoothedPolicy(policy, 1, samples=100, votes=5).certify(env).radius > 1
    with pytest.raises(marlkit.MarlkitError, match="images of shape"):
        marlkit.evaluate(policy, partial(Spot, (6, 6, 1), [1]))


def test_a_policy_saved_before_convolutions_stays_flat(tmp_path):
    flat = marlkit.train("vdn", partial(Spot, (6, 6, 1), [1]), steps=4, cnn=False, out=tmp_path)
    header, weights = read_tensors(tmp_path / "policy.safetensors", "policy", PolicyHeader)
    del header.options["cnn"], header.options["return_to_go"]
    write_tensors(tmp_path / "older", "policy", header, weights)
    assert same_weights(marlkit.load_policy(tmp_path / "older"), flat)
