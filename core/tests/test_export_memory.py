"""An export holds a layer and an output file in memory, and never the model."""

import json
import weakref

import families
import peft
import pytest
import resuming
import tiny
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graftwork as gw

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


class Held(TorchDispatchMode):
    """The most bytes that tensors hold at once. One that is mapped from a file holds none."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if storage.resizable() and not tensor.is_meta and storage.nbytes() > 4096:
                self.storages[storage] = storage.nbytes()
                self.peak = max(self.peak, sum(self.storages.values()))
        return result


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


@pytest.mark.parametrize(
    ("family", "lora", "four_bits"),
    [
        ("llama", {"target_modules": ["up_proj", "down_proj"], "use_dora": True}, False),
        ("llama", {"target_modules": ["up_proj"]}, True),
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, False),
    ],
    ids=["dora", "qlora", "experts"],
)
def test_an_export_is_pefts_merge_in_fp32_made_in_less_memory_than_the_base(
    tmp_path, monkeypatch, family, lora, four_bits
):
    monkeypatch.setattr("graftwork.model.tensor_files.FILE_BYTES", 50_000)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = families.make(family, hidden_size=64, intermediate_size=256, num_hidden_layers=10)
    model.bfloat16().save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    if four_bits:
        quantised = transformers.BitsAndBytesConfig(**FOUR_BITS)
        wide = load(base, quantization_config=quantised, device_map="cpu").dequantize(torch.float32)
    else:
        wide = load(base)
    adapted = peft.get_peft_model(wide, peft.LoraConfig(r=1, init_lora_weights=False, **lora))
    adapted.save_pretrained(adapter)
    if four_bits:
        origin = {"fingerprint": None, "four_bits": {"quant_type": "nf4", "nested": False}}
        (adapter / "adapter_origin.json").write_text(json.dumps(origin))
    adapted.merge_and_unload().bfloat16().save_pretrained(tmp_path / "expected")

    with Held() as held:
        merged = gw.export(adapter, to=tmp_path / "merged", dtype="bf16")
    assert 0 < held.peak < 2 * model.num_parameters()
    assert all(path.is_file() for path in merged.iterdir())
    expected = resuming.weights(tmp_path / "expected")
    torch.testing.assert_close(resuming.weights(merged), expected, atol=0, rtol=0)


def in_4_bits(train, tmp_path, family, **options):
    families.make(family, hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return train("sft", [{"text": "cat"}], model=tmp_path / "base", learning_rate=0.1, **options)


def assert_exports_with_its_logits(run, tmp_path):
    merged = load(gw.export(run, to=tmp_path / "merged", dtype="fp32"))
    ids = torch.tensor([[9, 10, 11]])
    torch.testing.assert_close(merged(ids).logits, run.model(ids).logits, atol=1e-4, rtol=0)


def test_ia3_on_a_4_bit_base_exports_with_its_logits(train, tmp_path):
    run = in_4_bits(train, tmp_path, "llama", peft_config="peft_type=IA3", load_in_4bit=True)
    assert_exports_with_its_logits(run, tmp_path)


def test_4_bits_that_quantise_nothing_are_refused_but_a_stored_run_exports(
    train, tmp_path, monkeypatch
):
    options = {"use_peft": True, "load_in_4bit": True}
    with pytest.raises(gw.OptionError, match="load_in_4bit would have no effect: falcon"):
        in_4_bits(train, tmp_path, "falcon", **options)
    monkeypatch.setattr("graftwork.config.recipe.Recipe.defaults_version", 1)
    assert_exports_with_its_logits(in_4_bits(train, tmp_path, "falcon", **options), tmp_path)
