"""Weights that are stored in 16 bits or fewer, and arithmetic in 16 bits."""

import copy
import json
import math

import families
import pytest
import resuming
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from scripted import varied
from torch.utils._python_dispatch import TorchDispatchMode

import graftwork as gw
from graftwork.learner import loss_scale
from graftwork.model import casts, hardware, linear, scorer
from graftwork.model.probe import prepare

PAIRS = [{"prompt": f"q{i}", "chosen": "yes" * (i + 1), "rejected": "no"} for i in range(3)]
ROWS = [([9, 10, 11], [20, 21, 22, 23]), ([9, 10, 12], [30, 31])]
DATASET = [tiny.row(*row) for row in ROWS]
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "max_grad_norm": 0}
ONLINE = {"reward_funcs": varied, "num_generations": 3, "max_completion_length": 4, "beta": 0.1}


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(linear, "SMALL", 0)
    monkeypatch.setattr(casts, "SMALL", 256)
    monkeypatch.setattr(linear, "CPU_BLOCK", 512)
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)


@pytest.fixture
def stored(tmp_path):
    """Saves the same values in bf16 and in fp32."""

    def stored(model):
        for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
            model.to(dtype).save_pretrained(tmp_path / name)
            tiny.tokenizer().save_pretrained(tmp_path / name)
        return tmp_path / "bf16", tmp_path / "fp32"

    return stored


def assert_alike(first, second):
    expected = resuming.lines(second.output_dir)
    assert resuming.lines(first.output_dir) == [pytest.approx(x, 1e-4, 1e-5) for x in expected]
    assert expected[-1]["grad_norm"] > 1e-3
    weights = resuming.weights(first.output_dir), resuming.weights(second.output_dir)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


KINDS = "llama gpt2 opt falcon gemma3_text gemma4_text gpt_oss mixtral qwen3_5_text bloom"


@pytest.mark.parametrize("family", KINDS.split())
def test_an_adapter_on_a_bf16_base_learns_what_it_does_on_that_base_in_fp32(train, stored, family):
    options = {"use_peft": True, **SGD}
    assert_alike(*(train("dpo", PAIRS, model=m, **options) for m in stored(families.make(family))))


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("dpo", {}),
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("dpo", {"use_peft": True, "use_dora": True}),
        ("dpo", {"peft_config": {"init_lora_weights": "pissa", "r": 4}}),
        ("sft", {"use_peft": True, "lora_modules_to_save": ["lm_head", "norm"]}),
        ("reward", {"use_peft": True}),
        ("grpo", {"use_peft": True, **ONLINE}),
    ],
)
def test_a_run_does_not_depend_on_how_its_model_is_stored(train, stored, algorithm, options):
    assert_alike(
        *(train(algorithm, PAIRS, model=m, **SGD, **options) for m in stored(tiny.model()))
    )


def test_only_what_is_trained_is_in_fp32_and_the_result_runs_as_it_is(train, stored):
    seen = set()

    def look(event):
        seen.update((p.requires_grad, p.dtype) for p in event.model.get_decoder().parameters())

    run = train("reward", PAIRS, model=stored(tiny.model())[0], use_peft=True, callbacks=[look])
    assert seen == {(True, torch.float32), (False, torch.bfloat16)}
    assert tiny.logits(run.model, [9, 10]).isfinite().all()


def test_an_adapters_own_layers_are_not_rounded_when_it_is_trained_on(train, stored):
    options = {"use_peft": True, "lora_modules_to_save": ["lm_head"], **SGD}
    first = train("sft", DATASET, model=stored(tiny.model())[0], **options)
    again = train("sft", DATASET, model=first, learning_rate=0)
    weights = resuming.weights(again.output_dir), resuming.weights(first.output_dir)
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_tensor_that_a_bf16_checkpoint_has_in_fp32_is_not_rounded(train, stored):
    folder, _ = stored(tiny.model())
    tensors = load_file(folder / "model.safetensors")
    exact = {
        name: t.float() + 1e-4
        for name, t in tensors.items()
        if "0.mlp.up" in name or "norm" in name
    }
    save_file(tensors | exact, folder / "model.safetensors", {"format": "pt"})
    saved = resuming.weights(train("sft", DATASET, model=folder, learning_rate=0).output_dir)
    assert all(torch.equal(saved[name], tensor) for name, tensor in exact.items())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_backward_pass_keeps_no_copy_of_a_frozen_weight(family, precision):
    model = families.make(family).bfloat16().requires_grad_(False)
    model.model.layers[0].input_layernorm.float().requires_grad_()
    matrices = [p for p in model.parameters() if p.numel() >= 256]
    network, kept = prepare(model), []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with keeping, hardware.autocast(network.device, precision):
        network.head(network.states([(9, 10, 11)], 64).hidden)
    storages = {p.untyped_storage().data_ptr() for p in matrices}
    large = [t for t in kept if t.numel() in {p.numel() for p in matrices}]
    assert large
    assert all(t.untyped_storage().data_ptr() in storages for t in large)


