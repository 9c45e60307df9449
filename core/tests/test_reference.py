"""The options that any algorithm with a reference has."""

import pytest
import resuming
import tiny
import torch

import graftwork as gw
from graftwork.model.network import Network

PAIRS = [{"prompt": f"q{i}", "chosen": "yes" * (i + 1), "rejected": "no"} for i in range(5)]
PROBE = gw.Sequence([9, 10, 11], [0, 1, 1])


class Spy:
    def __init__(self):
        self.scores = []

    @gw.hookimpl
    def graftwork_before_step(self, score):
        self.scores.append(score([PROBE], "reference").logprobs.cpu())


def test_a_synced_reference_moves_part_of_the_way_every_so_many_steps(train):
    spy, mixed, expected = Spy(), tiny.model(), []

    @torch.no_grad()
    def follow(event):
        expected.append(tiny.logprobs(mixed, [9], [10, 11]))
        if event.step % 2 == 0:
            for own, other in zip(mixed.parameters(), event.model.parameters(), strict=True):
                own.copy_(0.7 * own + 0.3 * other.cpu())

    options = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.3}
    train("dpo", PAIRS, plugins=[spy], callbacks=follow, max_steps=5, learning_rate=0.01, **options)
    assert not torch.allclose(spy.scores[1], spy.scores[2])
    tiny.close(torch.stack(spy.scores), torch.stack(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"microbatch_tokens": 30},
        {"sync_ref_model": True, "ref_model_sync_steps": 2},
        {"sync_ref_model": True, "ref_model_sync_steps": 2, "use_peft": True},
    ],
    ids=["remembered", "synced", "synced adapter"],
)
def test_the_reference_resumes_exactly(train, model_folder, tmp_path, options):
    options = {**options, "model": model_folder, "max_steps": 8, "batch_size": 3, "shuffle": True}
    options |= {"learning_rate": 0.01}
    unbroken = train("dpo", PAIRS, **options)
    options |= {"output_dir": tmp_path / "out", "resume": True}
    with pytest.raises(SystemExit):
        train("dpo", PAIRS, callbacks=resuming.signal_at(3), **options)
    resuming.assert_identical(train("dpo", PAIRS, **options).output_dir, unbroken.output_dir)


@pytest.mark.parametrize(
    ("limit", "loss", "passes"), [(10**6, "sigmoid", 2), (5, "sigmoid", 6), (10**6, "aot", 4)]
)
def test_the_reference_runs_in_the_first_epoch_only_if_its_scores_fit(
    train, monkeypatch, limit, loss, passes
):
    calls, states = [], Network.states

    def counted(self, paths, *arguments, **keywords):
        calls.append(not self.is_trained and paths[0][0] > 9)  # the probe's ids are smaller
        return states(self, paths, *arguments, **keywords)

    options = {"num_train_epochs": 3, "batch_size": 3, "shuffle": True, "learning_rate": 0.003}
    options |= {"loss_type": loss, "chat": False}
    anew = train("dpo", PAIRS, precompute_ref_log_probs=False, **options)
    monkeypatch.setattr(Network, "states", counted)
    monkeypatch.setattr("graftwork.learner.reference_cache.MOST_CACHED", limit)
    kept = train("dpo", PAIRS, **options)
    assert sum(calls) == passes
    tiny.close(*([line["rewards/chosen"] for line in run.metrics] for run in (kept, anew)), 1e-4)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("sft", {"ref_model": "other"}, "sft has no reference"),
        ("grpo", {"sync_ref_model": True, "reward_funcs": "scripted:varied"}, "has no reference"),
        ("dpo", {"ref_model": tiny.model("gpt2", max_position_embeddings=7)}, "max_length to 7"),
        ("dpo", {"ref_model_sync_steps": 2}, "sync_ref_model is not set"),
        ("dpo", {"sync_ref_model": True, "precompute_ref_log_probs": True}, "could not be reused"),
        ("dpo", {"sync_ref_model": True, "ref_model": tiny.model("gpt2")}, "the same shape"),
    ],
)
def test_what_cannot_work_is_refused(train, algorithm, options, message):
    with pytest.raises((gw.OptionError, gw.ModelError), match=message):
        train(algorithm, PAIRS, **options)
