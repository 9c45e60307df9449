"""The CUDA path of training: against stand-ins on any machine, and for real where there is CUDA."""

import contextlib
import copy
import json
from itertools import pairwise
from unittest.mock import MagicMock, Mock

import families
import pytest
import tiny
import torch
import transformers
from scripted import Watcher, varied
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from graftwork.learner.fsdp import Shards
from graftwork.learner.local import LocalLearner
from graftwork.model import hardware, norms, varlen
from graftwork.model.attention import Kernel
from graftwork.model.probe import prepare
from graftwork.model.tree import build_tree
from graftwork.processes.group import Processes
from graftwork.sampling import fast_paths, kv_cache

CPU = torch.device("cpu")
ROWS = [([9, 10, 11, 12, 13], [20, 21, 22 + i, *[30] * 2 * i]) for i in range(4)] + [([8], [7, 6])]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def flash(query, key, value, starts, key_starts, most, most_keys, *, aligned=True, **options):
    """FlashAttention's variable-length kernel, as its documentation describes it."""
    if "block_table" in options:
        tables, lengths = options.pop("block_table"), options.pop("seqused_k")
        assert tables.dtype == lengths.dtype == torch.int32
        assert key.is_contiguous() and key.shape[1] % 256 == 0  # noqa: PT018
        assert most_keys >= lengths.max()
        assert options["window_size"] != (-1, 0), "a causal mask rules out its decoding kernel"
        key, value = (
            torch.cat(
                [t[pages].flatten(0, 1)[:n] for pages, n in zip(tables, lengths, strict=True)]
            )
            for t in (key, value)
        )
        key_starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        most_keys = lengths.max()
    real = {"scale", "window_size", "enable_gqa"}
    assert options.keys() <= real
    assert starts.dtype == key_starts.dtype == torch.int32
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert (most, most_keys) == (starts.diff().max(), key_starts.diff().max())
    repeats = query.shape[1] // key.shape[1] if options.get("enable_gqa") else 1
    key, value = (t.float().repeat_interleave(repeats, 1) for t in (key, value))
    (left, right), outputs = options["window_size"], []
    for own, keys in zip(pairwise(starts), pairwise(key_starts), strict=True):
        q, k, v = query[slice(*own)].float(), key[slice(*keys)], value[slice(*keys)]
        behind = torch.arange(len(q))[:, None] + (len(k) - len(q)) * aligned - torch.arange(len(k))
        hidden = ((behind < -right) & (right >= 0)) | ((behind > left) & (left >= 0))
        logits = torch.einsum("qhd,khd->hqk", q, k).float() * options["scale"]
        weights = logits.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs).bfloat16()


@pytest.fixture
def kernel(monkeypatch):
    """Puts a stand-in in the kernel's place, and gives the list of its calls."""

    def install(*, shares_heads=True, **flaws):
        calls = []
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
        monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
        monkeypatch.setattr(varlen, "is_available", lambda device: True)
        monkeypatch.setattr(kv_cache, "uses_bag_attention", lambda device: False)
        monkeypatch.setattr(varlen, "_has_gqa", lambda: shares_heads)
        monkeypatch.setattr(
            varlen,
            "varlen_attn",
            lambda *a, **k: calls.append(1) or flash(*a, **k, **flaws),
        )
        varlen.self_test_failure.cache_clear()
        return calls

    yield install
    varlen.self_test_failure.cache_clear()


