"""Against the real package, with a policy that says what it is told to, and with a tiny model."""

import asyncio
import json
import re
from contextlib import contextmanager

import psutil
import pytest
import tiny

import graftwork as gw
import graftwork_reasoning_gym as plugin
from graftwork_reasoning_gym._puzzles import PUZZLE_FIELDS

real = pytest.mark.real
SUMS = {"task": "chain_sum", "config": {"max_terms": 2, "max_digits": 1}}


def splits(seed=0, notify=lambda text: None, **options):
    settings = gw.Settings(seed=seed, eval_split="test")
    return plugin.graftwork_dataset(plugin.Options(**options), settings, notify)


def workers():
    children = psutil.Process().children(recursive=True)
    return [c for c in children if c.status() == "zombie" or "_worker.py" in c.cmdline()[-1]]


@contextmanager
def scorer(**options):
    """Gives the first training row, and a function from replies to its scores."""
    options, encoder = plugin.Options(size=1, **options), gw.Encoder(tiny.tokenizer(), chat=None)
    columns = plugin.graftwork_dataset(options, gw.Settings(), print)["train"][0]
    task, resources = gw.Task(0, encoder.prompt(gw.Row(columns))), {}

    def score(*replies):
        lines = iter(replies)

        class Speaker:
            async def sample(self, context):
                ids = (*encoder.encode(next(lines)), tiny.END)
                same = {"logprobs": [0] * len(ids), "policy_version": 0, "finish_reason": "stop"}
                return gw.Turn(context_ids=context, sampled_ids=ids, **same)

        step = gw.Step(number=1, total=1, log=lambda name, value: None)
        settings = gw.Settings(num_generations=len(replies))
        call = plugin.graftwork_rollout(
            task, Speaker(), step, options, settings, encoder, resources
        )
        return [rollout.rewards[options.task] for rollout in asyncio.run(call)]

    plugin.graftwork_setup(options, resources)
    try:
        yield columns, score
    finally:
        plugin.graftwork_teardown(resources)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reasoning_gym": {}}, "task is required"),
        ({"reasoning_gym": {"task": "x", "config": {"seed": 1}}}, "config cannot set seed"),
        ({"eval_dataset": [{"prompt": "?"}]}, "give --eval_split test"),
        ({"eval_fraction": 0.1}, "give --eval_split test"),
        ({"eval_split": "dev"}, 'no split "dev"'),
        ({"dataset": [{"prompt": "?"}]}, "dataset would have no effect"),
    ],
)
def test_options_that_cannot_work_are_refused(model_folder, options, message):
    options = {"rollout": "reasoning-gym", "reasoning_gym": SUMS, **options}
    with pytest.raises(gw.OptionError, match=message):
        gw.inspect("grpo", model=model_folder, **options)


@real
def test_no_seed_trains_on_a_held_out_question_though_there_are_few():
    notes = []
    one, other = (splits(seed, notes.append, **SUMS) for seed in (0, 1))
    assert one["test"].to_list() == other["test"].to_list()
    assert one["train"]["prompt"][:20] != other["train"]["prompt"][:20]
    held_out, trained = set(one["test"]["prompt"]), {*one["train"]["prompt"]}
    assert not held_out & {*trained, *other["train"]["prompt"]}
    assert len(held_out) + len(trained) == 10 * 10 * 2  # a + b and a - b
    assert f"made {len(held_out)} different questions for test" in notes[0]


@real
def test_every_wording_of_a_puzzle_is_in_one_split():
    found = splits(
        task="calendar_arithmetic", config={"tasks": ["is_leap_year"]}, size=300, eval_size=10
    )
    trained, held_out = (
        [re.search(r"\d+", prompt)[0] for prompt in found[name]["prompt"]]
        for name in ("train", "test")
    )
    assert len(trained) > len(set(trained))  # a year is asked about in several ways
    assert len(held_out) == len(set(held_out)) == 10
    assert not set(trained) & set(held_out)


@real
@pytest.mark.parametrize("task", PUZZLE_FIELDS)
def test_a_task_has_the_fields_that_identify_its_puzzle(task):
    import reasoning_gym

    entries = reasoning_gym.create_dataset(task, seed=0, size=50 if "calendar" in task else 1)
    fields = {"answer", *(name for entry in entries for name in entry["metadata"])}
    assert entries[0]["metadata"]["source_dataset"] == task
    assert set(PUZZLE_FIELDS[task].split()) <= fields


@real
def test_only_the_last_tagged_answer_outside_the_reasoning_is_scored():
    with scorer(**SUMS) as (row, score):
        a, sign, b = re.search(r"(\d) ([+-]) (\d) =", row["prompt"]).groups()
        right = f"<answer> {int(a) + int(sign + b)} </answer>"
        wrong = "<answer>99</answer>"
        replies = right, wrong, wrong + right, right + wrong, f"<think>{right}</think>", right[:-9]
        assert score(*replies) == [1, 0, 1, 0, 0, 0]


