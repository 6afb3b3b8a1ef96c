"""The command line."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import marlkit
from helpers import same_weights
from marlkit.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(command.split()), *capsys.readouterr())


@pytest.fixture
def result(run):
    def parsed(command):
        status, out, err = run(f"{command} --json")
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return parsed


def test_the_pipeline_equals_the_same_calls_from_python(result):
    env = "Switch2-v0"
    result(f"train --net mlp qmix {env} --steps 4e2 --seed 3 --shared=false --state --out teacher")
    teacher = marlkit.train("qmix", env, net="mlp", steps=400, seed=3, shared=False, state=True)
    assert same_weights(marlkit.load_policy("teacher"), teacher)

    recorded = result("collect teacher --episodes 9 --epsilon .5 --out data")
    data = marlkit.collect(teacher, env, episodes=9, epsilon=0.5)
    assert (recorded["steps"], recorded["mean_return"]) == (data.steps, data.mean_return)

    pretrained = result("pretrain madt data --updates 2 --batch-steps 50")["out"]
    tuned = result(f"finetune {pretrained} --steps 100")["out"]
    policy = marlkit.pretrain("madt", data, updates=2, batch_steps=50)
    policy = marlkit.finetune(policy, env, steps=100)
    assert same_weights(marlkit.load_policy(tuned), policy)

    evaluation = marlkit.evaluate(policy, env, episodes=5, greedy=False).to_dict()
    assert result(f"evaluate {tuned} --episodes 5 --explore {env}") == evaluation | {"env": env}

    certificate = marlkit.SmoothedPolicy(policy, 0.2, 30, 5, seed=1).certify(env).to_dict()
    settings = "--sigma 0.2 --samples 30 --votes 5 --noise-seed 1"
    extras = {"env": env, "out": "proof", "attacks": []}
    assert result(f"certify {tuned} {settings} --out proof") == certificate | extras


@pytest.fixture
def short(run, trained):
    """The name of a six-step Switch, with a policy for it in `good`."""
    Path("short.py").write_text(
        "import marlkit\nmake = lambda: marlkit.make_env('Switch2-v0', max_steps=6)"
    )
    trained("vdn", net="mlp").save("good/policy.safetensors")
    return "short.py:make"


def saved(folder, kind, plot):
    with Image.open(Path(folder, plot)) as image:
        assert image.format == "PNG"
    fields = json.loads(Path(folder, f"{kind}.json").read_text(), parse_constant=pytest.fail)
    assert (fields["format"], fields["version"]) == (f"marlkit {kind}", 1)
    return fields


@pytest.mark.parametrize(
    ("flags", "plot", "ask", "attacks"),
    [
        ("--samples 99 --radius .01", "radii.png", lambda p, e: p.certify(e, radius=0.01), 0),
        ("--samples 99 --method paper", "radii.png", lambda p, e: p.certify(e, method="paper"), 0),
        (
            "--samples 99 --return --radii 0.01,.02 --attack-episodes 1",
            "returns.png",
            lambda policy, env: policy.certify_return(env, [0.01, 0.02]),
            4,
        ),
        (
            "--samples 99 --return --method paper --horizon 2",
            "returns.png",
            lambda policy, env: policy.certify_return(env, method="paper", horizon=2),
            0,
        ),
        (
            "--samples 99 --return --method crop --radii .01 --value-limits -2 2",
            "returns.png",
            lambda p, e: p.certify_return(e, [0.01], method="crop", value_limits=(-2, 2)),
            0,
        ),
        (
            "--expected-return --budgets 0.1 --episodes 20 --min-return -9e0",
            "returns.png",
            lambda policy, env: policy.certify_expected_return(env, [0.1], -9, 20),
            2,
        ),
    ],
)
def test_certify_at_several_sigmas_equals_python_and_saves_a_plot(
    result, short, flags, plot, ask, attacks
):
    found = result(f"certify good --sigma 0.05 0.1 {short} --votes 5 --noise-seed 1 {flags}")
    assert saved(found["out"], "certificates", plot)["certificates"] == found["certificates"]
    assert len(found["attacks"]) == attacks
    for sigma, fields in zip((0.05, 0.1), found["certificates"], strict=True):
        policy = marlkit.SmoothedPolicy(marlkit.load_policy("good"), sigma, 99, 5, seed=1)
        assert fields | {"seconds": 0} == ask(policy, short).to_dict() | {"seconds": 0}


def test_attack_and_harden_say_what_holds_and_save_it(run, result, short):
    found = result(f"attack good {short} --radius .1 .2 --method pgd,random --agents agent_1")
    last = marlkit.attack(
        marlkit.load_policy("good"), short, 0.2, method="random", agents="agent_1"
    )
    assert saved(found["out"], "attacks", "returns.png")["attacks"][3] == last.to_dict()
    _, out, _ = run(f"attack good {short} --budget 1 --sigma .1 --votes 3 --episodes 1")
    assert "Nothing is guaranteed" in out
    _, out, _ = run(f"harden good {short} --steps 20 --updates 2 --attempts 1 --out hard")
    assert saved("hard", "certificates", "radii.png")["certificates"][0]["statement"] in out
    assert out.startswith("Hardening")
    assert marlkit.load_policy("hard").window == 1
    settings = json.loads(Path("hard/settings.json").read_text())
    assert Path(settings["policy"]).samefile("good/policy.safetensors")
    assert Path("hard/hardening.json").exists()
    result(f"train mappo {short} --steps 6 --episodes 0 --out hard --overwrite")
    assert not Path("hard/hardening.json").exists()


def test_a_network_of_ones_own_is_played_certified_and_attacked_as_in_python(run, result, short):
    Path("mine.py").write_text("score = lambda seen: (9 * seen[..., [0, 1, 0, 1, 1]]).sin()")
    score, ours = runpy.run_path("mine.py")["score"], f"mine.py:score {short}"
    assert result(f"evaluate {ours}") == marlkit.evaluate(score, short).to_dict() | {"env": short}
    found = result(f"certify {ours} --samples 99 --votes 5 --noise-seed 1 --device cpu")
    certificate = marlkit.SmoothedPolicy(score, 0.1, 99, 5, seed=1).certify(short).to_dict()
    assert found == certificate | {"env": short, "out": "runs/mine-certified", "attacks": []}
    attacked = marlkit.attack(score, short, 0.2, episodes=1).to_dict()
    assert result(f"attack {ours} --radius .2 --episodes 1")["attacks"] == [attacked]
    assert result(f"check {short} --policy mine.py:score")["passed"]
    for command, message in {
        "evaluate mine.py:score": "Add ENV",
        f"evaluate mine.py:other {short}": "no torch module or function named 'other'",
        f"evaluate yours.py:score {short}": "Cannot load the network",
        f"finetune {ours}": "Only a policy that marlkit trained",
    }.items():
        status, _, err = run(command)
        assert (status, message in err) == (2, True), err
    # Settings files name policies too, and are opened with this.
    with pytest.raises(marlkit.MarlkitError, match="no policy at"):
        marlkit.load_policy("mine.py:score")


def test_the_evaluation_after_learning_has_a_size(result, short):
    assert result(f"train mappo {short} --steps 6 --episodes 3 --out run")["episodes"] == 3
    assert result(f"finetune run {short} --steps 6 --episodes 0 --out more") == {"out": "more"}


def test_text_goes_to_standard_output_and_progress_to_standard_error(run):
    status, out, err = run("train mappo Switch2-v0 --steps 100")
    assert (status, out.splitlines()[-1]) == (0, "Saved to runs/mappo-Switch2-v0")
    assert "Training" in err
    assert "100%" in err
    assert run("train mappo Switch2-v0 --steps 100")[1].endswith("Switch2-v0-2\n")
    assert "ideal smoothed policy" in run("certify runs/mappo-Switch2-v0 --samples 50 --votes 5")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train qmix", "required: ENV"),
        ("train qmx Switch2-v0", "Did you mean 'qmix'"),
        ("train qmix Swich2-v0", "Did you mean 'Switch2-v0'"),
        ("train qmix Switch2-v0 --gama 0.9", "Did you mean 'gamma'"),
        ("train qmix Switch2-v0 --sed 1", "Did you mean 'seed'"),
        ("train qmix Switch2-v0 --steps many", "steps='many' is not valid"),
        ("train qmix Switch2-v0 --lr -1", "lr='-1' is not valid"),
        ("train qmix Switch2-v0 --episodes -1", "episodes='-1' is not valid"),
        ("train qmix Switch2-v0 --env other", "no flag --env"),
        ("train qmix gymnasium/Pendulum-v1", "Only discrete actions"),
        ("train qmix Switch2-v0 --out good", "--overwrite"),
        ("train qmix Switch2-v0 --out damaged/inside", "not a writable folder"),
        ("collect good --out good", "--overwrite"),
        ("demo --out good", "--overwrite"),
        ("pretrain madt good", "no dataset at good"),
        ("evaluate damaged", "damaged is damaged"),
        ("evaluate [bold]nothing", "no policy at [bold]nothing"),
        ("evaluate good Switch4-v0", "room for 2 agents, and the environment has 4"),
        ("finetune good Checkers-v0", "room for 2 observation features"),
        ("certify good Checkers-v0", "room for 2 observation features"),
        ("certify good --sigma 0", "sigma='0' is not valid"),
        ("certify good --sigam 1", "Did you mean '--sigma'"),
        ("certify good --sigma 0.1 -1", "sigma='-1' is not valid"),
        ("certify good --alpha 1", "alpha='1' is not valid"),
        ("certify good --radii 0.1", "--radii is for --return"),
        ("certify good --return --expected-return", "Give one of"),
        ("certify good --return --radii 0.4", "takes at least"),
        ("certify good --out good", "--overwrite"),
        ("certify good --expected-return --samples 9", "--samples is for --steps"),
        ("attack good --budget 1 --method pgd,random", "no budget"),
        ("attack good", "needs a radius"),
        ("attack good --radius 1 --votes 3", "Add --sigma"),
        ("harden good --sigma 0", "sigma='0' is not valid"),
        ("harden good --out good", "--overwrite"),
        ("evaluate good --workers many", "workers='many' is not valid"),
        ("train qmix gymnasium/CartPole-v1 --copies 2 --workers 3", "need as many copies"),
        ("evaluate good --logits", "are for an agent.th"),
        ("certify good --expected-return --beta 0.1", "is for --steps or --return, and not"),
        ("certify good --method crop", "--method crop is for --return"),
        ("certify good --method paper --scope step", "--scope does not apply to --method paper"),
        ("certify good --return --horizon 2 --attack-episodes 1", "not apply with --horizon"),
        ("certify good --seed -1 --out new/nested", "seed='-1' is not valid"),
        ("attack good --radius 1 --method random --iterations 3", "is for --method pgd"),
        ("attack good --radius 1 --draws 3", "--draws is for a smoothed policy"),
        ("collect good --greedy --epsilon 0.1", "does not apply with --greedy"),
        ("evaluate good --sigma 0.1", "no flag --sigma, which is for harden, certify, attack"),
        ("train qmix Switch2-v0 --sigma 0.1", "`marlkit train` has no flag --sigma"),
        ("list qmx", "Did you mean 'qmix'"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(run, trained, command, message):
    trained("vdn").save("good/policy.safetensors")
    Path("damaged").write_bytes(Path("good/policy.safetensors").read_bytes()[:-9])
    before = set(Path().rglob("*"))
    status, out, err = run(command)
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    assert message in err
    assert set(Path().rglob("*")) == before


def test_a_stored_name_never_imports_code_and_prints_do_not_spoil_json(run, result):
    Path("mine.py").write_text("from marlkit.testing import MaskProbe as make\nprint('hello')\n")
    result("train vdn mine.py:make --steps 8 --out run")
    status, _, err = run("evaluate run")
    assert (status, "imports code" in err, "hello" in err) == (2, True, False)
    assert result("evaluate run mine.py:make")["episodes"] == 32


def test_list(run, result):
    listed = result("list")
    assert listed["algorithms"] == ["bc", "bcq", "cql", "icq", "madt", "mappo", "qmix", "vdn"]
    assert {"Checkers-v3", "TrafficJunction10-v1", "ma-gym/Switch4-v0"} <= {*listed["environments"]}
    assert list(result("list madt")) == ["the network", "train", "finetune", "pretrain", "any run"]
    assert result("list qmix")["train"]["gamma"] == {"default": 0.97, "meaning": "Discount"}
    assert "--td-lambda" in run("list qmix")[1]


def test_the_demo_leaves_a_table_a_plot_a_replay_and_a_report(result):
    demo = result("demo --quick")
    folder = Path(demo["folder"])
    table = (folder / "results.md").read_text()
    assert all(stage["policy"] in table for stage in demo["stages"])
    (certificate,) = json.loads((folder / "hardened/return/certificates.json").read_text())[
        "certificates"
    ]
    assert certificate["bounds"]["0.2"] == demo["certified_return"] <= demo["attacked_return"]
    with (
        Image.open(folder / "hardened/steps/radii.png") as plot,
        Image.open(folder / "episode.gif") as replay,
    ):
        assert (plot.format, replay.format, replay.size) == ("PNG", "GIF", (640, 640))
    page = Path(demo["page"]).read_text("utf-8")
    parts = ("madt fine-tuned", "Random play", "Replay", "Certified radii", "Return under PGD")
    assert all(part in page for part in parts)
    assert 'class="problem"' not in page


@pytest.mark.parametrize("words", [["--help"], ["certify", "--help"]])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "marlkit", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: marlkit" in done.stdout
    assert "marlkit.cli" in done.stderr
    assert "torch" not in done.stderr
