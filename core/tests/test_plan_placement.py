"""Which strategy `graftwork plan` chooses, and on which device it counts an explorer."""

import pytest
import tiny
import torch
import transformers
from llama_8b import ADAPTER, PARAMETERS, write_config
from scripted import varied

import graftwork as gw

CACHED_BYTES = 32 * 2 * 8 * 128 * 2  # for a token
LONG = {"use_peft": True, "max_completion_length": 4096}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("8b"), context=8192)


@pytest.fixture
def plan(llama, monkeypatch):
    def plan(memory, algorithm="grpo", gpus=0, **options):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        usual = {"dataset": [{"prompt_ids": [9] * 256}] * 8, "reward_funcs": varied}
        return gw.plan(algorithm, model=llama, device_memory=memory, **usual | options)

    return plan


def test_fsdp_beats_a_ddp_that_must_offload_even_if_the_cache_limits_the_rows(plan):
    ddp, free = (plan("22GB", num_processes=4, strategy=name, **LONG) for name in ("ddp", None))
    assert ddp.choices["activation_offloading"]
    assert free.choices["strategy"] == "fsdp"
    assert not free.choices["activation_offloading"]


@pytest.mark.needs("nash-md")
def test_an_algorithm_that_may_sample_its_reference_keeps_ddp_where_that_fits(plan):
    for memory in ("22GB", "20GB"):  # with the usual margin, and without
        found = plan(memory, "nash-md", num_processes=4, **LONG)
        assert found.fits
        assert found.choices["strategy"] == "ddp"


class Launcher:
    @gw.hookimpl
    def graftwork_launch(self):
        raise AssertionError("a plan starts nothing")


@pytest.mark.needs("buffer")
@pytest.mark.parametrize("apart", [{"gpus": 5}, {"gpus": 4, "launcher": Launcher()}])
def test_an_explorer_elsewhere_takes_none_of_the_trainers_memory(plan, apart):
    found = plan("48GB", mode="async", num_processes=4, **apart)
    assert found.fits
    assert found.device_parts == plan("48GB", mode="train", num_processes=4).device_parts


@pytest.mark.needs("buffer")
def test_an_explorer_on_the_trainers_device_samples_while_that_trains(plan):
    options = {**LONG, "num_processes": 2, "strategy": "ddp", "gradient_checkpointing": True}
    shared, apart = (plan("141GB", mode="async", gpus=gpus, **options) for gpus in (2, 3))
    least = 2 * PARAMETERS + 4 * ADAPTER + 64 * 4352 * CACHED_BYTES  # one process has all rows
    assert least < shared.device_bytes - apart.device_bytes < least + 1e9


@pytest.mark.needs("buffer")
def test_the_remedies_for_an_explorer_that_does_not_fit_work(plan):
    (problem,) = plan("48GB", mode="async", gpus=1, **LONG).problems
    assert "the explorer on a device of its own" in problem
    assert "sampler_rows 8 " in problem
    assert plan("48GB", mode="async", gpus=1, sampler_rows=8, **LONG).fits


@pytest.mark.needs("buffer")
def test_an_explorers_reward_model_is_the_trainers_too_only_if_that_evaluates(plan, tmp_path):
    judge = transformers.LlamaForSequenceClassification(tiny.model(num_labels=1).config)
    judge.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)

    def weights(**options):
        usual = {"mode": "async", "gpus": 2, "use_peft": True, "reward_funcs": str(tmp_path)}
        return plan("80GB", **usual | options).device_parts["weights"]

    assert weights() == 2 * PARAMETERS + 4 * ADAPTER
    assert weights(eval_dataset=[{"prompt_ids": [8]}]) - weights() == 4 * judge.num_parameters()
