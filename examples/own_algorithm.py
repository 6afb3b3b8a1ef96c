"""A new algorithm in a few lines: REINFORCE, for any network and any environment."""

import torch

import marlkit
from marlkit.testing import CoordinationProbe


class StochasticPolicy(marlkit.NetworkPolicy):
    stochastic = True


class Reinforce(marlkit.Algorithm):
    Policy = StochasticPolicy
    Config = marlkit.OnPolicyConfig

    def loss(self, batch):
        logits = self.policy.scores(batch.observation)
        log_probabilities = marlkit.legal_log_softmax(logits, batch.observation.mask)
        returns = marlkit.lambda_returns(
            batch, torch.zeros_like(batch.rewards), self.config.gamma, 1
        )
        advantages = returns - marlkit.masked_mean(returns, batch.played)
        gain = marlkit.take(log_probabilities, batch.actions) * advantages[..., None]
        return -marlkit.masked_mean(gain, batch.acted)


policy = marlkit.train(Reinforce, CoordinationProbe, steps=6000, round_steps=200, epochs=1)
print(marlkit.evaluate(policy, CoordinationProbe).summary())
