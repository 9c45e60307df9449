"""A score that is missing teaches nothing, and a reward that breaks down stops the run."""

import pytest
import resuming
import tiny
import torch
from scripted import Scripted

import graftwork as gw

ROW = {"prompt": "a", "script": [([9], 0.0), ([8, 7], 0.0), ([6, 5, 4], 1.0)]}


def below_zero(completion_ids):
    """A reward model that cannot read the texts of two tokens."""
    return [None if len(ids) == 2 else -2.0 for ids in completion_ids]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_missing_score_neither_helps_nor_harms(gradient, aggregation):
    options = {"rollout": Scripted(), "multi_objective_aggregation": aggregation}
    line, ours = gradient("grpo", [ROW], reward_funcs=below_zero, **options)
    _, expected = gradient("grpo", [ROW], **options)
    tiny.close(ours, expected)
    assert line["reward"] == pytest.approx(-2 + 1 / 3)
    assert line["rewards/below_zero/unscored"] == 1


def test_a_rollout_that_is_alone_is_compared_with_the_step(train):
    class Watch:
        @gw.hookimpl
        def graftwork_operate(self, groups):
            self.rewards = [group.rollouts[0].reward for group in groups]
            return groups

    rows, watch = [{"prompt": "a", "script": [own]} for own in ROW["script"]], Watch()
    options = {"rollout": Scripted(), "reward_funcs": below_zero, "plugins": [watch]}
    line = train("ppo", rows, batch_size=3, **options).metrics[0]
    assert watch.rewards == [-2, -2, -1]
    assert line["reward"] == pytest.approx(-2 + 1 / 3)


def test_a_group_that_refills_a_batch_is_compared_with_the_whole_step(train):
    class DropSecond:
        @gw.hookimpl
        def graftwork_operate(self, groups):
            self.reward = groups[0].rollouts[0].reward
            return groups[:1]

    read, unread, _ = ({"prompt": "a", "script": [own]} for own in ROW["script"])
    options = {"rollout": Scripted(), "reward_funcs": below_zero, "plugins": [drop := DropSecond()]}
    train("ppo", [read, read, unread], batch_size=2, **options)
    assert drop.reward == -2


def test_a_group_that_has_no_score_gains_nothing_over_the_others(gradient):
    unread = {"prompt": "b", "script": [([8, 7], 1.0), ([7, 8], 0.0), ([7, 7], 0.0)]}
    options = {"rollout": Scripted(), "batch_size": 2}
    _, ours = gradient("reinforce-pp", [ROW, unread], reward_funcs=below_zero, **options)
    _, expected = gradient("reinforce-pp", [ROW, unread], **options)
    tiny.close(ours, expected)


@pytest.mark.parametrize("weight", [1, -1])
def test_the_logged_reward_does_not_rise_as_scores_go_missing(train, tmp_path, weight):
    def fading(trainer_state):
        scores = [-3.0 * weight, -1.0 * weight, -2.0 * weight]
        return [None] * trainer_state.global_step + scores[trainer_state.global_step :]

    options = {"rollout": Scripted(), "reward_funcs": fading, "reward_weights": [weight]}
    options |= {"max_steps": 4, "output_dir": tmp_path / "o", "resume": True}
    with pytest.raises(SystemExit):
        train("grpo", [ROW], callbacks=resuming.signal_at(2), **options)
    rewards = [line["reward"] for line in train("grpo", [ROW], **options).metrics]
    assert rewards == pytest.approx([total / 3 for total in (-5, -5, -7, -8)])


def test_a_reward_that_stays_down_stops_the_run_until_it_is_back(train, tmp_path):
    is_up = False

    def service(trainer_state, completions):
        return [1.0 if is_up or trainer_state.global_step < 2 else None] * len(completions)

    rows = [ROW | {"prompt": str(number)} for number in range(200)]
    options = {"rollout": Scripted(), "reward_funcs": service, "shuffle": True, "max_steps": 6}
    options |= {"output_dir": tmp_path / "o", "resume": True}
    for _ in range(2):
        with pytest.raises(gw.TrainingError, match='"service" gave scores at first'):
            train("grpo", rows, **options)
        assert resuming.checkpoints(tmp_path / "o") == [4]
    is_up = True
    assert len(train("grpo", rows, **options).metrics) == 6


def test_an_outage_is_counted_in_steps_when_several_are_sampled_together(train):
    def service(trainer_state, completions):
        return [None if trainer_state.global_step else 1.0] * len(completions)

    options = {"rollout": Scripted(), "reward_funcs": service, "steps_per_generation": 4}
    with pytest.raises(gw.TrainingError, match="only None in the last 4 steps"):
        train("grpo", [ROW], max_steps=8, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_reward_for_only_some_tasks_does_not_stop_the_run(train, shuffle):
    def some(kind):
        return [1.0 if own == "maths" else None for own in kind]

    rows = [ROW | {"kind": kind} for kind in ["maths"] + ["code"] * 5]
    options = {"rollout": Scripted(), "reward_funcs": some, "batch_size": 1, "shuffle": shuffle}
    assert len(train("grpo", rows, max_steps=12, **options).metrics) == 12


def test_anothers_reward_model_reads_a_text_prompt_as_the_chat_that_it_was(train, tmp_path):
    import transformers

    config = tiny.model().config
    config.num_labels = 1
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path / "judge")
    tiny.tokenizer().save_pretrained(tmp_path / "judge")

    class Fixed:
        @gw.hookimpl
        async def graftwork_rollout(self, task, policy):
            return [gw.Rollout([await policy.sample(task.prompt_ids, max_tokens=1)], "b")] * 2

    run = train("grpo", [{"prompt": "a"}], rollout=Fixed(), reward_funcs=str(tmp_path / "judge"))
    ids = tiny.tokenizer().encode("<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n")
    tiny.close(run.metrics[0]["reward"], model(torch.tensor([ids])).logits.item())
