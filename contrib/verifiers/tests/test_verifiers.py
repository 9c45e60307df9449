"""Against the real package, on loopback. Its harness `null` installs what it needs with uv."""

import os
import sysconfig
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import templates
import tiny
from environment_play import marked, plugin_running

import graftwork as gw
import graftwork_verifiers as plugin
from graftwork_verifiers._splits import split_rows

real = pytest.mark.real
TOOLS = templates.TOOLS.replace("call>", "tool_call>")
running = partial(plugin_running, plugin)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    folder = str(Path(__file__).with_name("tasksets"))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    yield
    assert "verifiers" not in [thread.name for thread in threading.enumerate()]


def door(**options):
    return running(environment="toy-door", size=3, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verifiers": {}}, "environment is required"),
        ({"eval_dataset": [{"prompt": "?"}]}, "give --eval_split test"),
        ({"eval_fraction": 0.1}, "give --eval_split test"),
        ({"chat": False}, "needs a chat template"),
        ({"dataset_split": "all", "eval_split": "test"}, "evaluate on tasks that it trains on"),
        ({"eval_split": "all"}, "evaluate on tasks that it trains on"),
        pytest.param({"verifiers": {"environment": "nothing"}}, "not found", marks=real),
        pytest.param({"verifiers.config": {"agent.turns": 1}}, "turns", marks=real),
        pytest.param({"verifiers.config": {"agent.harness.id": "bash"}}, "a runtime", marks=real),
        pytest.param({"verifiers.size": 9, "eval_split": "dev"}, "9 in all", marks=real),
    ],
)
def test_options_that_cannot_work_are_refused(model_folder, options, message):
    options = {"rollout": "verifiers", "verifiers": {"environment": "toy-door"}, **options}
    with pytest.raises(gw.OptionError, match=message):
        gw.inspect("grpo", model=model_folder, **options)


@real
def test_exactly_the_sampled_ids_are_trained_and_rewards_have_their_weights():
    with door() as run:
        split = run.encoder.encode("ca") + run.encoder.encode("t")  # "cat" is one token
        rollout, other = run.play([split, "open"], ["a", "b"])
    prompt = run.rows[0].columns["prompt"][0]["content"]
    assert marked(run.encoder, rollout) == (
        f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n[cat<|end|>]\n"
        "<|start|>user\nShut<|end|><|end|>\n<|start|>assistant\n[open<|end|>]"
    )
    first, second = rollout.turns
    assert second.context_ids[len(first.context_ids) :][:2] == split
    assert second.context_ids.count(tiny.END) == 3
    assert other.turns[0].context_ids == first.context_ids
    assert (rollout.rewards, rollout.reward) == ({"variety": 4, "opened": 1}, 0.5 * 4 + 1)
    assert (other.reward, run.metrics["verifiers/replies"]) == (0.5, [2, 2])


@real
def test_a_history_that_the_harness_rewrites_begins_a_new_sequence():
    with door() as run:
        (rollout,) = run.play(["forget", "open"])
    assert [s.num_trained for s in rollout.sequences()] == [len("forget") + 1, len("open") + 1]
    assert run.metrics["episodes/rewritten_ratio"] == [True]


@real
@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ("raise", {}, "the hinge broke"),
        ("stall", {"timeout": 4}, "no model call for 4 seconds"),
        ("stall", {"config": {"agent.timeout.rollout": 4}}, "agent_timeout"),
    ],
)
def test_a_failing_environment_drops_the_task_and_the_next_is_played(line, options, cause):
    with door(**options) as run:
        with pytest.raises(gw.DropRow, match=cause):
            run.play([line], ["open"])
        assert run.play(["open"])[0].rewards["opened"] == 1


@real
def test_an_episode_that_fills_the_context_is_cut_and_scored():
    with door(max_length=45) as run:
        (rollout,) = run.play(["ab", "open"])
    assert (rollout.truncated, len(rollout.turns), rollout.reward) == (True, 1, 0.5 * 2)


@real
def test_a_simulated_user_is_not_trained_and_two_trained_agents_are_refused():
    config = {"id": "user-sim", "user.harness.id": "toy-door", "user.max_turns": 1}
    with door(config=config) as run:
        (rollout,) = run.play(["Hi", "Yes"])
    assert marked(run.encoder, rollout).endswith(
        "user\nHi<|end|>\n<|start|>assistant\n[Yes<|end|>]"
    )
    with (
        door(config={"id": "best-of-n", "n": 2}) as run,
        pytest.raises(gw.OptionError, match="2 trainable agent runs"),
    ):
        run.play(["a", "b"])