def assert_gradient_is_the_plain_one(gradient, **options):
    model = tiny.model("qwen2", sliding_window=3, use_sliding_window=True, max_window_layers=1)
    plain = copy.deepcopy(model)
    expected = tiny.backward(plain, -torch.cat([tiny.logprobs(plain, *r) for r in ROWS]).mean())
    _, ours = gradient("sft", [tiny.row(*row) for row in ROWS], model, precision="bf16", **options)
    assert (ours - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("shares_heads", [True, False], ids=["torch 2.12", "torch 2.11"])
def test_a_tree_is_one_call_of_the_kernel_for_each_layer(gradient, kernel, shares_heads):
    calls = kernel(shares_heads=shares_heads)
    assert varlen.self_test_failure(CPU, varlen.check_branches, 8) is None
    calls.clear()
    assert_gradient_is_the_plain_one(gradient)
    assert len(calls) == 2


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_long_prompts_keys_are_not_kept_for_each_short_branch(gradient, kernel, checkpointed):
    calls, model = kernel(), tiny.model()
    rows, plain = [([9, 10] * 20, [20 + n, 30]) for n in range(8)], copy.deepcopy(model)
    expected = tiny.backward(plain, -torch.cat([tiny.logprobs(plain, *r) for r in rows]).mean())
    assert varlen.self_test_failure(CPU, varlen.check_branches, 8) is None
    calls.clear()
    options = {"precision": "bf16", "gradient_checkpointing": checkpointed}
    _, ours = gradient("sft", [tiny.row(*row) for row in rows], model, **options)
    assert (ours - expected).norm() < 0.03 * expected.norm()
    assert len(calls) == 2 * (2 + checkpointed), "each layer's attention is made again"


def notices(folder):
    return " ".join(json.loads((folder / "run.json").read_text())["notices"])


def test_the_kernel_can_be_checked_inside_a_checkpointed_layer(gradient, kernel, tmp_path):
    kernel()
    assert_gradient_is_the_plain_one(gradient, gradient_checkpointing=True, output_dir=tmp_path)
    assert "block by block" not in notices(tmp_path)


def test_a_kernel_that_aligns_its_mask_otherwise_is_not_used(gradient, kernel, tmp_path):
    kernel(aligned=False)
    assert_gradient_is_the_plain_one(gradient, output_dir=tmp_path)
    assert "block by block, since torch's varlen_attn fails" in notices(tmp_path)


def assert_samples_are_the_plain_ones(train):
    model = tiny.model("qwen2", sliding_window=3, use_sliding_window=True, max_window_layers=1)
    plain, watcher = copy.deepcopy(model), Watcher()
    rows = [{"prompt_ids": [9, 10, 11] * n} for n in (1, 85, 86)]
    run = train("grpo", rows, model=model, precision="bf16", plugins=[watcher], **ONLINE)
    for (turn,) in (rollout.turns for rollout in watcher.rollouts):
        expected = tiny.logprobs(plain, turn.context_ids, turn.sampled_ids)
        tiny.close(turn.logprobs, expected, 0.01)
    return notices(run.output_dir)


@pytest.mark.parametrize("aligned", [True, False])
def test_decoding_reads_the_pages_through_the_kernel_if_that_is_right(train, kernel, aligned):
    kernel(aligned=aligned)
    assert ("Decoding copies" in assert_samples_are_the_plain_ones(train)) != aligned


def test_a_hybrid_with_large_heads_gets_the_kernel_and_its_probe_is_no_fallback(train, kernel):
    calls, model = kernel(), families.make("qwen3_5_text", head_dim=256)
    run = train("grpo", [{"prompt": "q"}], model=model, precision="bf16", **ONLINE)
    assert calls
    assert "FlashAttention" not in notices(run.output_dir)
    assert "fails its check" not in notices(run.output_dir)
    assert varlen.self_test_failure(CPU, varlen.check_branches, 256) is None


def test_a_run_in_fp32_is_told_that_it_does_without_the_kernel(train, kernel):
    calls, run = kernel(), train("sft", [tiny.row(*ROWS[0])], precision="fp32")
    assert not calls
    assert "FlashAttention has no fp32" in notices(run.output_dir)


def test_all_graphs_are_recorded_on_one_stream(monkeypatch):
    """Or, says torch, they do not share their pool's memory."""
    cuda = Mock(Stream=lambda *_: Mock(), stream=MagicMock(), graph=MagicMock())
    monkeypatch.setattr(fast_paths, "torch", Mock(cuda=cuda))
    first, _ = fast_paths.record_graph(lambda: 0, None)
    fast_paths.record_graph(lambda: 0, first)
    (_, _, stream), (_, pool, again) = (call.args for call in cuda.graph.call_args_list)
    assert (pool, again) == (first.pool(), stream)


def test_torchs_kernel_takes_the_arguments_that_we_give():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    tree, kernel = build_tree([(1, 2, 3), (1, 2, 4, 5)]), Kernel(0.1, 2, None, None)
    query, key, pages = empty(1, 4, 5, 64), empty(1, 2, 5, 64), empty(3, 256, 2, 64)
    branches = varlen.Branches(tree.branches, torch.device("meta"))
    assert branches.attend(query, key, key, kernel).shape == query.shape
    rows = empty(5, 2, dtype=torch.int32), empty(5, dtype=torch.int32)
    assert varlen.paged(empty(5, 4, 64), pages, pages, *rows, kernel).shape == (5, 4, 64)


@needs_cuda
def test_the_real_kernel_gives_the_plain_gradient(gradient):
    has_kernel = torch.cuda.get_device_capability() >= (8, 0)
    assert (
        varlen.self_test_failure(torch.device("cuda"), varlen.check_branches, 64) is None
    ) == has_kernel
    assert_gradient_is_the_plain_one(gradient)


@needs_cuda
def test_the_real_kernel_reads_pages(train):
    has_kernel = torch.cuda.get_device_capability() >= (8, 0)
    assert ("Decoding copies" in assert_samples_are_the_plain_ones(train)) != has_kernel


class Reads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "numpy", "__array__", "cpu"), function.__name__
        return function(*args, **(kwargs or {}))


