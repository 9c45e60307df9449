"""The sampler's cache spares work, and never changes what is sampled."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import families
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import varied

import graftwork as gw
from graftwork.model.probe import prepare
from graftwork.sampling import decoding, fast_paths, kv_cache
from graftwork.sampling.batching import BatchSampler
from graftwork.sampling.draws import Sampling

MODEL = tiny.model("qwen2", sliding_window=5, use_sliding_window=True, max_window_layers=1)
NETWORK = prepare(MODEL)
HYBRID = prepare(families.make("qwen3_5_text"))


def replaying(function, other):
    """A stand-in for a CUDA graph: it reads and writes the tensors that it was recorded with."""
    output = function()
    return SimpleNamespace(replay=lambda: output.copy_(function())), output


def decode_as(way, monkeypatch, record=replaying):
    monkeypatch.setattr(kv_cache, "PAGE", 4)
    monkeypatch.setattr(kv_cache, "uses_bag_attention", lambda device: way == "cpu")
    monkeypatch.setattr(decoding, "can_record_graphs", lambda device: way == "graphs")
    monkeypatch.setattr(fast_paths, "record_graph", record)


def play(episodes, max_rows=8, budget=99, network=NETWORK):
    """An episode is, for each turn, what is added to its history and how much is sampled."""
    numbers = {"version": 0, "max_rows": max_rows, "budget": budget}
    numbers["decoder"] = decoding.HybridDecoder if network.why_no_tree else decoding.TreeDecoder
    sampler = BatchSampler(network, Sampling(stop_ids=frozenset()), precision="fp32", **numbers)
    turns, model = [], network.model
    play.decoder = sampler._decoder

    async def episode(number, script):
        history = ()
        for added, length in script:
            turns.append(turn := await sampler.sample((*history, *added), length, [number]))
            history = (*turn.context_ids, *turn.sampled_ids)

    async def main():
        await asyncio.gather(*(episode(*own) for own in enumerate(episodes)))

    sizes, embedding = [], model.get_input_embeddings()
    with embedding.register_forward_hook(lambda *a: sizes.append(a[1][0].numel())):
        asyncio.run(main())
    for turn in turns:
        tiny.close(turn.logprobs, tiny.logprobs(model, turn.context_ids, turn.sampled_ids), 3e-5)
    return sizes


added = st.lists(st.integers(9, 10), min_size=1, max_size=9).map(tuple)
scripts = st.lists(st.tuples(added, st.integers(1, 6)), min_size=1, max_size=3)


@pytest.mark.parametrize("way", ["cpu", "gpu", "graphs"])
@settings(max_examples=15)
@given(st.lists(scripts, min_size=1, max_size=6), st.integers(1, 7), st.sampled_from([6, 99]))
def test_any_mix_of_episodes_reports_the_plain_forward(monkeypatch, way, episodes, rows, budget):
    decode_as(way, monkeypatch)
    play(episodes, rows, budget)


@pytest.mark.parametrize("network", [NETWORK, HYBRID], ids=["tree", "hybrid"])
@settings(max_examples=15)
@given(st.lists(scripts, min_size=1, max_size=4), st.integers(1, 7), st.integers(1, 30))
def test_groups_in_little_memory_report_the_plain_forward(
    monkeypatch, network, episodes, rows, pages
):
    decode_as("cpu", monkeypatch)
    page = 4 * 4 * decoding.cached_values(network.config)
    for decoder in (decoding.TreeDecoder, decoding.HybridDecoder):
        monkeypatch.setattr(decoder, "_free_for_pages", lambda self: pages * page)
    play([script for script in episodes for _ in range(2)], rows, 6, network)


@pytest.mark.parametrize("network", [NETWORK, HYBRID], ids=["tree", "hybrid"])
def test_a_prompt_is_stored_and_computed_once_for_its_group(monkeypatch, network):
    decode_as("cpu", monkeypatch)
    sizes = play([[((9 + n // 4,) * 41, 2 + n % 3)] for n in range(8)], 3, network=network)
    assert sum(size > 40 for size in sizes) == 2
    assert play.decoder.pages.count <= 1 + 2 * 10 + 3 + 1  # two prompts, and a page for each row


def test_a_hybrid_decodes_prompts_of_unequal_length_together():
    sizes = play([[((9,) * length, 6)] for length in (1, 4, 9, 30)], network=HYBRID)
    assert sizes[-9:] == [1, 4, 9, 30] + [4] * 5


MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "chunk_size": 4, "head_dim": 8}
OTHER_HYBRIDS = {
    "nemotron_h": {**MAMBA, "layers_block_type": ["mamba", "attention"], "num_hidden_layers": ...},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}


@pytest.mark.parametrize("family", OTHER_HYBRIDS)
def test_a_hybrids_cache_is_as_large_as_its_limit_assumes(family):
    network = prepare(tiny.model(family, **OTHER_HYBRIDS[family]))
    play([[((9,) * length, 3)] for length in (1, 6)], network=network)
    stored = sum(tensor[0, 0].numel() for layer in play.decoder._cache.layers for tensor in layer)
    assert decoding.cached_values(network.config) == stored > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_cache_is_freed_before_training_without_the_collector(train, monkeypatch, family):
    made, alive = weakref.WeakSet(), []
    for name in ("KvCache", "_new_states"):

        def noting(*args, make=getattr(decoding, name)):  # noqa: B008
            made.add(one := make(*args))
            return one

        monkeypatch.setattr(decoding, name, noting)

    class Watch:
        @gw.hookimpl
        def graftwork_before_step(self):
            alive.append(len(made))

    options = {"reward_funcs": varied, "max_completion_length": 4, "plugins": [Watch()]}
    gc.disable()
    try:
        train("grpo", [{"prompt": "q"}], model=families.make(family), max_steps=2, **options)
    finally:
        gc.enable()
    assert {*alive} == {0}


def test_an_agents_history_is_computed_once():
    episodes = [[((9,) * 20, 2 + n), ((10, 11), 5 - n), ((12, 13, 14), 3)] for n in range(4)]
    each = 2 + 5 + 2 + 3 + 3
    assert sum(play(episodes)) == 20 + 4 * (each - 1)  # the last token is never read


def test_a_graph_is_recorded_once_for_a_shape_and_then_replayed(monkeypatch):
    replays = []

    def counting(function, other):
        graph, output = replaying(function, other)
        replays.append(own := [])
        return SimpleNamespace(replay=lambda: own.append(graph.replay())), output

    decode_as("graphs", monkeypatch, counting)
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    play([[((9, 10), 20), ((11,), 1)], [((9, 11), 10)]])
    assert list(map(len, replays)) == [12, 3]


def test_rows_that_finish_one_by_one_need_few_graphs(monkeypatch):
    recorded = []
    decode_as("graphs", monkeypatch, lambda *a: recorded.append(1) or replaying(*a))
    monkeypatch.setattr(kv_cache, "PAGE", 64)
    play([[((9,), 4 + n // 4)] for n in range(64)], 64)
    assert len(recorded) == 3  # of 64, 32 and 16 rows


def test_a_graph_is_not_replayed_once_the_cache_has_moved(monkeypatch):
    def bound(function, other):
        graph, output = replaying(function, other)
        keys = play.decoder._cache.layers[0][0]
        check = lambda: play.decoder._cache.layers[0][0] is keys or pytest.fail("stale")  # noqa: E731
        return SimpleNamespace(replay=lambda: (check(), graph.replay())), output

    decode_as("graphs", monkeypatch, bound)
    monkeypatch.setattr(kv_cache, "PAGE", 32)
    play([[((9, 10), 25)], [((9, 11), 6), ((12,) * 70, 1)]])


def refusing(function, other):
    raise RuntimeError("called a synchronizing CUDA operation")


def stuck(function, other):
    return SimpleNamespace(replay=lambda: None), function()


@pytest.mark.parametrize("record", [refusing, stuck])
def test_a_step_that_a_graph_cannot_hold_is_run_without_one(monkeypatch, record):
    tries, notices = [], []
    decode_as("graphs", monkeypatch, lambda *a: tries.append(1) or record(*a))
    monkeypatch.setattr(kv_cache, "PAGE", 64)
    monkeypatch.setattr(NETWORK, "notify", notices.append)
    play([[((9, 10), 12), ((11,), 30)]])
    assert tries == [1]
    assert ["without CUDA graphs" in notice for notice in notices] == [True]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_real_graph_reports_the_plain_forward():
    model = tiny.model().cuda()
    numbers = {"version": 0, "max_rows": 4, "budget": 99}
    sampler = BatchSampler(
        prepare(model), Sampling(stop_ids=frozenset()), precision="fp32", **numbers
    )

    async def main():
        return await asyncio.gather(*(sampler.sample((9, n), 9 * n, [n]) for n in range(1, 7)))

    for turn in asyncio.run(main()):
        tiny.close(turn.logprobs, tiny.logprobs(model, turn.context_ids, turn.sampled_ids), 1e-3)
    assert sampler._decoder._graphs.checked
    assert not sampler._decoder._graphs.failed
