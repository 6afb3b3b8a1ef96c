"""The example scripts, and the manual: its code, its links, and the names that it lists."""

import json
import re
import shlex
from pathlib import Path

import pytest

from marlkit.cli.main import COMMANDS, main
from marlkit.core.registry import ALGORITHMS, plugin_names
from marlkit.learning.options import describe_options
from scripts import run_script

ROOT = Path(__file__).parent.parent
PRINTS = {
    "own_algorithm.py": "Mean return 1.00",
    "own_network.py": "Step 10:",
    "pipeline.py": "ideal smoothed policy",
}
# test_papers.py runs the rest.
SCRIPTS = [path.name for path in ROOT.glob("examples/*.py") if not path.match("*_paper.py")]
PATTERNS = ["README.md", "[wp]*/README.md", "examples/*/README.md", "docs/*.md"]
PAGES = sorted(page.relative_to(ROOT).as_posix() for each in PATTERNS for page in ROOT.glob(each))


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_example(script, tmp_path):
    assert PRINTS[script] in run_script(ROOT / "examples" / script, "--quick", directory=tmp_path)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def save_files(page, folder):
    """Save each block that begins with a file's name, and give the rest as one program."""
    program = ""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block, encoding="utf-8")
        else:
            program += block
    return program


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(save_files(page, tmp_path), encoding="utf-8")
    run_script(tmp_path / "page.py", directory=tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text_of(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path


def test_the_tutorials_commands_run(tmp_path, monkeypatch, capsys):
    """With one seed, and next to no training."""
    monkeypatch.chdir(tmp_path)
    save_files("docs/tutorial.md", tmp_path)
    script = "".join(blocks("docs/tutorial.md", "sh")).replace("\\\n", "").replace("$seed", "0")
    script = re.sub(r"--(steps|updates|evaluations) \d+", r"--\1 2", script)
    script = script.replace("--seeds 0 1 2", "--seeds 0 --workers 1")
    for command in re.findall(r"^ *marlkit (.*)", script, re.MULTILINE):
        words = [str(*Path().glob(w)) if "*" in w else w for w in shlex.split(command)]
        assert main(words) == 0, capsys.readouterr().err
    certified = json.loads(Path("runs/mine-certified/certificates.json").read_text())
    attacked = json.loads(Path("runs/mine-attacked/attacks.json").read_text())
    assert certified["certificates"][0]["bounds"]["0.5"] == 10
    assert [attack["mean_return"] for attack in attacked["attacks"]] == [10, 0]


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", text_of("README.md").split("## Manual")[1]))
    assert {page for page in PAGES if page.startswith("docs/")} <= linked


def test_every_command_is_in_the_manual():
    listed = re.findall(r"^\| `marlkit (\w+)", text_of("docs/commands.md"), re.MULTILINE)
    assert sorted(listed) == sorted(COMMANDS)


def test_the_manual_has_the_algorithms_and_options_that_marlkit_lists():
    rows = re.findall(r"^\| (`.*) \|$", text_of("docs/algorithms.md"), re.MULTILINE)
    cells = [row.split(" | ") for row in rows]
    listed = {name: rest for first, *rest in cells for name in re.findall(r"`(\w+)`", first)}
    described = {name: describe_options(name) for name in plugin_names(ALGORITHMS)}
    options = {name for groups in described.values() for each in groups.values() for name in each}
    assert listed.keys() == described.keys() | options
    for name, groups in described.items():
        _, network, length = listed[name]
        budget = groups["pretrain"]["updates"] if "pretrain" in groups else groups["train"]["steps"]
        assert network.lower() == groups["the network"]["net"]["default"]
        assert length.split()[0] == f"{budget['default']:,}"
