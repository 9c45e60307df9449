"""Adafactor, RMSprop and Adagrad, as transformers' Trainer builds them."""

from typing import Any

import attrs
import torch
from attrs.validators import ge, gt, lt

import graftwork as gw
from graftwork_optimizers._plugin import Groups, OptimizerPlugin, without_names


class _Adafactor(OptimizerPlugin):
    """Keeps a mean squared gradient for each row and each column (arXiv:1804.04235)."""

    needs_whole_weights = True

    def state_bytes(self, options: Any, embeddings: float) -> float:
        """4 / r for the factors of LoRA, and next to nothing for a whole matrix."""
        return 0.01 if embeddings else 4 / 16

    @gw.hookimpl
    def graftwork_optimizer(self, parameter_groups: Groups) -> torch.optim.Optimizer:
        # torch's Adafactor scales each step by the weight's size, and so needs other rates.
        from transformers.optimization import Adafactor

        groups = without_names(parameter_groups)
        return Adafactor(groups, scale_parameter=False, relative_step=False)  # type: ignore[no-untyped-call]


class _RMSprop(OptimizerPlugin):
    """Divides the gradient by the root of its running mean square."""

    @attrs.frozen(kw_only=True)
    class Options:
        alpha: float = attrs.field(default=0.99, validator=[ge(0), lt(1)])
        """The decay of the mean squared gradient."""
        eps: float = attrs.field(default=1e-8, validator=gt(0))
        """What is added to the divisor."""
        momentum: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
        """The decay of the sum of earlier updates."""
        centered: bool = False
        """Divide by the gradient's deviation instead."""

    def state_bytes(self, options: Options, embeddings: float) -> float:
        return 4 * (1 + bool(options.momentum) + bool(options.centered))

    @gw.hookimpl
    def graftwork_optimizer(
        self, parameter_groups: Groups, options: Options
    ) -> torch.optim.Optimizer:
        # `foreach` would hold a further copy of the whole state during the step.
        groups = without_names(parameter_groups)
        return torch.optim.RMSprop(groups, foreach=False, **attrs.asdict(options))


class _Adagrad(OptimizerPlugin):
    """Divides the gradient by the root of the sum of all its squares so far."""

    @attrs.frozen(kw_only=True)
    class Options:
        lr_decay: float = attrs.field(default=0.0, validator=ge(0))
        """The learning rate is divided by 1 + this times the steps taken."""
        eps: float = attrs.field(default=1e-10, validator=gt(0))
        """What is added to the divisor."""

    def state_bytes(self, options: Options, embeddings: float) -> float:
        return 4

    @gw.hookimpl
    def graftwork_optimizer(
        self, parameter_groups: Groups, options: Options
    ) -> torch.optim.Optimizer:
        groups = without_names(parameter_groups)
        return torch.optim.Adagrad(groups, foreach=False, **attrs.asdict(options))


adafactor, rmsprop, adagrad = _Adafactor(), _RMSprop(), _Adagrad()
