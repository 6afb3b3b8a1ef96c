"""Writes small runs and results for a report to read, and reads the report back."""

import csv
import json
import re
import zlib
from pathlib import Path

import torch

import marlkit
from marlkit.core.files import stamp, write_json, write_tensors
from marlkit.learning.run_folder import Run
from marlkit.learning.settings import EnvSource, Settings
from marlkit.reports.stored_runs import read_policy_checksum


def store(
    directory,
    seed=0,
    score=1.0,
    rows=(),
    env="a",
    algorithm="qmix",
    win_rate=None,
    env_checksum=None,
    episodes=2,
    **settings,
):
    """A finished run, whose one weight is unique to its directory and seed."""
    directory, settings = Path(directory), {"job": "train", "versions": {}} | settings
    names = [env] if isinstance(env, str) else env
    envs = tuple(EnvSource(name, checksum=env_checksum) for name in names)
    stored = Settings(algorithm=algorithm, seed=seed, envs=envs, **settings).sealed()
    write_json(directory / "settings.json", "settings", stored)
    record = Run(algorithm, names[0], seed, stored.options, "0.4.0", 1.0, list(rows))
    write_json(directory / "run.json", "run", record)
    lines = (json.dumps(row | stamp("metrics")) + "\n" for row in rows)
    (directory / "metrics.jsonl").write_text("".join(lines))
    weights = {"weight": torch.tensor(zlib.crc32(repr((directory, seed)).encode()))}
    write_tensors(directory / "policy.safetensors", "policy", {}, weights)
    if score is not None:
        played = marlkit.Evaluation(episodes, score, 1.0, win_rate, (score - 1, score + 1))
        identity = {"env": names[0], "env_checksum": env_checksum, **identify_policy(directory)}
        write_json(directory / "evaluation.json", "evaluation", played.to_dict() | identity)
    return directory


def identify_policy(run_directory):
    return {"policy_checksum": read_policy_checksum(Path(run_directory, "policy.safetensors"))}


def store_certificate(directory, run_directory, **fields):
    """By default, an expected-return certificate of the policy in `run_directory`."""
    defaults = {"sigma": 0.1, "statement": "", "samples": 50, "bounds": {"0.1": 1.0}}
    content = {"certificates": [defaults | identify_policy(run_directory) | fields]}
    write_json(Path(directory, "certificates.json"), "certificates", content)


def exported(report, name):
    with Path(report.page).with_name(f"report-{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def words_of(report):
    body = Path(report.page).read_text("utf-8").partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]*>", " ", body).split())
