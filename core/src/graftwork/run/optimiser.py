"""The optimiser, its schedule and gradient clipping, over every trained model."""

from collections.abc import Mapping
from math import ceil, isfinite
from typing import Any

import torch
from accelerate import Accelerator
from transformers import get_scheduler

from graftwork.errors import TrainingError
from graftwork.model.network import Network
from graftwork.run.options import OptimiserOptions


class Optimiser:
    def __init__(
        self,
        rates: Mapping[Network, float],
        options: OptimiserOptions,
        total_steps: int,
        accelerator: Accelerator,
    ) -> None:
        """`rates` has the peak learning rate of each trained model, the policy first."""
        groups: list[dict[str, Any]] = []
        for network, rate in rates.items():
            trained = [(n, p) for n, p in network.named_parameters() if p.requires_grad]
            for decays in (True, False):
                own = [p for n, p in trained if (p.dim() > 1 and "bias" not in n) == decays]
                groups.append(
                    {"params": own, "lr": rate, "weight_decay": options.weight_decay * decays}
                )
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._optimizer: torch.optim.Optimizer
        if options.optim == "sgd":
            self._optimizer = torch.optim.SGD(groups)
        else:
            self._optimizer = torch.optim.AdamW(
                groups,
                betas=(options.adam_beta1, options.adam_beta2),
                eps=options.adam_epsilon,
                fused=options.optim.endswith("fused") or None,
            )
        warmup = options.warmup_steps * (total_steps if options.warmup_steps < 1 else 1)
        self._schedule = get_scheduler(
            options.lr_scheduler_type, self._optimizer, ceil(warmup), total_steps
        )
        self._max_norm = options.max_grad_norm or torch.inf
        self._accelerator = accelerator
        self._optimizer.zero_grad()  # a model passed in may come with gradients

    def step(self, number: int, loss: float) -> dict[str, float]:
        norm = float(self._accelerator.clip_grad_norm_(self._parameters, self._max_norm))
        if not (isfinite(loss) and isfinite(norm)):
            raise TrainingError(
                f"At step {number} the loss is {loss} and the gradient norm is {norm}, so the run "
                "stopped before that update.\nLower learning_rate, or try precision fp32. In a "
                "loss of your own, look for a division by 0, even outside its mask."
            )
        if not norm:  # a step that teaches nothing changes nothing, by momentum or by decay
            self._optimizer.zero_grad()
        rate = self._optimizer.param_groups[0]["lr"]
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()
        return {"grad_norm": norm, "learning_rate": rate}
