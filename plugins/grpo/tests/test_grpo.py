import pytest
import tiny
import torch
from scripted import Scripted

import graftwork as gw

PROMPT = [9, 10]
ANSWERS = [[20, 21, 22, 2], [23, 24, 25, 2], [26] * 8]
ROW = {
    "prompt_ids": PROMPT,
    "script": [(ANSWERS[0], 3.0), (ANSWERS[1], 0.0), (ANSWERS[2], 0.0, "length")],
}
ADVANTAGES = [a / (3**0.5 + 1e-4) for a in (2, -1, -1)]
AVERAGES = {
    "dapo": lambda losses: torch.cat(losses).sum() / 16,
    "grpo": lambda losses: sum(loss.mean() for loss in losses) / 3,
    "dr_grpo": lambda losses: torch.cat(losses).sum() / (3 * 10),
}


@pytest.mark.parametrize("loss_type", AVERAGES)
def test_a_reused_batch_follows_the_clipped_objective_with_its_kl_term(train, gradient, loss_type):
    options = {"loss_type": loss_type, "beta": 0.2, "epsilon": 0.1, "epsilon_high": 0.3}
    options |= {"rollout": Scripted(), "max_completion_length": 10, "temperature": 0.8}
    options |= {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "num_iterations": 2}
    old, policy, losses = tiny.model(), train("grpo", [ROW], **options).model.cpu(), []
    for answer, advantage in zip(ANSWERS, ADVANTAGES, strict=True):
        now, then = (tiny.logprobs(model, PROMPT, answer, 0.8) for model in (policy, old))
        ratio = (now - then.detach()).exp()
        kl = 1 / ratio + ratio.log() - 1  # the reference is the old policy too
        losses.append(
            0.2 * ratio * kl - torch.min(ratio * advantage, ratio.clip(0.9, 1.3) * advantage)
        )
    loss = AVERAGES[loss_type](losses)

    line, moved = gradient("grpo", [ROW], max_steps=2, **options)
    assert 0 < line["clip_ratio/region_mean"] < 1
    tiny.close(line["loss"], loss)
    first = tiny.weights(old) - tiny.weights(policy)
    tiny.close(moved - first, 0.02 * tiny.backward(policy, loss), 3e-7)


@pytest.mark.parametrize("loss_type", AVERAGES)
def test_masked_rollouts_leave_the_divisor(gradient, loss_type):
    model = tiny.model()
    gain = 2 * tiny.logprobs(model, PROMPT, ANSWERS[0]) - tiny.logprobs(model, PROMPT, ANSWERS[1])
    options = {"mask_truncated_completions": True, "scale_rewards": "none"}
    options |= {"loss_type": loss_type, "max_completion_length": 4}
    line, ours = gradient("grpo", [ROW], rollout=Scripted(), **options)
    assert line["loss"] == pytest.approx(-(2 * 4 - 4) / 8)
    tiny.close(ours, tiny.backward(model, -gain.sum() / 8))


def test_steps_that_were_sampled_together_each_use_their_own_count(train):
    short = {"prompt_ids": [8], "script": [([20], 2.0), ([21, 22], 0.0)]}
    options = {
        "scale_rewards": "none",
        "batch_size": 1,
        "steps_per_generation": 2,
        "learning_rate": 0,
    }
    run = train("grpo", [ROW, short], rollout=Scripted(), max_steps=2, **options)
    assert [line["loss"] for line in run.metrics] == pytest.approx(
        [-(8 - 4 - 8) / 16, -(1 - 2) / 3], abs=1e-5
    )


def test_a_step_that_is_all_masked_has_a_gradient_of_zero(gradient):
    row = {"prompt_ids": [8], "script": [([20], 1.0, "length"), ([21], 0.0, "length")]}
    line, change = gradient(
        "grpo", [row], rollout=Scripted(), mask_truncated_completions=True, beta=0.1
    )
    assert (line["loss"], line["grad_norm"], change.any()) == (0, 0, False)


def test_a_group_of_one_is_refused(train):
    with pytest.raises(gw.OptionError, match="num_generations to 2 or more"):
        train("grpo", [{"prompt": "a"}], reward_funcs=lambda: [0], num_generations=1)


def test_it_learns(train):
    def digits(completions):
        return [sum(character in "0123456789" for character in text) / 2 for text in completions]

    options = {"num_generations": 32, "max_completion_length": 2, "learning_rate": 0.02}
    run = train(
        "grpo", [{"prompt": "a"}, {"prompt": "b"}], reward_funcs=digits, max_steps=25, **options
    )
    assert run.metrics[0]["reward"] < 0.15
    assert run.metrics[-1]["reward"] > 0.9