def test_a_model_that_reads_a_layers_weight_itself_still_runs(gradient):
    model = tiny.model().bfloat16().requires_grad_(False)
    model.model.embed_tokens.requires_grad_()
    plain = copy.deepcopy(model).float()
    expected = tiny.backward(plain, -torch.cat([tiny.logprobs(plain, *r) for r in ROWS]).mean())

    class Reading(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return (self.act_fn(self.gate_proj(x)) * self.up_proj(x)) @ self.down_proj.weight.T

    model.model.layers[0].mlp.__class__ = Reading
    tiny.close(gradient("sft", DATASET, model)[1], expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("use_peft", [False, True])
def test_the_first_step_is_neutral_against_a_16_bit_reference(train, stored, precision, use_peft):
    model = stored(families.make("qwen2"))[0]
    line = train("dpo", PAIRS, model=model, precision=precision, use_peft=use_peft).metrics[0]
    assert line["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"precision": "bf16"}, "bfloat16"),
        ({"precision": "fp16"}, "float16"),
        ({"precision": "fp32"}, "float32"),
        ({"precision": "bf16", "save_dtype": "fp32"}, "float32"),
    ],
)
def test_a_model_is_saved_in_its_runs_precision_and_a_checkpoint_in_fp32(
    train, stored, options, dtype
):
    run = train("sft", DATASET, model=stored(tiny.model())[0], save_steps=1, **options)
    for folder, expected in ((run.output_dir, dtype), (run.output_dir / "checkpoint-1", "float32")):
        assert {str(t.dtype) for t in load_file(folder / "model.safetensors").values()} == {
            f"torch.{expected}"
        }
        assert str(transformers.AutoConfig.from_pretrained(folder).dtype) == f"torch.{expected}"


def test_an_adapter_is_saved_in_fp32_and_exported_in_its_runs_precision(train, stored, tmp_path):
    run = train("sft", DATASET, model=stored(tiny.model())[0], use_peft=True, precision="bf16")
    assert {t.dtype for t in resuming.weights(run.output_dir).values()} == {torch.float32}
    merged = resuming.weights(gw.export(run, to=tmp_path / "merged"))
    assert {t.dtype for t in merged.values()} == {torch.bfloat16}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "grouped_mm" in str(function):
            self.dtypes.append(args[1].dtype)
        return function(*args, **(kwargs or {}))


def test_experts_compute_in_the_runs_precision():
    network = prepare(families.make("mixtral"))
    with Products() as products, hardware.autocast(network.device, "bf16"):
        network.states([(9, 10, 11)], 64).hidden.sum().backward()
    assert {*products.dtypes} == {torch.bfloat16}


def test_the_heads_gradient_is_as_exact_over_many_chunks_as_over_one(gradient, monkeypatch):
    rows = [tiny.row([9], [20 + (i * j) % 3 for j in range(100)]) for i in range(4)]
    size = tiny.model().lm_head.weight.numel()
    expected = gradient("sft", rows)[1][-size:]
    monkeypatch.setattr(scorer, "CHUNK", 1)
    ours = gradient("sft", rows, precision="bf16")[1][-size:]
    assert (ours - expected).norm() < 0.006 * expected.norm()


class Scaled:
    """SFT's loss times a factor."""

    algorithm = gw.Algorithm(rows=gw.supervised_rows)

    def __init__(self, factor):
        self.factor = factor

    @gw.hookimpl
    def graftwork_loss(self, scores):
        return gw.Loss({"nll": gw.per_token(-self.factor * scores["policy"].logprobs)})


@pytest.mark.parametrize("factor", [1e-6, 1e3], ids=["would underflow", "overflows at first"])
def test_fp16_gives_the_gradient_of_fp32_and_skips_no_step(gradient, factor):
    options = {"learning_rate": 1 / factor}
    _, expected = gradient(Scaled(factor), DATASET, **options)
    line, ours = gradient(Scaled(factor), DATASET, precision="fp16", **options)
    assert (ours - expected).norm() < 0.01 * expected.norm()
    assert (line["loss_scale"] < 2**16) == (factor > 1)


def test_fp16_resumes_with_its_loss_scale(train, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_GROWTH_STEPS", 3)
    options = {"model": model_folder, "precision": "fp16", "max_steps": 5, "resume": True}
    unbroken = train(Scaled(10), DATASET, **options)
    options["output_dir"] = tmp_path / "broken"
    with pytest.raises(SystemExit):
        train(Scaled(10), DATASET, callbacks=[resuming.signal_at(2)], **options)
    resuming.assert_identical(train(Scaled(10), DATASET, **options).output_dir, unbroken.output_dir)
    assert len({line["loss_scale"] for line in unbroken.metrics}) > 1


def test_a_model_that_overflows_in_fp16_runs_in_fp32_unless_fp16_was_asked_for(train, monkeypatch):
    model = tiny.model()
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data *= 3000
    with pytest.raises(gw.OptionError, match="overflow in fp16"):
        train("sft", DATASET, model=model, precision="fp16")
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    monkeypatch.setattr(hardware, "has_fp16", lambda device: True)
    for given, expected in ((tiny.model(), "fp16"), (model, "fp32")):
        run = train("sft", DATASET, model=given, precision="auto")
        assert json.loads((run.output_dir / "run.json").read_text())["precision"] == expected


class Tf32(TorchDispatchMode):
    """Rounds the operands of products to 10 bits while torch allows it, with a bias that depends
    on their shape, as a GPU's choice of kernel does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (
            function is torch.ops.aten.mm.default
            and torch.backends.cuda.matmul.fp32_precision == "tf32"
        ):
            args = [(t * (1 + len(t) / 97)).half().float() / (1 + len(t) / 97) for t in args]
        return function(*args, **(kwargs or {}))


def test_the_tree_is_kept_under_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with Tf32():
            assert prepare(tiny.model()).why_no_tree is None
            assert prepare.__wrapped__(tiny.model()).why_no_tree is not None
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def with_quantisation(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    content = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(content | {"quantization_config": config}))


def test_an_mxfp4_checkpoint_trains_as_its_values_do(train, stored):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    model, packed = families.make("gpt_oss", intermediate_size=32), {}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs))
            weight.data = (values[codes] * 2.0**-5).mT.contiguous()
            blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).view(experts, outputs, -1, 16)
            packed[f"{name}_blocks"] = blocks.to(torch.uint8)
            packed[f"{name}_scales"] = torch.full(blocks.shape[:-1], 127 - 5, dtype=torch.uint8)
    folder, plain = stored(model)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: t for name, t in tensors.items() if f"{name}_blocks" not in packed}
    with_quantisation(folder, tensors | packed, quant_method="mxfp4")
    runs = [train("dpo", PAIRS, model=m, use_peft=True, **SGD) for m in (folder, plain)]
    assert_alike(*runs)
    assert any("experts" in name for name in resuming.weights(runs[0].output_dir))


def test_an_fp8_checkpoint_trains_as_its_values_do(train, stored, tmp_path):
    folder, plain = stored(tiny.model())
    tensors, widened = (load_file(path / "model.safetensors") for path in (folder, plain))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = torch.full([size // 16 for size in tensors[name].shape], 0.003)
        tensors |= {
            name: (tensors[name].float() / 0.003).to(torch.float8_e4m3fn),
            f"{name}_scale_inv": scale,
        }
        widened[name] = tensors[name].float() * scale[0, 0]
    save_file(widened, plain / "model.safetensors", {"format": "pt"})
    with_quantisation(folder, tensors, quant_method="fp8", weight_block_size=[16, 16])
    assert_alike(*(train("dpo", PAIRS, model=m, use_peft=True, **SGD) for m in (folder, plain)))
    dtypes = set()
    look = [
        lambda event: dtypes.update(
            p.dtype for p in event.model.parameters() if not p.requires_grad
        )
    ]
    run = train("dpo", PAIRS, model=folder, use_peft=True, precision="bf16", callbacks=look)
    assert dtypes == {torch.bfloat16}
    assert resuming.weights(gw.export(run, to=tmp_path / "merged"))  # its base is recognised


def test_a_value_model_under_an_adapter_shares_the_policys_base(stored, train, monkeypatch):
    from graftwork.training import setup

    loaded, load = {}, setup.load_models
    monkeypatch.setattr(setup, "load_models", lambda *a: loaded.update(load(*a)) or loaded)
    online = {"reward_funcs": varied, "max_completion_length": 3}
    train("ppo", PAIRS, model=stored(tiny.model())[0], use_peft=True, **online)
    policy, value = (
        {p for n, p in loaded[m].named_parameters() if "base_layer" in n}
        for m in ("policy", "value")
    )
    assert policy == value != set()


def test_a_model_whose_layers_must_be_cast_whole_says_so(train):
    run = train("sft", DATASET, model=tiny.model("mamba").bfloat16(), use_peft=True)
    notices = json.loads((run.output_dir / "run.json").read_text(encoding="utf-8"))["notices"]
    assert any("cast a layer at a time" in notice for notice in notices)
