"""Files whose checksums are right and whose claims are absurd, loaded under a memory cap."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from marlkit.core import files

HERE = Path(__file__).parent
STORED = HERE / "stored/v1"
HUGE = 10**9

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is set as Linux does it")


def each_agent(**fields):
    return lambda spec: spec | {"agents": [agent | fields for agent in spec["agents"]]}


def crowd(spec, count=5000):
    return spec | {"agents": [spec["agents"][0] | {"name": str(n)} for n in range(count)]}


def blocks(*counts_and_fields):
    declared = [{"name": str(n), "count": n, "fields": fields} for n, fields in counts_and_fields]
    return lambda spec: spec | {"blocks": declared}


SPECS = {
    "features": (each_agent(parts=[{"shape": [HUGE]}]), "one step would hold"),
    "image": (each_agent(parts=[{"shape": [2**62] * 3}]), "one step would hold"),
    "axes": (each_agent(parts=[{"shape": [2**62] * 50_000}]), "length <= 64"),
    "one-hot": (each_agent(parts=[{"shape": [], "categories": [[0, HUGE]]}]), "one step"),
    "categories": (each_agent(parts=[{"shape": [5], "categories": [[0, 2]]}]), "categories"),
    "actions": (each_agent(actions=HUGE), "one step would hold"),
    "state": (lambda spec: spec | {"state_size": HUGE}, "one step would hold"),
    "nobody": (lambda spec: spec | {"agents": []}, "one or more agents"),
    "twins": (each_agent(name="same"), "each once"),
    "crowd": (crowd, ""),
    "negative horizon": (lambda spec: spec | {"horizon": -1}, "horizon"),
    "blocks": (blocks((HUGE, ["x"])), "cover 1000000000 features"),
    "hollow blocks": (blocks((10**15, []), (2, ["x"])), "have no features"),
}
HEADERS = {
    "width": ({"options": {"width": HUGE}}, "width=1000000000"),
    "weights": ({"options": {"width": 8192, "layers": 64}}, "the limit is 1,000,000,000"),
    "wide": ({"options": {"width": 8192, "layers": 4}}, "weights do not match"),
    "mixer": ({"options": {"mixer_width": HUGE}}, "the limit is 1,000,000,000"),
    "long option": ({"options": {"x" * 10**6: 1}}, "settings pass"),
    "long value": ({"options": {"width": "1+" * 10**5 + "1"}}, "settings pass"),
}
MANIFESTS = {
    "long name": ({"shards": [f"shard-{'0' * 5000}.safetensors"]}, "length <= 100"),
    "no shards": ({"shards": []}, "length >= 1"),
    "padded": ({"env": "x" * (17 << 20)}, "larger than 16 MiB"),
}
SETTINGS = {
    "padded.json": ({"sizes": "x" * (17 << 20)}, "larger than 16 MiB"),
    "wide.json": ({"options": {"width": 8192, "layers": 64}}, "the limit is 1,000,000,000"),
    "copies.json": ({"envs": [{"name": "Switch2-v0", "copies": HUGE}]}, "<= 4096"),
    "tasks.json": ({"envs": [{"name": "Switch2-v0"}] * 100_000}, "length <= 1024"),
    "nested.json": ({"options": {"lr": "-" * 10**5 + "1"}}, "is not valid"),
}
OTHERS = {"towers": "weights do not match", "sparse": "larger than 8 GiB", "won": "won holds"}
PLACES = ("spec", "task", "shard")
EXPECTED = {
    **{f"{place} {name}": cause for name, (_, cause) in SPECS.items() for place in PLACES},
    **{name: cause for name, (_, cause) in (HEADERS | MANIFESTS).items()},
    **OTHERS,
}


def rewrite(source, target, kind, change=dict, change_tensors=dict):
    header, tensors = files.read_tensors(source, kind, dict)
    files.write_tensors(target, kind, change(header), change_tensors(tensors))


def write_policy(path, change):
    rewrite(STORED / "qmix.safetensors", path, "policy", change)


def write_dataset(path, *changes):
    shard = next(shutil.copytree(STORED / "dataset", path).glob("shard-*"))
    rewrite(shard, shard, "shard", *changes)


def write_with_spec(folder, name, change):
    def at(key):
        return lambda header: header | {key: change(header[key])}

    write_policy(folder / f"spec {name}", at("spec"))
    write_policy(folder / f"task {name}", at("task"))
    write_dataset(folder / f"shard {name}", at("spec"))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    write_with_spec(folder, "long horizon", lambda spec: spec | {"horizon": 2**62})
    for name, (change, _) in SPECS.items():
        write_with_spec(folder, name, change)
    for name, (fields, _) in HEADERS.items():
        write_policy(folder / name, lambda header, fields=fields: header | fields)
    for name, (fields, _) in MANIFESTS.items():
        manifest = shutil.copytree(STORED / "dataset", folder / name) / "dataset.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))
    for name, (fields, _) in SETTINGS.items():
        usual = {"job": "train", "algorithm": "vdn", "envs": [{"name": "Switch2-v0"}]}
        files.write_json(folder / name, "settings", usual | fields)
    unshared = {"options": {"shared": False, "layers": 64}}
    write_policy(folder / "towers", lambda h: h | unshared | {"spec": crowd(h["spec"])})
    write_dataset(folder / "won", dict, lambda tensors: tensors | {"won": tensors["won"] + 9})
    os.truncate(shutil.copy(STORED / "qmix.safetensors", folder / "sparse"), 40 << 30)

    command = [sys.executable, HERE / "load_under_a_cap.py", *folder.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    (folder / "sparse").unlink()
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", EXPECTED)
def test_it_is_refused_in_one_short_line(outcomes, name):
    outcome = outcomes[name]
    assert outcome.startswith("MarlkitError")
    assert "is damaged" in outcome
    assert EXPECTED[name] in outcome
    assert len(outcome) < 500
    assert "\n" not in outcome


@pytest.mark.parametrize("name", SETTINGS)
def test_absurd_settings_start_no_run(outcomes, name):
    assert outcomes[name].startswith("MarlkitError")
    assert SETTINGS[name][1] in outcomes[name]
    assert len(outcomes[name]) < 500


@pytest.mark.parametrize("place", PLACES)
def test_control_a_huge_time_limit_is_no_damage_and_loads_under_the_cap(outcomes, place):
    assert outcomes[f"{place} long horizon"] == "loaded"
