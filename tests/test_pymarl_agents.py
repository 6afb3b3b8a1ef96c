"""PyMARL's and EPyMARL's agent.th as policies."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import marlkit
from helpers import Scripted, batch_of, indifferent, play, same_weights
from marlkit import MarlkitError, SmoothedPolicy, load_policy
from marlkit.cli.main import main
from marlkit.data.state_dicts import read_checkpoint
from recordings import LFS_POINTER

ALL = ("obs", "last_action", "agent_id")


def team(agents=3, features=6, actions=4):
    names = [f"agent_{slot}" for slot in range(agents)]
    return Scripted(
        dict.fromkeys(names, (0, 7)) | {names[0]: (0, 4)},
        dict.fromkeys(names, spaces.Box(-1, 1, (features,))),
        dict.fromkeys(names, spaces.Discrete(actions)),
    )


def network(inputs=13, actions=4, width=8, recurrent=True):
    middle = nn.GRUCell(width, width) if recurrent else nn.Linear(width, width)
    layers = {"fc1": nn.Linear(inputs, width), "rnn": middle, "fc2": nn.Linear(width, actions)}
    return nn.ModuleDict(layers)


def plain_scores(networks, inputs, episode):
    """`[T,N,A]`, an agent and a step at a time, in plain torch."""
    steps, agents = episode.actions.shape
    scores = torch.zeros(steps, agents, episode.masks.shape[-1])
    for slot, layers in enumerate(networks):
        hidden, last = torch.zeros(layers.fc2.in_features), torch.zeros(scores.shape[-1])
        for step in np.flatnonzero(episode.actions[:, slot] >= 0):
            seen = torch.from_numpy(episode.features[step, slot])
            parts = {"obs": seen, "last_action": last, "agent_id": torch.eye(agents)[slot]}
            first = layers.fc1(torch.cat([parts[name] for name in inputs])).relu()
            recurrent = isinstance(layers.rnn, nn.GRUCell)
            hidden = layers.rnn(first, hidden) if recurrent else layers.rnn(first).relu()
            scores[step, slot] = layers.fc2(hidden).detach()
            last = functional.one_hot(torch.tensor(episode.actions[step, slot]), len(last))
    return scores


def gap(policy, networks, inputs, env):
    """The largest difference from plain torch in a random episode."""
    (episode,) = marlkit.collect(indifferent(policy.spec.actions), env, 1, epsilon=1)
    ours = policy.scores(batch_of([episode]).observation)[0, :-1].detach()
    return (ours - plain_scores(networks, inputs, episode))[episode.actions >= 0].abs().max()


@pytest.fixture
def file(tmp_path):
    torch.manual_seed(0)
    torch.save(network().state_dict(), tmp_path / "agent.th")
    return tmp_path / "agent.th"


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.parametrize(
    ("inputs", "width"), [(ALL, 13), (ALL[:2], 10), (ALL[::2], 9), (ALL[:1], 6)]
)
def test_every_variant_scores_as_plain_torch_does(file, shared, recurrent, inputs, width):
    networks = [network(width, recurrent=recurrent) for _ in range(3)]
    if shared:
        networks = networks[:1] * 3
    saved = networks[0] if shared else nn.ModuleDict({"agents": nn.ModuleList(networks)})
    torch.save(saved.state_dict(), file, _use_new_zipfile_serialization=shared)
    is_default = inputs in (ALL, ALL[::2] if shared else ALL[:1])
    if not is_default:
        with pytest.raises(MarlkitError, match=f"pass --inputs {','.join(inputs)} "):
            load_policy(file, env=team)
    policy = load_policy(file, env=team, inputs=None if is_default else inputs)
    assert gap(policy, networks, inputs, team) < 1e-5
    assert gap(policy, [network(width, recurrent=recurrent)] * 3, inputs, team) > 0.01
    assert policy.window == (None if recurrent else 1)
    policy.save(file.with_name("saved.th"))
    again = load_policy(file.with_name("saved.th"))
    assert same_weights(again, policy)
    assert (again.config, again.task) == (policy.config, policy.task)


def test_the_real_agents_score_as_plain_torch_does(smac_data):
    entries = json.loads((smac_data / "policies/index.json").read_text())
    cases = np.load(smac_data / "layout_cases.npz")
    assert len(entries) == 29
    for entry in entries:
        path = smac_data / "policies" / entry["file"]
        agents, features = cases[f"{entry['map']}.obs"].shape[1:]
        actions = cases[f"{entry['map']}.avail"].shape[-1]
        env, layers = (
            team(agents, features, actions),
            network(features + actions + agents, actions, 64),
        )
        layers.load_state_dict(read_checkpoint(path).weights)
        if zipfile.is_zipfile(path):
            expected = torch.load(path, weights_only=True, map_location="cpu")
            torch.testing.assert_close(layers.state_dict(), expected, rtol=0, atol=0)
        assert gap(load_policy(path, env=env), [layers] * agents, entry["inputs"], env) < 1e-4


def test_it_acts_is_evaluated_and_is_certified(file):
    fitted, unfitted = load_policy(file.parent, env=team), load_policy(file)
    (episode,) = marlkit.collect(unfitted, team, 1, greedy=True)
    env = team()
    env.state = lambda: None
    played = [list(actions.values()) for actions in play(env, fitted.act)[1]]
    assert played == [row[row >= 0].tolist() for row in episode.actions]
    first, second = (SmoothedPolicy(p, 0.01, 50, 5, seed=0) for p in (fitted, unfitted))
    assert first.certify(team) == second.certify(team)
    assert max(first.certify_step(env.reset(seed=0)[0]).radii.values()) > 0


def test_without_an_environment_it_asks_for_one_to_act_or_be_saved(file):
    policy, seen = load_policy(file), team().reset()[0]
    for call, argument in (
        (policy.act, seen),
        (SmoothedPolicy(policy).certify_step, seen),
        (policy.save, file),
    ):
        with pytest.raises(MarlkitError, match=r"load_policy\(path, env=...\)"):
            call(argument)


def test_inputs_of_equal_width_must_be_named(file):
    layers, env = network(10), team(agents=4)
    torch.save(layers.state_dict(), file)
    with pytest.raises(MarlkitError, match="either the last action or the agent's id"):
        load_policy(file, env=env)
    for given, inputs in (("obs,last_action", ALL[:2]), (["agent_id"], ALL[::2])):
        assert gap(load_policy(file, env=env, inputs=given), [layers] * 4, inputs, env) < 1e-5


def test_a_critic_beside_it_means_logits_unless_told_otherwise(file):
    assert not load_policy(file, env=team).stochastic
    load_policy(file, env=team, logits=True).save(file.with_name("saved"))
    assert load_policy(file.with_name("saved")).stochastic
    file.with_name("critic.th").touch()
    assert load_policy(file, env=team).stochastic
    assert not load_policy(file, env=team, logits=False).stochastic


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": team(features=5)}, "13 inputs and 4 actions, .* 3 agents, 5 observation features"),
        ({"env": team(features=5, actions=5)}, "4 actions, .* 5 actions"),
        ({"env": team(), "inputs": "obs"}, r"13 inputs \(obs\)"),
        ({"inputs": "obs,agentid"}, "Did you mean 'agent_id'"),
        ({"inputs": 3}, "inputs=3 is not valid"),
        ({"logits": "maybe"}, "logits='maybe' is not valid"),
    ],
)
def test_a_mismatch_is_refused(file, options, message):
    with pytest.raises(MarlkitError, match=message):
        load_policy(file, **options)


def test_it_refuses_another_team(file):
    with pytest.raises(MarlkitError, match=r"is for 3 agents.* has 2 agents"):
        marlkit.evaluate(load_policy(file, env=team), team(agents=2))
    torch.save(nn.ModuleDict({"agents": nn.ModuleList([network(6)])}).state_dict(), file)
    with pytest.raises(MarlkitError, match=r"it has 1 agents, 6 inputs.* has 3 agents"):
        load_policy(file, env=team)


def test_marlkits_own_files_take_an_environment_and_no_agent_options(trained, tmp_path):
    trained("vdn").save(tmp_path / "own.th")
    assert same_weights(load_policy(tmp_path / "own.th", env="Switch2-v0"), trained("vdn"))
    with pytest.raises(MarlkitError, match="room for 2 agents"):
        load_policy(tmp_path / "own.th", env="Switch4-v0")
    with pytest.raises(MarlkitError, match=r"are for an agent\.th"):
        load_policy(tmp_path / "own.th", logits=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"hyper_w_1.weight": torch.zeros(4, 4)}, "lacks an agent's layers"),
        (lambda w: torch.optim.Adam(w.values()).state_dict(), "other than a network's weights"),
        (lambda w: list(w.values()), "other than a network's weights"),
        (lambda w: w | {"fc1.bias": w["fc1.bias"].to_sparse()}, "_rebuild_sparse_tensor"),
        (lambda w: network(), "objects that only its own code can load"),
        (lambda w: {k: v for k, v in w.items() if "rnn" not in k}, "lacks an agent's rnn"),
        (lambda w: w | {"norm.weight": torch.ones(8)}, "norm.weight is no part"),
        (lambda w: w | {"fc2.bias": torch.ones(5)}, r"fc2.bias has shape \(5,\)"),
        (lambda w: w | {"fc1.bias": w["fc1.bias"] / 0}, "fc1.bias holds NaN or infinity"),
        (lambda w: w | {"fc1.weight": torch.ones(1).expand(8, 1 << 40)}, "limit is 256 MiB"),
    ],
)
def test_a_wrong_file_gets_one_line(file, change, message):
    torch.save(change(network().state_dict()), file)
    with pytest.raises(MarlkitError, match=rf"^.*nor a usable agent\.th: .*{message}.*\.$"):
        load_policy(file)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_refused(file, zipped):
    torch.save(network().state_dict(), file, _use_new_zipfile_serialization=zipped)
    whole = file.read_bytes()
    for end in range(0, len(whole), 97):
        file.write_bytes(whole[:end])
        with pytest.raises(MarlkitError, match="damaged"):
            load_policy(file)


def test_a_changed_weight_fails_the_archives_checksum(file):
    bias = torch.load(file)["fc2.bias"].numpy()
    file.write_bytes(file.read_bytes().replace(bias.tobytes(), (2 * bias).tobytes()))
    with pytest.raises(MarlkitError, match="damaged"):
        load_policy(file)


def test_an_archive_that_unpacks_past_the_limit_is_refused(file, monkeypatch):
    monkeypatch.setattr("marlkit.data.torch_file.MAX_BYTES", 1 << 20)
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("agent/data/9", bytes(2 << 20))
    with pytest.raises(MarlkitError, match="takes 2 MiB, and the limit is 1 MiB"):
        load_policy(file)


def test_the_commands_take_it(file, capsys):
    env, out = "Switch2-v0", file.with_name("data")
    torch.save(network(9, 5).state_dict(), file)
    policy = load_policy(file, logits=True)

    def result(command):
        assert main([*command.split(), str(file), env, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    sampled = marlkit.evaluate(policy, env, greedy=False).returns
    assert result("evaluate --explore --logits")["returns"] == list(sampled)
    assert result(f"collect --episodes 2 --no-logits --out {out}")["episodes"] == 2
    certificate = SmoothedPolicy(policy, samples=20, votes=3, seed=0).certify(env).to_dict()
    certificate |= {"env": env, "out": str(out), "attacks": []}
    assert (
        result(f"certify --samples 20 --votes 3 --noise-seed 0 --out {out} --overwrite")
        == certificate
    )
    assert (
        main(["evaluate", str(file), env, "--inputs", "obs"]) == main(["evaluate", str(file)]) == 2
    )
    assert "Add ENV after it" in capsys.readouterr().err


def add_prefix(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def create_optimizer_state():
    layers = network()
    optimizer = torch.optim.RMSprop(layers.parameters())
    sum(parameter.sum() for parameter in layers.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


def write_zip_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("policy.pth", "")


def create_full_checkpoint(weights):
    return {
        "target_agent": network().state_dict(),
        "agent": weights,
        "mixer": nn.Linear(2, 2).state_dict(),
        "optimizer": create_optimizer_state(),
        "rng_state": torch.get_rng_state(),
        "loss": torch.tensor(0.5),
        "config": {"lr": 5e-4, "name": "qmix"},
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"state_dict": weights, "epoch": 3},
        lambda weights: {"models": {"actor_critic": weights}},
        lambda weights: add_prefix("module.", weights),
        lambda weights: {"model": add_prefix("_orig_mod.module.", weights)},
        lambda weights: {name.replace("rnn.", "rnn._orig_mod."): w for name, w in weights.items()},
        lambda weights: {name: nn.Parameter(tensor) for name, tensor in weights.items()},
        create_full_checkpoint,
    ],
)
def test_a_nested_or_prefixed_state_dict_loads_the_same_weights(file, wrap):
    expected = load_policy(file, env=team)
    torch.save(wrap(torch.load(file)), file)
    assert same_weights(load_policy(file, env=team), expected)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_precision_and_container_scores_as_plain_torch_does(file, dtype, save):
    layers = network().to(dtype)
    save(layers.state_dict(), file)
    assert gap(load_policy(file, env=team), [layers.float()] * 3, ALL, team) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"best": w, "last": w}, r"\['best'\], \['last'\]\. Save only the agent's"),
        (lambda w: [w, w, w], r"several sets .*\[0\], \[1\], \[2\]"),
        (lambda w: {"agent": w, "obs_mean": np.zeros(6)}, r"several sets .*\['obs_mean'\]"),
        (lambda w: {"agent": w, "obs_rms": (torch.ones(6),)}, r"several sets .*\['obs_rms'\]"),
        (lambda w: {"agent": w, "encoder": nn.Linear(2, 2).state_dict()}, r"\['encoder'\]"),
        (lambda w: w | add_prefix("module.", w), "holds fc1.weight twice"),
        (lambda w: w | {"layer_norm.weight": torch.ones(8)}, "layer_norm.weight .*FILE.py:NAME"),
        (lambda w: w | {"count": torch.tensor(3)}, "count is no part"),
        (lambda w: add_prefix("agents.0.", w) | add_prefix("agents.2.", w), "agents.2.fc1.weight"),
        (lambda w: w | {"fc1.weight": w["fc1.weight"].char()}, "torch.int8.*quantization"),
        (lambda w: w | {"fc1.bias": w["fc1.bias"].double() * 1e300}, "infinity in float32"),
        (lambda w: {name: tensor.numpy() for name, tensor in w.items()}, "is a numpy array"),
        (lambda w: network(), r"ModuleDict'.*torch\.save\(module\.state_dict\(\), path\)"),
        (lambda w: create_optimizer_state(), "other than a network's weights"),
    ],
)
def test_a_checkpoint_is_refused_if_part_of_the_policy_would_be_dropped(file, change, message):
    torch.save(change(network().state_dict()), file)
    with pytest.raises(MarlkitError, match=message):
        load_policy(file)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (torch.save, "has 0.weight, 0.bias. .*FILE.py:NAME"),
        (safetensors.torch.save_file, "has 0.(weight|bias), .*FILE.py:NAME"),
        (lambda weights, file: file.write_bytes(pickle.dumps(weights)), "is a Python pickle"),
        (lambda _, file: write_zip_archive(file), "a ZIP archive that torch.save did not write"),
        (lambda _, file: file.write_text(LFS_POINTER), "Git LFS pointer. Run `git lfs pull`"),
    ],
)
def test_another_kind_of_file_is_identified(file, save, message):
    save(nn.Sequential(nn.Linear(6, 4)).state_dict(), file)
    with pytest.raises(MarlkitError, match=message):
        load_policy(file.parent)


def test_a_run_directory_names_its_latest_checkpoint(file):
    run_directory = file.parent / "results/models/qmix__2024"
    for step in ("52", "2000041", "900"):
        (run_directory / step).mkdir(parents=True)
        (run_directory / step / "agent.th").write_bytes(file.read_bytes())
    for directory in (run_directory, run_directory.parent, file.parent / "results"):
        with pytest.raises(MarlkitError, match=r"contains 3 as STEP/agent\.th.*2000041$"):
            load_policy(directory)
    torch.save(nn.Linear(2, 2).state_dict(), run_directory / "52/mixer.th")
    with pytest.raises(MarlkitError, match=r"The agent of this checkpoint is .*52.agent\.th"):
        load_policy(run_directory / "52/mixer.th")


def test_an_actors_optimizer_or_a_nested_critic_means_logits(file):
    weights, nested_file = torch.load(file), file.with_name("checkpoint.pt")
    torch.save({"actor": weights, "critic": nn.Linear(2, 1).state_dict()}, nested_file)
    assert load_policy(nested_file).stochastic
    file.with_name("agent_opt.th").touch()
    assert load_policy(file).stochastic


def test_an_argument_that_would_be_ignored_is_refused(file, trained):
    with pytest.raises(MarlkitError, match="in the order obs,last_action,agent_id"):
        load_policy(file, inputs="obs,agent_id,last_action")
    with pytest.raises(MarlkitError, match="`algorithm` does not apply"):
        load_policy(file, trained("vdn").origin.algorithm)
