"""Turns logits into tokens. A checkpoint's own generation settings play no part."""

import attrs
import numpy as np
import torch
from torch import Tensor

from graftwork.errors import DivergedError
from graftwork.model.tree import Path


@attrs.define(eq=False)
class Request:
    """One completion in the making."""

    context: Path
    max_tokens: int
    random: np.random.Generator
    """Its own stream, so that its tokens do not depend on which rows share its batch."""
    ids: list[int] = attrs.field(factory=list)
    logprobs: list[float] = attrs.field(factory=list)
    full_logprobs: list[float] = attrs.field(factory=list)
    """Before top-k and top-p; empty without them."""
    stopped: bool = False

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.ids) >= self.max_tokens


@attrs.frozen(kw_only=True)
class Sampling:
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def probabilities(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary], after temperature, top-k and then top-p."""
        logits = logits.float() / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            best, tokens = logits.topk(self.top_k)
        elif self.top_p < 1:
            best, tokens = logits.sort(descending=True)
        else:
            return logits.softmax(-1)
        if self.top_p < 1:
            shares = best.softmax(-1)
            best = best.masked_fill(shares.cumsum(-1) - shares >= self.top_p, -torch.inf)
        return torch.zeros_like(logits).scatter_(1, tokens, best.softmax(-1))

    def extend(self, requests: list[Request], logits: Tensor) -> None:
        """Add one token to each request, from its row of logits."""
        probabilities = self.probabilities(logits)
        cumulative = probabilities.cumsum(-1)
        # In (0, 1]: the first token whose cumulative share reaches it has a share above 0.
        draws = logits.new_tensor([[1 - r.random.random()] for r in requests], dtype=torch.float32)
        ids = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        logprobs = probabilities.gather(1, ids.clamp(max=logits.shape[-1] - 1)).log()[:, 0].tolist()
        if np.isnan(logprobs).any():
            raise DivergedError("The policy's logits are not finite. Lower learning_rate.")
        for request, token, logprob in zip(requests, ids[:, 0].tolist(), logprobs, strict=True):
            request.ids.append(token)
            request.logprobs.append(logprob)
            request.stopped = token in self.stop_ids
        if self.top_k or self.top_p < 1:
            scaled = logits.float() / self.temperature
            full = scaled.gather(1, ids)[:, 0] - scaled.logsumexp(-1)
            for request, logprob in zip(requests, full.tolist(), strict=True):
                request.full_logprobs.append(logprob)
