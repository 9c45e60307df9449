"""Between the tasks and collate: selection, failures, operators and refills."""

import asyncio
import random

import attrs
import pytest
import resuming
import tiny
from scripted import Scripted, Watcher, varied

import graftwork as gw

ROWS = [{"prompt_ids": [9 + n], "n": n, "script": [([20], n), ([21], 0)]} for n in range(10)]


class Trained:
    def __init__(self):
        self.rows = []

    @gw.hookimpl
    def graftwork_before_step(self, batch):
        self.rows.append([sequence.ids[0] - 9 for sequence in batch.sequences[::2]])


class Keep:
    def __init__(self, wanted):
        self.wanted = wanted

    @gw.hookimpl
    def graftwork_operate(self, groups):
        return [group for group in groups if self.wanted(group.task.row.columns["n"])]


def test_a_batch_is_refilled_and_the_reward_is_that_of_all_that_was_sampled(train):
    trained, options = Trained(), {"batch_size": 2, "max_steps": 3, "eval_dataset": ROWS}
    run = train(
        "grpo", ROWS, rollout=Scripted(), plugins=[Keep(lambda n: n % 3 == 2), trained], **options
    )
    assert trained.rows[:3] == [[2, 5], [8, 2], [5, 8]]
    names = "groups/sampled", "groups/accepted", "groups/removed_by/Keep", "reward"
    assert [run.metrics[0][name] for name in names] == [6, 2, 4, 15 / 12]
    assert run.metrics[-1]["eval_reward"] == 45 / 20


def test_refills_end_and_the_run_says_so_once(train, capsys):
    options = {"rollout": Scripted(), "batch_size": 2, "max_steps": 2, "max_refills": 1}
    lines = train("grpo", ROWS, plugins=[Keep(lambda n: n == 1)], **options).metrics
    assert [(x["groups/accepted"], x["grad_norm"] > 0) for x in lines] == [(1, True), (0, False)]
    assert capsys.readouterr().err.count("was not full") == 1


def test_too_few_groups_are_shared_among_the_batches(train):
    options = {"rollout": Scripted(), "batch_size": 2, "max_steps": 2, "max_refills": 0}
    lines = train(
        "grpo", ROWS, plugins=[Keep(lambda n: n % 2)], steps_per_generation=2, **options
    ).metrics
    assert [(line["groups/sampled"], line["groups/accepted"]) for line in lines] == [(2, 1)] * 2


def test_a_stream_that_refills_use_up_is_reported(train, capsys):
    train("grpo", iter(ROWS), rollout=Scripted(), plugins=[Keep(lambda n: n % 2)], batch_size=2)
    assert "Only 2 rows of the stream were read" in capsys.readouterr().err


class Flaky(Scripted):
    def __init__(self, fails):
        self.fails = fails

    @gw.hookimpl
    async def graftwork_rollout(self, task, step):
        if self.fails(task.row.columns["n"]):
            raise gw.DropRow("the sandbox is down")
        return await super().graftwork_rollout(task, step)


def test_a_failed_task_is_named_and_replaced(train, capsys):
    trained = Trained()
    run = train("grpo", ROWS, rollout=Flaky(lambda n: n == 0), plugins=[trained], batch_size=1)
    assert (trained.rows, run.metrics[0]["groups/failed"]) == ([[1]], 1)
    assert "row 1: the sandbox is down" in capsys.readouterr().err


def test_a_run_whose_tasks_all_fail_stops_with_the_cause(train):
    with pytest.raises(gw.TrainingError, match=r"All 9 tasks .* the sandbox is down"):
        train("grpo", ROWS, rollout=Flaky(lambda n: True), batch_size=3)


class Counting:
    @gw.hookimpl
    def graftwork_operate(self, groups, state, step):
        state["seen"] = state.get("seen", 0) + len(groups)
        step.log("seen", state["seen"])
        return [group for group in groups if group.task.index % 2]


