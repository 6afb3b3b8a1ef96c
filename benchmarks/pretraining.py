"""MADT's pre-training against a plain torch loop, and on ten times the data (on Linux).

Both sides fit an actor and a critic of the same sizes, on the same number of episodes an update.
"""

import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from loky import ProcessPoolExecutor
from scipy.signal import lfilter
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler

import marlkit
from marlkit.reports.tables import markdown_table
from marlkit_policies.madt import MADT
from teachers import tier

UPDATES, TURNS = 30, 5
NETWORK, OFFLINE = MADT.Policy.Config(), MADT.Pretraining.Config()


class PlainTransformer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        width = NETWORK.width
        layer = nn.TransformerEncoderLayer(
            width, NETWORK.heads, 2 * width, dropout=0, batch_first=True, norm_first=True
        )
        self.embed, self.head = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.encoder = nn.TransformerEncoder(
            layer, NETWORK.layers, nn.LayerNorm(width), enable_nested_tensor=False
        )

    def forward(self, tokens):
        # With the hint, torch uses its causal kernel, which is faster than a mask of the context.
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.encoder(self.embed(tokens), causal, is_causal=True))


def as_tensors(episode):
    steps, agents = episode.actions.shape
    ids = np.broadcast_to(np.eye(agents, dtype=np.float32), (steps, agents, agents))
    returns = lfilter([1], [1, -OFFLINE.gamma], episode.rewards[::-1])[::-1].astype(np.float32)
    tokens = np.concatenate([episode.features[:-1], ids], -1)
    arrays = tokens, episode.masks[:-1], episode.states[:-1], episode.actions + 1, returns
    return [torch.tensor(array) for array in (*arrays, np.ones(steps, np.bool_))]


def plain_seconds(data, episodes):
    """Of one update. The episodes are tensors in memory before the clock starts."""
    spec = data.spec
    actor = PlainTransformer(spec.features + spec.size, spec.actions)
    critic = PlainTransformer(spec.state_size, 1)
    weights = [*actor.parameters(), *critic.parameters()]
    optimiser = torch.optim.Adam(weights, OFFLINE.lr, fused=True)
    loader = DataLoader(
        episodes,
        round(OFFLINE.batch_steps / data.mean_length),
        sampler=RandomSampler(episodes, num_samples=10**6),
        collate_fn=lambda some: [pad_sequence(field, True) for field in zip(*some, strict=True)],
    )
    clock = []
    for tokens, masks, states, actions, returns, played in islice(loader, UPDATES):
        tokens, masks, actions = (x.transpose(1, 2).flatten(0, 1) for x in (tokens, masks, actions))
        logits = actor(tokens).masked_fill(~masks, -1e9).flatten(0, 1)
        loss = functional.cross_entropy(logits, actions.flatten() - 1, ignore_index=-1)
        loss = loss + 0.5 * (critic(states)[..., 0] - returns)[played].square().mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, OFFLINE.max_grad_norm)
        optimiser.step()
        clock.append(time.perf_counter())
    return np.diff(clock).mean()


def our_seconds(data, updates=UPDATES):
    clock = []
    marlkit.pretrain(
        "madt", data, updates=updates, callback=lambda *_: clock.append(time.perf_counter())
    )
    return np.diff(clock).mean()


def footprint(folder):
    """The seconds of an update, and the MiB that the process has to itself."""
    data = marlkit.load_dataset(folder)
    seconds = our_seconds(data, 150)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["RssAnon"].split()[0]) / 1024


def main():
    rows = []
    tasks = {
        "3m": tier("3m", "medium"),
        "2s3z": tier("2s3z", "good"),
        "3s5z": tier("3s5z", "good"),
    }
    for name, data in tasks.items():
        episodes = list(map(as_tensors, data))
        turns = [(our_seconds(data), plain_seconds(data, episodes)) for _ in range(TURNS)]
        ours, plain = map(statistics.median, zip(*turns, strict=True))
        rows.append([name, f"{1e3 * ours:.0f} ms", f"{1e3 * plain:.0f} ms", f"{plain / ours:.1f}×"])
    print(markdown_table(["Map", "marlkit", "Plain torch", "Speed-up"], rows), "\n")
    rows = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as fresh:
            marlkit.join_datasets([tasks["2s3z"]] * times).save(folder)
            size = sum(file.stat().st_size for file in Path(folder).iterdir()) >> 20
            seconds, memory = fresh.submit(footprint, folder).result()
        rows.append([f"{size:,} MiB", f"{1e3 * seconds:.0f} ms", f"{memory:.0f} MiB"])
    print(markdown_table(["Dataset", "An update", "Private memory"], rows))


if __name__ == "__main__":
    main()
