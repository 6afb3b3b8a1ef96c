"""Training, smoothing and attacks on a GPU: on a mock one, and on a real one if it is there."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from torch.backends import cuda, cudnn

import marlkit
from helpers import NETS, same_weights
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.cli.main import main
from marlkit.core.actions import count_greedy_actions, read_totals
from marlkit.core.devices import switched
from marlkit.testing import CoordinationProbe
from mock_gpu import mock_gpu

TINY = {"width": 8, "batch_steps": 1}
SHORT = marlkit.Copies("Switch2-v0(max_steps=4)")
FEW = {"sigma": 0.05, "samples": 200, "votes": 11, "seed": 0}
UPDATE = "Optimiser.step"
SAMPLING = "Bank.count_chunk", "Bank.score", "Gate.tally"
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


@pytest.fixture(params=["mock", pytest.param("real", marks=NO_GPU)])
def gpu(request):
    """On the mock, it also checks that nothing waited inside an update or a chunk of samples."""
    if request.param == "real":
        yield None
        return
    with mock_gpu() as mock:
        yield mock
    assert not mock.waits_inside(UPDATE, *SAMPLING)


def test_the_mock_refuses_and_notes_what_it_should():
    with mock_gpu() as mock:
        there = torch.ones(3).to("cuda") + torch.ones(3, device="cuda")
        with pytest.raises(AssertionError, match="two devices"):
            there + torch.ones(3)
        with pytest.raises(AssertionError, match="NumPy"):
            there[1:].numpy()
        assert not mock.waits
        assert (float(there[there > 0].sum()), there.cpu().is_cpu) == (6, True)
        assert len(mock.waits) == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused(tmp_path):
    policy = marlkit.train("vdn", SHORT, steps=20, device="auto")
    assert same_weights(policy, marlkit.train("vdn", SHORT, steps=20))
    for device, message in [("cuda", "needs a GPU"), ("gpu", "device.*gpu")]:
        with pytest.raises(MarlkitError, match=message):
            marlkit.train("vdn", SHORT, out=tmp_path / "run", device=device)
        with pytest.raises(MarlkitError, match=message):
            SmoothedPolicy(policy, device=device)
    assert not (tmp_path / "run").exists()


def test_the_gpus_choice_and_counts_equal_the_cpus(gpu):
    @given(st.integers(0, 999))
    def check(seed):
        rng = np.random.default_rng(seed)
        scores = torch.tensor(rng.choice([-np.inf, 0, 1, np.inf], (5, 6, 3)))
        masks = torch.tensor(rng.random((6, 3)) < 0.6)
        for function, mask in (
            (marlkit.greedy_actions, masks.expand(5, 6, 3)),
            (count_greedy_actions, masks),
        ):
            assert function(scores.to("cuda"), mask.to("cuda")).cpu().equal(function(scores, mask))

    check()
    scores = torch.tensor([[0, torch.nan, 1]], device="cuda")
    assert read_totals(count_greedy_actions(scores, ~scores[0].isnan())).tolist() == [0, 0, 1]
    with pytest.raises(MarlkitError, match="NaN"):
        read_totals(count_greedy_actions(scores, scores[0] != 0))


def test_a_gpu_acts_at_full_precision_whatever_was_set(gpu):
    def scorer(features):
        seen.append((cudnn.conv.fp32_precision, cuda.matmul.fp32_precision))
        with cudnn.flags(enabled=False):
            return features @ torch.eye(2, device=features.device)

    seen = []
    with switched(cuda.matmul, "fp32_precision", "tf32"):
        SmoothedPolicy(scorer, **FEW, device="cuda").certify_step({"a": np.ones(2)})
        assert (set(seen), cuda.matmul.fp32_precision) == ({("ieee", "ieee")}, "tf32")
    assert (cudnn.allow_tf32, cudnn.conv.fp32_precision) == (True, "tf32")


def assert_close(there, here):
    assert (there.input_device.type, here.input_device.type) == ("cuda", "cpu")
    moved = {name: value.cpu() for name, value in there.state_dict().items()}
    # Adam turns rounding in a gradient near 0 into a whole step.
    torch.testing.assert_close(moved, dict(here.state_dict()), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *(("qmix", {"net": net, "batch_steps": 1, "replay_ratio": 2}) for net in NETS),
        *(("mappo", {"net": net, "epochs": 1, "shared": net != "mlp"}) for net in NETS),
        ("madt", {"return_to_go": True, "state": True, "method": "reinforce", "epochs": 1}),
    ],
)
def test_training_on_the_gpu_gives_the_cpus_weights(gpu, algorithm, options):
    options = {"steps": 16, "round_steps": 8, "width": 8, "lr": 1e-5, "evaluations": 1} | options
    assert_close(*(marlkit.train(algorithm, SHORT, device=d, **options) for d in ("auto", "cpu")))


@pytest.mark.parametrize("algorithm", ["madt", "bc", "bcq", "cql", "icq"])
def test_so_does_pretraining_on_several_tasks(gpu, algorithm):
    names = "smac-sim/3m", "smac-sim/2m_vs_1z"
    data = [marlkit.collect(marlkit.train("vdn", n, steps=1, **TINY), n, 3) for n in names]
    options = {"updates": 2, "lr": 1e-5, "held_out": 0.3, "room": "smac-sim/8m", **TINY}
    assert_close(*(marlkit.pretrain(algorithm, data, device=d, **options) for d in ("cuda", "cpu")))


def test_files_and_checkpoints_move_between_devices(gpu, tmp_path):
    def interrupt(metrics, policy):
        if metrics["steps"] > 16:
            raise KeyboardInterrupt

    run = {"steps": 64, "round_steps": 16, "out": tmp_path / "run", "resume": True, **TINY}
    with pytest.raises(KeyboardInterrupt):
        marlkit.train("vdn", SHORT, device="cuda", callback=interrupt, **run)
    here = marlkit.train("vdn", SHORT, **run)
    there = marlkit.load_policy(tmp_path / "run", device="cuda")
    assert_close(there, here)
    assert marlkit.evaluate(there, SHORT) == marlkit.evaluate(here, SHORT)
    observations, _ = marlkit.make_env(SHORT.env).reset(seed=0)
    assert there.act(observations)[0] == here.act(observations)[0]
    tuned = marlkit.finetune(there, SHORT, steps=8, out=tmp_path / "tuned")
    assert_close(tuned, marlkit.load_policy(tmp_path / "tuned"))
    assert marlkit.testing.check_policy(tuned).passed


def test_divergence_on_the_gpu_is_reported_before_anything_is_saved(gpu, tmp_path):
    class Diverging(marlkit.Algorithm):
        Policy, Config, calls = marlkit.NetworkPolicy, marlkit.OnPolicyConfig, 0

        def loss(self, batch):
            self.calls += 1
            return self.policy.scores(batch.observation).sum() * (np.nan if self.calls > 5 else 1)

    run = {"round_steps": 16, "epochs": 1, "checkpoint_seconds": 0, "device": "cuda"}
    with pytest.raises(MarlkitError, match="update 6 is not finite"):
        marlkit.train(Diverging, SHORT, out=tmp_path, **run)
    assert all(w.isfinite().all() for w in marlkit.load_policy(tmp_path, Diverging).parameters())


def test_a_linear_policys_radius_on_the_gpu_is_its_known_one(gpu):
    def scorer(features):
        assert features.is_cuda
        return torch.cat([features[:, :1], -features[:, :1]], -1)

    smoothed = SmoothedPolicy(scorer, 1, samples=20_000, seed=0, device="cuda")
    found = smoothed.certify_step({"a": np.array([0.8, 5.0])})
    assert found.counts["a"][0] / 20_000 == pytest.approx(norm.cdf(0.8), abs=0.01)
    assert 0.75 < found.radius < 0.8


@pytest.mark.parametrize(
    ("algorithm", "net"), [("mappo", "mlp"), ("qmix", "gru"), ("madt", "transformer")]
)
def test_every_certificate_and_attack_runs_on_the_gpu(gpu, algorithm, net):
    policy = marlkit.train(algorithm, SHORT, steps=8, width=8, net=net)
    smoothed = SmoothedPolicy(policy, **FEW, device="cuda")
    assert (smoothed.policy.input_device.type, policy.input_device.type) == ("cuda", "cpu")
    episode = smoothed.certify(SHORT)
    assert {sum(counts) for step in episode.steps for counts in step.counts.values()} == {200}
    first = smoothed.certify_step(marlkit.make_env(SHORT.env).reset(seed=0)[0])
    assert (first.actions, first.counts) == (episode.steps[0].actions, episode.steps[0].counts)
    earned = pytest.approx(episode.episode_return)
    assert smoothed.certify(SHORT, radius=0.001).episode_return == earned
    assert smoothed.certify_return(SHORT, [0.001], horizon=2).bounds[0.001] == pytest.approx(-0.4)
    assert smoothed.certify_expected_return(SHORT, episodes=3).mean_return == earned
    assert smoothed.certify(SHORT, method="paper").episode_return == earned
    if algorithm == "qmix":
        for method in ("crop", "paper"):
            assert smoothed.certify_return(SHORT, method=method, horizon=1).nodes
    for victim in (policy, SmoothedPolicy(policy, **FEW)):
        for threat in ({"radius": 1, "method": "random"}, {"budget": 1, "iterations": 1}):
            attacked = marlkit.attack(victim, SHORT, episodes=2, device="cuda", **threat)
            assert attacked.mean_return == earned


@pytest.mark.filterwarnings("ignore:Hardening returned the teacher")
def test_hardening_runs_on_the_gpu(gpu):
    teacher = marlkit.train("vdn", CoordinationProbe, steps=40, net="mlp", **TINY)
    effort = {"steps": 8, "attempts": 1, "updates": 2, "episodes": 2, "width": 8}
    student = marlkit.harden(teacher, CoordinationProbe, device="cuda", **effort)
    assert student.input_device.type == "cuda"


def test_the_commands_take_a_device(gpu, tmp_path):
    def command(*words):
        assert main([str(word) for word in words]) == 0

    run = tmp_path / "run"
    command("train", "vdn", SHORT.env, "--steps", 8, "--device", "cuda", "--out", run)
    assert "device" not in json.loads((run / "settings.json").read_text())["options"]
    waits = len(gpu.waits) if gpu else -1
    command(
        "certify",
        run,
        "--samples",
        50,
        "--votes",
        3,
        "--out",
        run / "certified",
        "--device",
        "cuda",
    )
    assert not gpu or len(gpu.waits) > waits
