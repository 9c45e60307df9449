"""`graftwork plan`, on folders that have a full-size config and no weights."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tiny
from llama_8b import ADAPTER, PARAMETERS, write_config
from scripted import varied

import graftwork as gw
from graftwork.cli.main import main


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("8b"), context=131072)


@pytest.fixture
def plan(llama):
    def plan(memory, algorithm="sft", tokens=2048, **options):
        rows = [tiny.row([9], [20] * (tokens - 1))] * 8
        return gw.plan(algorithm, **{"dataset": rows, **options}, model=llama, device_memory=memory)

    return plan


def test_it_counts_weights_state_and_files_without_reading_weights(plan):
    found = plan("80GB", use_peft=True, max_steps=1000)
    assert found.device_parts["weights"] == 2 * PARAMETERS + 4 * ADAPTER
    assert found.device_parts["optimiser"] == 8 * ADAPTER
    assert found.disk_bytes == (2 * 12 + 4) * ADAPTER
    assert plan("80GB", num_processes=8, max_steps=1).disk_bytes == 2 * PARAMETERS


@pytest.mark.parametrize(
    ("memory", "options", "chosen"),
    [
        ("40GB", {}, {}),
        ("80GB", {}, {"microbatch_tokens": 4096}),
        ("80GB", {"batch_size": 1}, {}),
        ("80GB", {"microbatch_tokens": 1024}, {"microbatch_tokens": 1024}),
        ("24GB", {}, {"gradient_checkpointing": True}),
        ("80GB", {"num_processes": 2}, {"strategy": "ddp", "microbatch_tokens": 4096}),
        (
            "16GB",
            {"num_processes": 4},
            {"strategy": "fsdp", "gradient_checkpointing": True, "microbatch_tokens": 4096},
        ),
        (
            "24GB",
            {"tokens": 80_000, "load_in_4bit": True},
            {
                "gradient_checkpointing": True,
                "mlp_tile_tokens": 4096,
                "activation_offloading": True,
            },
        ),
    ],
)
def test_it_saves_only_as_much_as_it_must(plan, memory, options, chosen):
    found = plan(memory, use_peft=True, **options)
    assert found.fits
    assert {name: value for name, value in found.choices.items() if value} == chosen


def test_fewer_rows_are_sampled_at_once_where_their_cache_would_not_fit(plan):
    options = {"dataset": [{"prompt_ids": [9] * 256}] * 8, "max_completion_length": 4096}
    options |= {"use_peft": True, "reward_funcs": varied}
    roomy, tight = (plan(memory, "grpo", **options) for memory in ("80GB", "40GB"))
    assert roomy.device_parts["key-value cache"] == 64 * 4352 * (32 * 2 * 8 * 128 * 2)
    assert 16 < tight.choices["sampler_rows"] < roomy.choices["sampler_rows"] == 64


def test_a_groups_prompt_is_cached_once_and_kept_for_its_passes(plan):
    options = {"dataset": [{"prompt_ids": [9] * 8192}] * 8, "max_completion_length": 256}
    options |= {"use_peft": True, "reward_funcs": varied, "gradient_checkpointing": True}
    token = 32 * 2 * 8 * 128
    found = plan("80GB", "grpo", **options, activation_offloading=True)
    assert found.device_parts["key-value cache"] == (8 * 8192 + 64 * 512) * token * 2
    kept, offloaded = (
        plan("80GB", "grpo", **options, sampler_rows=1, activation_offloading=offloads)
        for offloads in (False, True)
    )
    inputs = 32 * 4 * (8192 + 256) * 4096
    assert kept.device_bytes - offloaded.device_bytes - inputs == 8192 * token * (3 + 4)


def test_each_remedy_for_a_job_that_does_not_fit_works(plan):
    found = plan("24GB")
    assert not found.fits
    assert all(
        remedy in found.problems[0]
        for remedy in ("use_peft (", "load_in_4bit (", "num_processes 16")
    )
    assert "adamw_8bit" not in found.problems[0]
    assert plan("24GB", use_peft=True).fits
    assert plan("24GB", num_processes=16).fits


def test_an_option_that_is_set_is_kept(plan):
    found = plan("24GB", use_peft=True, gradient_checkpointing=False)
    assert not found.choices["gradient_checkpointing"]
    assert "memory options unset" in found.problems[0]


@pytest.mark.parametrize("size", ["24", "GB", "0GB", "24 Gigs"])
def test_a_size_needs_a_unit(plan, size):
    with pytest.raises(gw.OptionError, match="such as 24GB"):
        plan(size)


def test_the_command_prints_words_or_json(llama, tmp_path, capsys):
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "q", "completion": "a"}')
    words = [
        "plan",
        "sft",
        "--model",
        str(llama),
        "--dataset",
        str(data),
        "--device_memory",
        "22.5GiB",
    ]
    assert main([*words, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["device_bytes"] > 16 * PARAMETERS > found["device_memory"] == 22.5 * 2**30
    assert found["host_bytes"] < found["disk_bytes"]
    assert main([*words, "--use_peft"]) == 0
    assert "It fits." in capsys.readouterr().out


def test_train_refuses_what_cannot_fit_before_it_looks_for_weights(train, llama, monkeypatch):
    rows = [tiny.row([9], [20])]
    with pytest.raises(gw.OptionError, match=r"(?s)does not fit in 24.0 GB.*use_peft"):
        train("sft", rows, model=llama, device_memory="24GB")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=10**11, total=10**12)
    )
    with pytest.raises(gw.OptionError, match=r"(?s)100.0 GB free.*save_total_limit"):
        train("sft", rows, model=llama, device_memory="1TB", max_steps=1000)


def test_train_follows_the_plan_and_records_it(train, model_folder, capsys):
    rows, options = [tiny.row([9], [20] * 400)], {"model": model_folder, "precision": "fp32"}
    needed = gw.plan("sft", dataset=rows, **options).device_bytes
    run = train("sft", rows, device_memory=f"{needed / 1000}kB", **options)
    record = json.loads((run.output_dir / "run.json").read_text())
    assert record["plan"]["choices"]["gradient_checkpointing"]
    assert record["peak_memory_bytes"] > needed
    assert "It uses gradient_checkpointing" in capsys.readouterr().err


def test_the_disk_figure_is_what_a_run_writes(train, tmp_path):
    tiny.model(hidden_size=256).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows, options = (
        [tiny.row([9], [20])],
        {"model": tmp_path / "model", "max_steps": 2, "save_steps": 1},
    )
    files = train("sft", rows, **options).output_dir.rglob("*.safetensors")
    planned = gw.plan("sft", dataset=rows, precision="fp32", **options).disk_bytes
    assert sum(file.stat().st_size for file in files) == pytest.approx(planned, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "bits"),
    [
        ({"dtype": None}, 16),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, 8.5),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, 4.5),
    ],
)
def test_weights_count_as_their_checkpoint_has_them(llama, tmp_path, changes, bits):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    options = {"model": folder, "dataset": [tiny.row([9], [20])], "use_peft": True}
    tables = 2 * 128256 * 4096
    expected = 2 * tables + (PARAMETERS - tables) * bits / 8 + 4 * ADAPTER
    found = gw.plan("sft", device_memory="80GB", **options)
    assert found.device_parts["weights"] == pytest.approx(expected, rel=1e-3)
    if bits < 16:
        with pytest.raises(gw.OptionError, match="load_in_4bit would have no effect"):
            gw.plan("sft", load_in_4bit=True, **options)


def test_a_card_that_the_weights_nearly_fill_still_samples_several_rows(plan):
    options = {"dataset": [{"prompt_ids": [9] * 256}] * 8, "reward_funcs": varied}
    assert plan("20GB", "grpo", use_peft=True, **options).choices["sampler_rows"] > 16


def test_a_long_held_out_row_is_not_costed_as_a_trained_one(plan):
    held_out = [tiny.row([9], [20] * 50_000)]
    assert plan("24GB", use_peft=True, eval_dataset=held_out).fits


def test_a_resumed_run_needs_disk_only_for_what_remains(plan, tmp_path):
    options = {"use_peft": True, "max_steps": 10, "save_steps": 1, "output_dir": tmp_path}
    assert plan("80GB", **options).disk_bytes == (10 * 12 + 4) * ADAPTER
    (tmp_path / "checkpoint-9").mkdir()
    assert plan("80GB", **options).disk_bytes == (12 + 4) * ADAPTER


def test_more_devices_are_no_remedy_where_nothing_can_be_sharded(plan):
    (alone,), (several,) = (
        plan("48GB", optim="adamw_8bit", num_processes=n).problems for n in (1, 4)
    )
    assert "num_processes" not in alone + several
    assert "the default optim" in several
    assert plan("48GB", num_processes=4).fits


class Beside:
    """A sampler that shares the trainer's device."""

    @gw.hookimpl
    def graftwork_sampler(self):
        raise AssertionError("a plan starts nothing")

    def shares_device(self, options):
        return True