@real
def test_an_answer_that_the_scorer_cannot_parse_is_wrong():
    with scorer(task="prime_factorization", answer_format="plain") as (row, score):
        assert "<answer>" not in row["prompt"]
        assert score(row["answer"], "no idea") == [1, 0]


@real
def test_a_scorer_that_hangs_drops_the_task_and_the_next_is_scored():
    with scorer(task="countdown", answer_format="plain", timeout=8) as (row, score):
        with pytest.raises(gw.DropRow, match="more than 8 seconds"):
            score(row["answer"], "9**9**9")
        assert score(row["answer"]) == [1]
    assert not workers()


@real
@pytest.mark.parametrize("task", ["countdown", "n_queens", "simple_integration"])
def test_a_scorer_that_evaluates_answers_runs_no_code(task, tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    with scorer(task=task, answer_format="plain") as (row, score):
        right, *others = score(row["answer"], code, f"sin({code!r})", f"[{code} for x in 'a']")
    assert not (tmp_path / "made").exists()
    assert right == 1
    assert max(others) <= 0.01


@real
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the limit")
def test_a_scorer_has_limited_memory():
    with scorer(**SUMS) as (_, score):
        score("0")
        (worker,) = workers()
        assert worker.rlimit(psutil.RLIMIT_DATA) == (4 * 2**30, 4 * 2**30)


@real
def test_an_equivalent_expression_is_right_but_a_call_to_the_solver_is_not():
    with scorer(task="simple_integration", answer_format="plain") as (row, score):
        answer, variable = row["answer"], re.search("[xX]", row["answer"])[0]
        solver = f"integrate(diff({answer}, {variable}), {variable})"
        assert score(f"{answer} + sqrt(2) * cos(pi / 7)", solver) == [1, 0]


@real
def test_a_mixture_has_each_of_its_tasks():
    config = {"datasets": [{"name": "chain_sum"}, {"name": "leg_counting", "weight": 2}]}
    prompts = splits(task="composite", config=config, size=30, eval_size=1)["train"]["prompt"]
    assert {"legs" in prompt for prompt in prompts} == {True, False}


@real
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "chainsum"}, "The nearest are chain_sum"),
        ({"task": "chain_sum", "config": {"terms": 2}}, 'no field "terms".*max_terms'),
        ({"task": "game_of_life_halting"}, "full marks to any text"),
        (
            {"task": "composite", "config": {"datasets": [{"name": "game_of_life_halting"}]}},
            "game_of_life_halting gives full marks",
        ),
    ],
)
def test_an_unknown_field_or_an_unusable_task_is_named(options, message):
    with pytest.raises(gw.OptionError, match=message):
        splits(**options)
    assert not workers()


@pytest.fixture
def run(model_folder):
    gym = {**SUMS, "size": 8, "eval_size": 3, "answer_format": "plain"}
    sampling = {"max_completion_length": 8, "num_generations": 16}
    return {"model": model_folder, "rollout": "reasoning-gym", "reasoning_gym": gym, **sampling}


@real
def test_a_resumed_run_repeats_the_unbroken_one(run, tmp_path):
    def noise(completions):
        return [float(len(set(text))) for text in completions]

    run |= {"reward_funcs": noise, "batch_size": 2, "lr_scheduler_type": "constant"}
    whole = gw.train("grpo", max_steps=2, output_dir=tmp_path / "whole", **run)
    gw.train("grpo", max_steps=1, output_dir=tmp_path / "parts", **run)
    resumed = gw.train("grpo", max_steps=2, output_dir=tmp_path / "parts", resume=True, **run)
    assert whole.metrics[-1]["grad_norm"] > 0
    assert tiny.weights(resumed.model).equal(tiny.weights(whole.model))
    assert not workers()


@real
@pytest.mark.parametrize("split", [None, "train"])
def test_evaluate_takes_the_held_out_questions_unless_asked_for_the_others(run, tmp_path, split):
    gw.evaluate(dataset_split=split, save_completions=tmp_path / "out.jsonl", **run)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    expected = splits(gw.Settings().seed, **run["reasoning_gym"])[split or "test"]["prompt"]
    assert {line["prompt"] for line in lines} == {*expected}
    assert not workers()


@real
def test_it_explores_in_another_process(run, tmp_path):
    options = {"mode": "async", "max_steps": 2, "batch_size": 2, "eval_split": "test"}
    last = gw.train("grpo", output_dir=tmp_path / "out", **options, **run).metrics[-1]
    assert (last["step"], last["eval_groups/count"]) == (2, 3)
    assert "rewards/chain_sum/mean" in last
    assert not workers()
