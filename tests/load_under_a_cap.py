"""Loads each file named on the command line with little memory to spare, and prints what happens.

The limit on CPU time turns a hang into a failure.
"""

import json
import resource
import sys
from pathlib import Path

import marlkit

SPARE_BYTES = 512 << 20
CPU_SECONDS = 60
STORED = Path(__file__).parent / "stored/v1"

# Imports and compiling come before the cap.
marlkit.load_policy(STORED / "madt.safetensors")
marlkit.load_dataset(STORED / "dataset")
marlkit.train("vdn", "Switch2-v0", steps=1)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)

for path in map(Path, sys.argv[1:]):
    try:
        load = marlkit.load_dataset if path.is_dir() else marlkit.load_policy
        (marlkit.rerun if path.suffix == ".json" else load)(path)
        outcome = "loaded"
    except Exception as error:
        outcome = f"{type(error).__name__}: {str(error)[:2000]}"
    print(json.dumps([path.name, outcome]), flush=True)
