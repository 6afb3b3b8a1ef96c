"""Advantage actor-critic: each agent follows the advantage that one central critic gives."""

from dataclasses import dataclass

from torch import Tensor

import marlkit


@dataclass(frozen=True, kw_only=True)
class A2CConfig(marlkit.OnPolicyConfig):
    lr: marlkit.Positive = 0.01
    round_steps: marlkit.Count = 128
    # Nothing corrects for a policy that has moved on, so each round gives one update.
    epochs: marlkit.Count = 1
    minibatches: marlkit.Count = 1
    td_lambda: marlkit.Fraction = marlkit.option(0.9, "λ of the critic's targets")
    entropy: marlkit.NonNegative = marlkit.option(0.05, "Weight of the entropy bonus")


class ActorCritic(marlkit.NetworkPolicy):
    stochastic = True

    def __init__(self, spec: marlkit.TeamSpec, config: marlkit.NetworkConfig | None = None) -> None:
        super().__init__(spec, config)
        self.critic = marlkit.Critic(spec.state_size, self.config)

    def observe(self, batch: marlkit.Batch) -> None:
        super().observe(batch)
        self.critic.scaler.update(self.aligned_states(batch.states[batch.played]))


class A2C(marlkit.Algorithm):
    Policy = ActorCritic
    Config = A2CConfig
    policy: ActorCritic
    config: A2CConfig

    def loss(self, batch: marlkit.Batch) -> Tensor:
        observation, critic = batch.observation, self.policy.critic
        values = critic(self.policy.aligned_states(batch.states), observation.step)
        returns = marlkit.lambda_returns(batch, values, self.config.gamma, self.config.td_lambda)
        critic.returns.update(returns, batch.played)
        advantages = (returns - values.detach()) / critic.spread

        logs = marlkit.legal_log_softmax(self.policy.scores(observation), observation.mask)
        gain = marlkit.take(logs, batch.actions) * advantages[..., None]  # [..., agents]
        entropy = -(logs.exp() * logs).sum(-1)
        actor_loss = -marlkit.masked_mean(gain + self.config.entropy * entropy, batch.acted)
        return actor_loss + marlkit.masked_mean(critic.squared_error(values, returns), batch.played)
