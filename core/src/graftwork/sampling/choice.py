"""Finds the fastest way of decoding that gives a model's own distribution."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from graftwork.api.errors import ModelError
from graftwork.model.adapters import expert_adapters, needs_own_forward
from graftwork.model.hardware import in_full_fp32, is_out_of_memory
from graftwork.model.network import Network
from graftwork.model.probe import PROBE_PATHS, agree
from graftwork.sampling.decoding import Decoder, HybridDecoder, TreeDecoder, has_fixed_states
from graftwork.sampling.draws import Request, Sampling
from graftwork.sampling.plain_decoding import PlainDecoder

MakeDecoder = Callable[..., Decoder]


def choose_decoder(network: Network) -> MakeDecoder:
    if expert_adapters(network.model):
        network.notify(
            "Sampling is slow, since PEFT rebuilds all the adapted experts for each token. If the "
            "model is an adapter, merge it with `graftwork export` and start from that."
        )
    if network.decodes_as_tree:
        return TreeDecoder
    name = type(network.model).__name__
    for decoder, how in _candidates(network):
        if _is_exact(network, decoder):
            if how:
                network.notify(f"{name} is sampled through its own generate(), {how}.")
            return decoder
    raise ModelError(
        f"{name} generates from a different distribution than its forward pass gives, so it cannot "
        "be trained on its own samples.\nUse another model."
    )


def _candidates(network: Network) -> Iterator[tuple[MakeDecoder, str | None]]:
    """Some models' own caches mix rows up, or let padding into their state."""
    is_usual = network.rope_switch is None and not needs_own_forward(network.model)
    if is_usual and has_fixed_states(network):
        yield HybridDecoder, None
    yield partial(PlainDecoder, pads=True), "in padded batches"
    yield partial(PlainDecoder, pads=False), "and only prompts of equal length together"
    yield _one_row, "one row at a time"


def _one_row(network: Network, sampling: Sampling, **_: Any) -> Decoder:
    return PlainDecoder(network, sampling, max_rows=1, pads=False)


@in_full_fp32()
@torch.no_grad()
def _is_exact(network: Network, make: MakeDecoder) -> bool:
    first, second, third = PROBE_PATHS
    cases = [(first, 2), (third, 3), (second[-3:], 3), (third, 2)]
    requests = [Request(*case, np.random.default_rng(0)) for case in cases]
    try:
        sampling, waiting = Sampling(stop_ids=frozenset()), deque(requests)
        decoder = make(network, sampling, max_rows=2, budget=64, precision="fp32")
        while waiting or decoder.rows:
            decoder.step(waiting)
    except Exception as error:  # whatever the model makes of our cache, or of padding
        if make is _one_row or is_out_of_memory(error):
            raise
        return False
    found, expected = [], []
    for request in requests:
        ids = torch.tensor([[*request.context, *request.ids]], device=network.device)
        with network.prepared():
            logits = network.model(input_ids=ids, use_cache=False).logits[0]
        logprobs = logits[-len(request.ids) - 1 : -1].log_softmax(-1)
        expected.append(logprobs.gather(1, ids[0, -len(request.ids) :, None])[:, 0])
        found += request.logprobs
    return agree(expected[0].new_tensor(found), torch.cat(expected), 1e-3)
