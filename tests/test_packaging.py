"""An installed copy works outside the checkout. It borrows this environment's dependencies."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
PACKAGES = ["marlkit", "marlkit_wrappers", "marlkit_policies"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, so that uncommitted work is tested too."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


def copy_kernel_caches(site):
    """Reuse what other tests compiled. Numba ignores a cache whose source file differs."""
    for name in PACKAGES:
        package = Path(importlib.import_module(name).__path__[0])
        for file in package.rglob("__pycache__/*.nb[ic]"):
            target = site / name / file.relative_to(package)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_from_an_install(source, tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [*PIP, "install", *OFFLINE, "--target", site, source(tmp_path / "s")], check=True
    )
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    program = f"for name in {PACKAGES}: print(__import__(name).__path__[0])"
    found = subprocess.check_output([sys.executable, "-c", program], **where)
    assert found.splitlines() == [str(site / name) for name in PACKAGES]
    assert all((site / name / "py.typed").exists() for name in PACKAGES)
    copy_kernel_caches(site)
    demo = subprocess.check_output([site / "bin/marlkit", "demo", "--quick", "--json"], **where)
    assert (tmp_path / json.loads(demo)["folder"] / "episode.gif").exists()
    assert (tmp_path / json.loads(demo)["page"]).exists()
