"""The rollout loop, the optimiser loop, and the functions built on them."""