@pytest.mark.parametrize("error", [gw.DropRow("down"), ValueError("a bug")])
def test_a_failure_in_mid_run_costs_no_step(train, model_folder, tmp_path, error):
    def fails(n):
        if broken and n >= (4 if isinstance(error, gw.DropRow) else 5):
            raise error

    options = {"model": model_folder, "max_steps": 4, "batch_size": 1, "learning_rate": 0.01}
    options |= {"rollout": Flaky(fails), "plugins": [Counting()], "max_refills": 4}
    broken = False
    unbroken = train("grpo", ROWS, **options)
    options |= {"output_dir": tmp_path / "out", "resume": True}
    broken = True
    with pytest.raises(gw.GraftworkError, match=str(error)):
        train("grpo", ROWS, **options)
    assert resuming.checkpoints(tmp_path / "out") == [2]
    broken = False
    resuming.assert_identical(train("grpo", ROWS, **options).output_dir, unbroken.output_dir)


def test_rewards_that_teach_nothing_are_named_though_the_gradient_lives(train, capsys):
    def mute(completions):
        return [None] * len(completions)

    options = {"reward_funcs": mute, "max_completion_length": 1, "plugins": [Watcher()]}
    train("grpo", ROWS[:1], max_steps=2, **options)
    said = capsys.readouterr().err
    assert '"mute" has returned only None' in said
    assert "only the add-ons' loss terms give a gradient" in said


@attrs.frozen
class Select:
    indices: object

    @gw.hookimpl
    def graftwork_select(self):
        return self.indices


def test_a_selector_chooses_the_rows(train):
    watcher = Watcher()
    train("grpo", ROWS, rollout=Scripted(), plugins=[Select((7, 7, 2)), watcher], batch_size=3)
    found = [(g.task.number, g.task.index, g.task.row.columns["n"]) for g in watcher.groups]
    assert found == [(0, 7, 7), (1, 7, 7), (2, 2, 2)]


def test_a_selector_can_use_its_rows_as_any_sequence(train):
    class Ends:
        @gw.hookimpl
        def graftwork_select(self, rows):
            assert len(random.sample(rows, 3)) == 3
            return [row.columns["n"] for row in (rows[-1], *rows[1:5:2])]

    train("grpo", ROWS, rollout=Scripted(), plugins=[Ends(), watcher := Watcher()], batch_size=3)
    assert [group.task.index for group in watcher.groups] == [9, 1, 3]


@pytest.mark.parametrize("indices", [(1,), (1, 10), (1, -1), (1, 0.5), None])
def test_a_selector_must_give_as_many_indices_as_were_asked_for(train, indices):
    with pytest.raises(gw.PluginError, match="must return 2 indices"):
        train("grpo", ROWS, rollout=Scripted(), plugins=[Select(indices)], batch_size=2)


@attrs.frozen
class Episodes:
    delays: tuple

    @gw.hookimpl
    async def graftwork_rollout(self, task, policy):
        async def episode(number, delay):
            await asyncio.sleep(delay)
            return gw.Rollout([await policy.branch(number).sample(task.prompt_ids)], "")

        return await asyncio.gather(*map(episode, (0, -1), self.delays))


def test_an_episodes_samples_do_not_depend_on_which_is_answered_first(train):
    samples = []
    for delays in ((0, 0.05), (0.05, 0)):
        options = {"reward_funcs": varied, "max_completion_length": 5, "plugins": [w := Watcher()]}
        train("grpo", ROWS[:1], rollout=Episodes(delays), **options)
        samples.append([rollout.sampled_ids for rollout in w.rollouts])
    assert samples[0] == samples[1] != samples[1][::-1]


def test_a_rollout_plugin_does_not_excuse_a_run_from_having_a_reward(train):
    with pytest.raises(gw.OptionError, match="The rollouts have no reward"):
        train("grpo", ROWS, rollout=Episodes((0, 0)), max_completion_length=1)


def test_a_think_tag_that_the_prompt_opens_is_part_of_the_text():
    encoder = gw.Encoder(tiny.tokenizer())
    answer = (*encoder.encode("x</think>4"), tiny.EOS, tiny.PAD)
    texts = [encoder.decode(answer, context=encoder.encode(p)) for p in ("q<think>\n", "<think>q")]
    assert texts == ["<think>\nx</think>4", "x</think>4"]