@real
def test_the_default_harness_calls_a_tool_server_and_leaves_no_process():
    before = set(psutil.Process().children(True))
    call = '<tool_call>{"name": "shop_stock", "arguments": {"item": "bell"}}</tool_call>'
    with running(TOOLS, environment="toy-stock") as run:
        (rollout,) = run.play(["<tool_call>{</tool_call>", call, "14 bells"])
    assert 'the harness "null" in the runtime "subprocess"' in run.notes[0]
    assert rollout.rewards == {"correct": 1}
    assert "invalid JSON" in rollout.completion[1]["content"]
    assert rollout.completion[3]["content"] == "14"
    text = marked(run.encoder, rollout)
    assert "Counts an item" in text
    assert f"[{call}<|end|>]" in text
    assert set(psutil.Process().children(True)) == before


@pytest.fixture
def run(model_folder):
    verifiers = {"environment": "toy-door", "size": 80}
    sampling = {"max_completion_length": 6, "num_generations": 3}
    return {"model": model_folder, "rollout": "verifiers", "verifiers": verifiers, **sampling}


@real
def test_a_resumed_run_faces_the_same_tasks_and_none_is_held_out(run, tmp_path):
    seen = []

    def watch(prompts):
        seen.extend(prompt[0]["content"] for prompt in prompts)
        return [0.0] * len(prompts)

    run |= {"reward_funcs": watch}
    gw.evaluate(**run)
    held_out = set(seen)
    with door() as other, running(**run["verifiers"]) as same:
        trained = {row.columns["prompt"][0]["content"] for row in (*other.rows, *same.rows)}
    assert len(held_out) + len(trained) == len(held_out | trained) == 80
    seen.clear()
    run |= {"batch_size": 2, "lr_scheduler_type": "constant"}
    whole = gw.train("grpo", max_steps=2, output_dir=tmp_path / "whole", **run)
    for steps in (1, 2):
        parts = gw.train("grpo", max_steps=steps, output_dir=tmp_path / "parts", resume=True, **run)
    assert seen[:12] == seen[12:]
    assert parts.metrics[-1]["reward"] == pytest.approx(whole.metrics[-1]["reward"])
    assert whole.metrics[-1]["grad_norm"] > 0


@real
def test_tasks_with_one_prompt_are_in_one_split_whatever_their_other_data():
    import verifiers.v1 as vf

    data = [vf.TaskData(prompt=f"Door {n % 100}", description=f"Row {n}") for n in range(200)]
    splits = split_rows([vf.Task(one) for one in data])
    trained, held_out = ({row["index"] % 100 for row in splits[n]} for n in ("train", "test"))
    assert held_out
    assert not trained & held_out


@real
def test_tasks_that_all_have_one_prompt_are_reported_as_overlapping(run, monkeypatch, capsys):
    import toy_door
    import verifiers.v1 as vf

    def load(self):
        for number in range(30):
            data = vf.TaskData(prompt="Guess.", description=f"Word {number}")
            yield toy_door.DoorTask(data, self.config.task)

    monkeypatch.setattr(toy_door.DoorTaskset, "load", load)
    assert gw.evaluate(**run)["eval_tasks/overlap_ratio"] == 1
    assert "same prompt as a training task" in capsys.readouterr().err


@real
def test_the_environment_is_stopped_when_a_run_fails(run):
    import toy_door

    toy_door.events.clear()
    with pytest.raises(gw.PluginError, match="ZeroDivisionError"):
        gw.evaluate(**run, reward_funcs=lambda completions: 1 / 0)
    assert toy_door.events == ["start", "stop"]


@real
def test_it_explores_in_another_process(run, tmp_path):
    options = {"mode": "async", "max_steps": 2, "batch_size": 2, "eval_split": "test"}
    last = gw.train("grpo", output_dir=tmp_path / "out", **options, **run).metrics[-1]
    assert last["step"] == 2
    assert min(last["rewards/variety/mean"], last["eval_rewards/variety/mean"]) > 0
