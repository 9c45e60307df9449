import pytest
import tiny
import torch

ROWS = [([9, 10], [20, 21, 22, 2]), ([11, 12, 13], [2])]
DATASET = [tiny.row(*row) for row in ROWS]


def test_metrics_are_means_over_the_trained_tokens(train):
    model = tiny.model()
    likeliest = int(tiny.logits(model, [9])[-1].argmax())
    logits = tiny.logits(model, [9, likeliest, 0])
    line = train("sft", [tiny.row([9], [likeliest, 0, 0])]).metrics[0]
    assert line["mean_token_accuracy"] == pytest.approx(1 / 3)
    tiny.close(line["entropy"], torch.distributions.Categorical(logits=logits).entropy().mean())


def test_dft_has_the_gradient_of_minus_the_probability(gradient):
    model = tiny.model()
    logprobs = torch.cat([tiny.logprobs(model, *row) for row in ROWS])
    line, ours = gradient("sft", DATASET, loss_type="dft")
    tiny.close(line["loss"], -(logprobs.exp() * logprobs).mean())
    tiny.close(ours, tiny.backward(model, -logprobs.exp().mean()))


def test_full_text_loss_trains_the_prompt_too(train):
    logprobs = torch.cat([tiny.logprobs(tiny.model(), p[:1], p[1:] + a) for p, a in ROWS])
    tiny.close(
        train("sft", DATASET, completion_only_loss=False).metrics[0]["loss"], -logprobs.mean()
    )


def test_the_stop_token_is_learnt_when_it_is_also_the_padding(gradient):
    tokenizer, model = tiny.tokenizer(None), tiny.model()
    tokenizer.pad_token = tokenizer.eos_token
    q, a, b = tokenizer.encode("qab")
    loss = -torch.cat([tiny.logprobs(model, [q], ids) for ids in ([a, b, 2], [a, 2])]).mean()
    rows = [{"prompt": "q", "completion": text} for text in ("ab", "a")]
    line, ours = gradient("sft", rows, tokenizer=tokenizer)
    tiny.close(line["loss"], loss)
    tiny.close(ours, tiny.backward(model, loss))
