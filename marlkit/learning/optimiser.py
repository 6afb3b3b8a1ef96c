"""The gradient step, which on-policy, off-policy and offline learning share."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from marlkit.core.algorithm import Algorithm
from marlkit.core.batch import Batch
from marlkit.core.errors import MarlkitError


class Optimiser:
    """Adam, with a learning rate that rises over the warm-up, and falls linearly over the run.

    It calls the functional form, since `torch.optim.Adam` imports torch's compiler, which takes
    longer than a small run.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.updates = algorithm, 0
        self._parameters = [each for each in algorithm.parameters() if each.requires_grad]
        self._state: dict[int, dict[str, Tensor]] = {}
        """By parameter index, from the parameter's first gradient on."""
        self._loss = torch.tensor(math.nan)
        self._norms: list[Tensor] = []

    def step(self, batch: Batch) -> None:
        """Learn from `batch`. Nothing is copied back from a GPU."""
        algorithm, config = self.algorithm, self.algorithm.config
        self.updates += 1
        rise = min(1, self.updates / (config.warmup + 1))
        fall = 1 - algorithm.progress * (1 - config.lr_end)
        loss = algorithm.loss(batch)
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, config.max_grad_norm, foreach=True)
        self._loss = loss.detach()
        self._norms.append(norm)
        if norm.is_cpu:
            self.check()
        self._apply_gradients(config.lr * rise * fall)
        algorithm.after_update()

    @torch.no_grad()
    def _apply_gradients(self, learning_rate: float) -> None:
        parameters: list[Tensor] = []
        gradients, states = [], []
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is None:
                continue
            if index not in self._state:
                self._state[index] = {
                    "step": parameter.new_zeros((), dtype=torch.float32),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
            parameters.append(parameter)
            gradients.append(parameter.grad)
            states.append(self._state[index])
            parameter.grad = None
        adam(
            parameters,
            gradients,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def loss(self) -> float:
        """Of the latest update."""
        self.check()
        return self._loss.item()

    def check(self) -> None:
        """Refuse to go on if any update since the last check has ruined the weights."""
        norms, self._norms = self._norms, []
        for back, norm in enumerate(torch.stack(norms).tolist() if norms else (), 1 - len(norms)):
            if not math.isfinite(norm):
                raise MarlkitError(
                    f"Learning diverged: the gradient of update {self.updates + back} is not "
                    "finite. Lower lr, or look for a NaN in the environment with "
                    "`marlkit check ENV`."
                )

    def moments(self) -> dict[str, Tensor]:
        """All that Adam remembers."""
        states = self._state.items()
        return {f"{n}.{name}": value for n, state in states for name, value in state.items()}

    def restore(self, moments: Mapping[str, Tensor], updates: int) -> None:
        for key, value in moments.items():
            index, _, name = key.partition(".")
            parameter = self._parameters[int(index)]
            # The fused kernel needs each moment in the memory layout of its parameter.
            template = value if name == "step" else parameter
            restored = torch.empty_like(template, device=parameter.device).copy_(value)
            self._state.setdefault(int(index), {})[name] = restored
        self.updates = updates
