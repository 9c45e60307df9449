"""A sampler that takes the likeliest token, by the model's plain forward pass."""

import torch
import transformers

import graftwork as gw


class Greedy:
    keeps_versions = False

    def __init__(self, stop_ids):
        self.stop_ids, self.model = stop_ids, None

    async def load(self, weights):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(weights).float().eval()

    async def sample(self, context_ids, *, max_tokens, seed):
        ids, logprobs, reason = [], [], "length"
        while len(ids) < max_tokens and reason == "length":
            with torch.no_grad():
                logits = self.model(torch.tensor([[*context_ids, *ids]])).logits[0, -1]
            ids.append(int(logits.argmax()))
            logprobs.append(float(logits.log_softmax(-1).max()))
            reason = "stop" if ids[-1] in self.stop_ids else reason
        return gw.Turn(
            context_ids=context_ids,
            sampled_ids=ids,
            logprobs=logprobs,
            policy_version=None,
            finish_reason=reason,
        )

    async def close(self):
        self.model = None


@gw.hookimpl
def graftwork_sampler(encoder):
    return Greedy(encoder.stop_ids)