def online(plan, memory, **options):
    usual = {"dataset": [{"prompt_ids": [9]}] * 8, "reward_funcs": varied, "use_peft": True}
    return plan(memory, "grpo", **usual | {"max_completion_length": 512} | options)


def test_a_sampler_on_the_same_device_counts_with_its_copy_of_the_weights(plan):
    found = online(plan, "80GB", sampler=Beside())
    assert found.fits
    assert found.host_bytes > 2 * PARAMETERS  # where the base sleeps
    (problem,) = online(plan, "24GB", sampler=Beside()).problems
    assert "the sampler on other devices" in problem
    assert 2 * PARAMETERS < online(plan, "24GB", sampler=Beside()).device_parts["sampler"] < 20e9


def test_such_a_sampler_is_asked_for_more_at_once_where_its_cache_holds_them(plan):
    def rows(**options):
        usual = {"sampler": Beside(), "num_generations": 32}
        return online(plan, "80GB", **usual | options).choices["sampler_rows"]

    assert [rows(), rows(max_completion_length=16_000), rows(sampler_rows=8)] == [256, 64, 8]


@pytest.mark.needs("servers")
def test_it_recommends_such_a_sampler_for_long_sampling_where_it_fits(plan):
    assert "Try `--sampler vllm`" in str(online(plan, "80GB", max_steps=500))
    assert not online(plan, "24GB", max_steps=500).advice
    assert not online(plan, "80GB", max_steps=5).advice
    assert not online(plan, "80GB", max_steps=5000, max_completion_length=16).advice
    assert not online(plan, "80GB", max_steps=500, sampler="vllm").advice
