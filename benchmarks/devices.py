"""The same work on the CPU and on a GPU, in one run. It needs CUDA, and takes a few minutes."""

import statistics
import time
from functools import partial

import torch

import marlkit
from marlkit.reports.tables import markdown_table
from rounds import pace

SMALL_MAP, LARGE_MAP = "smac-sim/3m", "smac-sim/27m_vs_30m"


def measure_median_seconds(function, repeats):
    """After one warm-up call. Each function here waits for its result on the host."""
    function()
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_training(algorithm, env, net, device):
    options = {"net": net, "round_steps": 2048, "device": device}
    return 1000 / pace(algorithm, env, options, skipped=2, rounds=3)[0].rate


def measure_pretraining(env, width, device):
    data = marlkit.collect(marlkit.train("vdn", env, steps=1), env, episodes=64)
    times = []
    options = {"updates": 30, "width": width, "batch_steps": 1024, "device": device}
    marlkit.pretrain("madt", data, callback=lambda *_: times.append(time.perf_counter()), **options)
    return (times[-1] - times[9]) / 20


def measure_certified_step(env, net, samples, device):
    policy = marlkit.train("mappo", env, steps=1, net=net)
    smoothed = marlkit.SmoothedPolicy(policy, samples=samples, device=device)
    observations, _ = marlkit.make_env(env).reset(seed=0)
    return measure_median_seconds(partial(smoothed.certify_step, observations), repeats=5)


WORK = {
    **{
        f"{algorithm.upper()} ({net}) on {env}, 1,000 steps": partial(
            measure_training, algorithm, env, net
        )
        for env in (SMALL_MAP, LARGE_MAP)
        for algorithm, net in (("mappo", "mlp"), ("qmix", "gru"))
    },
    **{
        f"MADT of width {width} on {env}, an offline update": partial(
            measure_pretraining, env, width
        )
        for env, width in ((SMALL_MAP, 64), (LARGE_MAP, 256))
    },
    **{
        f"A certified step ({net}) on {env}, {samples:,} samples": partial(
            measure_certified_step, env, net, samples
        )
        for env, net, samples in (
            (SMALL_MAP, "mlp", 10_000),
            (SMALL_MAP, "mlp", 1_000_000),
            (LARGE_MAP, "gru", 10_000),
        )
    },
}

if __name__ == "__main__":
    rows = []
    for name, measure in WORK.items():
        cpu, gpu = measure("cpu"), measure("cuda")
        rows.append((name, f"{cpu * 1000:,.1f} ms", f"{gpu * 1000:,.1f} ms", f"{cpu / gpu:.1f}×"))
    gpu_name = torch.cuda.get_device_name()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {gpu_name}\n")
    print(markdown_table(["Work", "CPU", "GPU", "Speed-up"], rows))
