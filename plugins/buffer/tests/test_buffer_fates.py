"""Masks, batches, staleness, and rollouts that bring their own prompt."""

import json
import shutil
from math import inf, nan

import attrs
import buffered
import pytest
import tiny
from buffered import command, exported, imported, traced

import graftwork as gw


class Outside:
    """As an outside agent: its own prompts. In step 3, task 4 is as old as the run."""

    brings_old_turns = True

    @gw.hookimpl
    async def graftwork_rollout(self, task, step):
        info = {"prompt": f"asked {task.number}", "task": f"name-{task.number}", "odd": [nan, inf]}
        turn = gw.Turn(
            context_ids=(9, 10),
            sampled_ids=(11, tiny.EOS),
            logprobs=[-5.5] * 2,
            policy_version=0 if task.number == 4 else step.number - 1,
            finish_reason="stop",
        )
        cut = attrs.evolve(turn, finish_reason="length")
        turns = {0: [turn, cut], 1: [cut, cut]}.get(task.number, [turn, turn])
        return [
            gw.Rollout([own], "said", info=dict(info), rewards={"own": n * (task.number + 1.0)})
            for n, own in enumerate(turns)
        ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside") / "run"
    options = {"mask_truncated_completions": True, "scale_rewards": "batch", "max_staleness": 1}
    options |= {"model": tiny.model(), "tokenizer": tiny.tokenizer(), **buffered.COMMON}
    options |= {"dataset": [{"prompt": "Slot"}] * 2, "rollout": Outside(), "max_steps": 3}
    gw.train("grpo", output_dir=folder, buffer="sqlite", **options)
    return folder


def test_a_masked_rollout_is_not_consumed_and_is_among_the_dropped(run):
    some, every, _ = traced(run, "--dropped")
    assert [own["fate"] for own in some["rollouts"]] == ["collated", "masked"]
    assert (some["consumed"], every["fate"], every["consumed"]) == (True, "masked", False)
    for key in ("0.1", "1"):
        text = command("trace", run, key)
        assert "masked out of the loss" in text.splitlines()[0]
        assert "Consumed" not in text


def test_the_batchs_deviation_and_the_options_lead_to_the_advantage(run):
    (group,) = traced(run, "2.1")
    (own,), whole = group["rollouts"], group["batches"][0]["batch_rewards"]
    expected = (own["reward"] - group["rewards"]["mean"]) / (whole["deviation"] + 1e-4)
    assert own["collated"][0]["sequences"][0]["extras"]["advantage"] == pytest.approx(expected)
    text = command("trace", run, "2.1")
    assert "batch of step 2: 4 rewards; mean 1.75, sample standard deviation 2.06155" in text
    assert 'scale_rewards="batch"' in text
    assert "adam_beta1" not in text


def test_without_run_json_all_options_are_shown(run, tmp_path):
    file, record = shutil.copy(run / "buffer.sqlite", tmp_path), run / "run.json"
    aside = record.rename(run / "aside")
    try:
        text = command("trace", file, "2")
    finally:
        aside.rename(record)
    assert "no run.json" in text
    assert "multi_objective_aggregation=" in text


def test_a_stale_group_gives_its_step_its_age_and_the_bound(run):
    expected = "at step 3: its oldest turn, of version 0, was 2 steps old, and the bound is 1"
    assert expected in command("trace", run, "4.0")


def test_a_rollouts_own_prompt_is_shown_and_its_info_searched(run):
    for words in ([], ["2"], ["2.0"]):
        text = command("trace", run, *words)
        assert "asked 2" in text
        assert "Slot" not in text
    for text in ("asked 3", "name-3"):
        assert [group["task"] for group in traced(run, "--search", text)] == [3]


def test_a_rollouts_own_prompt_is_exported_and_cannot_be_edited(run, tmp_path):
    line = exported(run, tmp_path / "groups.jsonl")[2]
    assert line["prompt"] == "asked 2"
    line["rollouts"][0]["info"]["prompt"] = "edited"
    assert '2.0: "prompt" in its info was changed' in imported([line], tmp_path, code=2)[1]
    line["rollouts"][0] = {"completion": "new", "reward": 1}
    (again,) = exported(imported([line], tmp_path)[0], tmp_path / "again.jsonl")
    assert [own["info"]["prompt"] for own in again["rollouts"]] == ["asked 2"] * 2
    assert again["recorded"]["stand_in"] == {"prompt": "Slot"}


@pytest.mark.parametrize("words", [[], ["0"], ["0.0"]])
def test_json_has_null_for_what_is_not_finite(run, words):
    first = command("trace", run, *words, "--json").splitlines()[0]
    group = json.loads(first, parse_constant=pytest.fail)
    assert group["rollouts"][0]["info"]["odd"] == [None, None]
