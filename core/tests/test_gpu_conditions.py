"""What a run meets on a GPU, brought about on a CPU."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import families
import pytest
import resuming
import tiny
import torch
import towers
from scripted import Watcher, varied
from torch.overrides import TorchFunctionMode

from graftwork.model import adaptation, hardware, varlen
from graftwork.model.probe import prepare
from graftwork.sampling import decoding, fast_paths

ROWS = [tiny.row([9, 10, 11], [20, 21])]
TASKS = [{"prompt_ids": [9, 10, 11]}]
ONLINE = {"reward_funcs": varied, "num_generations": 3, "max_completion_length": 4}
FLASH = "flash_attention_2"


@pytest.mark.parametrize(
    ("family", "asked", "used", "use_peft"),
    [("llama", FLASH, "sdpa", True), ("gpt_oss", "kernels-community/sage", "eager", False)],
)
def test_a_model_with_flash_attention_keeps_prefix_sharing(train, family, asked, used, use_peft):
    model = families.make(family)
    model.config._attn_implementation = asked
    run = train("sft", ROWS, model=model, use_peft=use_peft)
    assert run.model.config._attn_implementation == used
    assert prepare(run.model).why_no_tree is None
    assert model.config._attn_implementation == (asked if use_peft else used)
    assert use_peft or "attn_impl" not in (run.output_dir / "config.json").read_text()


def test_flash_attention_is_taken_off_the_towers_too():
    model = towers.make("gemma3")
    model.config._attn_implementation = {"text_config": "eager", "vision_config": FLASH}
    prepare(model)
    parts = model.config.text_config, model.config.vision_config
    assert [part._attn_implementation for part in parts] == ["eager", "sdpa"]


def test_asking_for_flash_attention_needs_no_package(train, model_folder):
    run = train("sft", ROWS, model=model_folder, model_init_kwargs={"attn_implementation": FLASH})
    assert run.model.config._attn_implementation == "sdpa"


def test_the_probe_is_in_fp32_under_a_callers_autocast():
    with torch.autocast("cpu"):
        assert prepare(tiny.model()).why_no_tree is None


def adapts_experts(run):
    return any(".experts." in key for key in resuming.weights(run.output_dir))


def test_an_online_run_leaves_experts_out_unless_it_began_with_them(train, tmp_path, monkeypatch):
    def go(folder, steps):
        options = {"use_peft": True, "resume": True, "output_dir": tmp_path / folder, **ONLINE}
        return train("grpo", TASKS, model=families.make("mixtral"), max_steps=steps, **options)

    assert not adapts_experts(go("new", 1))
    with monkeypatch.context() as patch:
        patch.setattr(adaptation, "_why_not_experts", lambda *_: None)
        go("earlier", 1)
    resumed = go("earlier", 2)
    assert adapts_experts(resumed)
    assert "rebuilds" in str(json.loads((resumed.output_dir / "run.json").read_text())["notices"])


def test_trained_experts_are_cast_once_for_each_version(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    model, casts, step, watcher = families.make("mixtral"), [], decoding.TreeDecoder.step, Watcher()
    experts = model.model.layers[0].mlp.experts.down_proj

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.Tensor.to and args[0].data_ptr() == experts.data_ptr():
                casts.append(result.dtype)
            return result

    def counted(*args):
        with Counting():
            return step(*args)

    monkeypatch.setattr(decoding.TreeDecoder, "step", counted)
    train("grpo", TASKS, model=model, precision="bf16", max_steps=2, plugins=[watcher], **ONLINE)
    assert casts == [torch.bfloat16] * 2
    (turn,) = watcher.rollouts[0].turns
    expected = tiny.logprobs(families.make("mixtral"), turn.context_ids, turn.sampled_ids)
    tiny.close(turn.logprobs, expected, 0.01)


def test_only_the_thread_that_records_a_graph_may_not_wait_for_the_gpu(monkeypatch):
    modes = [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)

    def wait():
        """As c10::cuda::warn_or_error_on_sync does."""
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    with ThreadPoolExecutor() as rewards, fast_paths._without_syncs():
        rewards.submit(wait).result()
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait()
    assert modes[-1] == 0


def test_running_out_of_memory_is_not_taken_for_a_faulty_kernel():
    errors = [torch.OutOfMemoryError()]

    def check(*_):
        if errors:
            raise errors.pop()

    with pytest.raises(torch.OutOfMemoryError):
        varlen.self_test_failure(torch.device("cpu"), check, 8)
    assert varlen.self_test_failure(torch.device("cpu"), check, 8) is None
