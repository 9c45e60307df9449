"""`sync_ref_model`: a reference that follows the policy."""

import torch

from graftwork.errors import OptionError
from graftwork.run.engines.local import Engine
from graftwork.run.options.settings import ReferenceOptions


class Follower:
    """reference <- (1 - alpha) * reference + alpha * policy, from TR-DPO (arXiv:2404.09656)."""

    def __init__(self, engine: Engine, options: ReferenceOptions) -> None:
        self._options, own = options, engine.parameters["reference"]
        trained = {name: p for name, p in engine.parameters["policy"].items() if p.requires_grad}
        if any(name not in own or own[name].shape != p.shape for name, p in trained.items()):
            raise OptionError(
                "sync_ref_model mixes the policy's trained weights into ref_model, which has "
                "others.\nGive one of the same shape, or remove one of the two options."
            )
        self._pairs = [(own[name], parameter) for name, parameter in trained.items()]

    @torch.no_grad()
    def follow(self, step: int) -> None:
        if step % self._options.ref_model_sync_steps == 0:
            for reference, policy in self._pairs:
                reference.lerp_(policy, self._options.ref_model_mixup_alpha)
