"""Train, record, pre-train, fine-tune and certify in a third-party environment.

Needs mpe2 (`pip install ".[mpe]"`). Add --quick for a run of seconds that learns nothing.
"""

import sys

import marlkit
from marlkit import SmoothedPolicy

# Any name, factory or instance of a PettingZoo parallel environment will do.
env = "pettingzoo/mpe/simple_spread-v4"
cut = 100 if "--quick" in sys.argv else 1

teacher = marlkit.train("mappo", env, steps=300_000 // cut, progress=True)
data = marlkit.collect(teacher, env, episodes=1000 // cut, progress=True)
pretrained = marlkit.pretrain("madt", data, updates=1000 // cut, progress=True)
finetuned = marlkit.finetune(pretrained, env, steps=100_000 // cut, progress=True)

for name, policy in [("Teacher", teacher), ("Pre-trained", pretrained), ("Fine-tuned", finetuned)]:
    print(f"{name}: {marlkit.evaluate(policy, env, episodes=500 // cut, seed=1).summary()}")

smoothed = SmoothedPolicy(finetuned, sigma=0.05, samples=10_000 // cut)
print(smoothed.certify(env, seed=0, progress=True).summary())
