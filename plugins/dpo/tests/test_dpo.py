import tiny
import torch

PAIRS = [([9, 10], [20, 21, 2], [20, 22, 23, 24, 2]), ([11], [25, 2], [26, 2])]
DATASET = [{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in PAIRS]


def test_the_second_step_follows_the_papers_formula(train, gradient):
    sgd = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "beta": 0.3}
    reference, policy = tiny.model(), train("dpo", DATASET, **sgd).model.cpu()

    def reward(prompt, answer):
        old = tiny.logprobs(reference, prompt, answer).detach()
        return 0.3 * (tiny.logprobs(policy, prompt, answer).sum() - old.sum())

    margins = torch.stack([reward(p, c) - reward(p, r) for p, c, r in PAIRS])
    loss = torch.log(1 + torch.exp(-margins)).mean()
    line, moved = gradient("dpo", DATASET, max_steps=2, **sgd)
    first = tiny.weights(reference) - tiny.weights(policy)
    tiny.close([line["loss"], line["rewards/margins"]], torch.stack([loss, margins.mean()]))
    tiny.close((moved - first) / 0.1, tiny.backward(policy, loss))
    tiny.close(
        line["logps/chosen"], sum(tiny.logprobs(policy, p, c).sum() for p, c, _ in PAIRS) / 2
    )
    assert line["rewards/accuracies"] == 1