class Shapes(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            assert not any(i is not None and i.dtype == torch.bool for i in args[1]), "a mask"
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            assert not waits & set(function.tags), name
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def nothing_that_would_wait():
    """Refuses what makes the host wait for a GPU: reading values, or a shape that they decide."""
    with Reads(), Shapes():
        yield


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, torch.Tensor.tolist, torch.nonzero, bool, lambda t: t[t > 0]]
)
def test_the_watch_sees_each_way_to_wait(wait):
    with pytest.raises(AssertionError), nothing_that_would_wait():
        wait(torch.ones(1))


PAIRS = [{"prompt": f"q{n}", "chosen": "yes" * n, "rejected": "no"} for n in (1, 2, 3)]
ONLINE = {"reward_funcs": varied, "num_generations": 3, "max_completion_length": 4, "beta": 0.1}


@pytest.mark.parametrize(
    "watch", [nothing_that_would_wait, pytest.param(fast_paths._without_syncs, marks=needs_cuda)]
)
@pytest.mark.parametrize(
    ("algorithm", "rows", "options"),
    [
        ("sft", [tiny.row(*row) for row in ROWS], {}),
        ("dpo", PAIRS, {}),
        ("grpo", [{"prompt": "q"}], {**ONLINE, "num_iterations": 2}),
    ],
)
def test_the_host_never_waits_between_a_steps_first_pass_and_its_last(
    train, monkeypatch, watch, algorithm, rows, options
):
    passes, watched = LocalLearner.forward_backward, []

    def watching(*args):
        with watch():
            watched.append(passes(*args))
        return watched[-1]

    monkeypatch.setattr(LocalLearner, "forward_backward", watching)
    train(algorithm, rows, microbatch_tokens=8, max_steps=2, **options)
    assert len(watched) == 2


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "olmo2", "qwen3_5_text", "mamba2"])
def test_fused_norms_give_the_plain_gradient(gradient, monkeypatch, name):
    model, calls, fused = families.make(name), [], norms.F.rms_norm
    for key, weight in model.named_parameters():
        if "norm" in key:
            torch.nn.init.normal_(weight, 0.5, 0.2)
    plain = copy.deepcopy(model)
    expected = tiny.backward(plain, -torch.cat([tiny.logprobs(plain, *r) for r in ROWS]).mean())
    monkeypatch.setattr(norms, "has_fused_norm", lambda device: True)
    monkeypatch.setattr(norms.F, "rms_norm", lambda x, *a: calls.append(x.dim()) or fused(x, *a))
    _, ours = gradient("sft", [tiny.row(*row) for row in ROWS], model)
    assert (ours - expected).norm() < 1e-4 * expected.norm()
    assert max(calls) > 2, "only the check has called it"


def test_fused_norms_leave_the_weights_that_fsdp_has_gathered(monkeypatch):
    monkeypatch.setattr(norms, "has_fused_norm", lambda device: True)
    model, group = tiny.model(), torch.distributed
    changing = {"policy": dict(model.named_parameters())}
    group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
    try:
        shards = Shards({"policy": model}, changing, "fp32", CPU, Processes())
        shards(lambda: None)
        assert prepare(shards.twins["policy"]).casts._norms
    finally:
        group.destroy_process_group()


def test_a_model_that_reads_a_norms_dtype_does_not_depend_on_how_it_is_stored(monkeypatch):
    """As a policy in fp32 and its reference in 16 bits are."""
    monkeypatch.setattr(norms, "has_fused_norm", lambda device: True)
    narrow, ids = families.make("mamba2").bfloat16(), torch.tensor([ROWS[0][0]])
    wide = copy.deepcopy(narrow).float()
    tiny.close(*(prepare(model).run(ids).last_hidden_state for model in (narrow, wide)))


def test_a_norm_that_computes_something_else_is_left_alone():
    usual = tiny.model().model.norm

    class CentredRMSNorm(type(usual)):
        def forward(self, inputs):
            return super().forward(inputs - inputs.mean(-1, keepdim=True))

    class TritonRMSNorm(type(usual)):
        def forward(self, inputs):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    assert [*norms.fused_norms([usual, CentredRMSNorm(32), TritonRMSNorm(32)])] == [usual]


def test_the_hubs_inference_kernels_are_never_trained_through(train, model_folder):
    given = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    if not given.use_kernels:
        pytest.skip("this transformers does not use them by default")
    seen = []
    for model in (given, model_folder):
        watch = [lambda event: seen.append(event.model.use_kernels)]
        train("sft", [tiny.row(*ROWS[0])], model=model, callbacks=watch)
    assert seen == [False, False]
