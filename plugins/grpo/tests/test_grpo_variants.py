"""Each variant against its formula, on rollouts of which one has two separate sequences."""

import math
import statistics

import attrs
import pytest
import tiny
import torch
from learning import assert_learns
from scripted import Scripted, Watcher, varied

import graftwork as gw

TURNS = [
    [([9, 10], [20, 21]), ([11], [22, 23, 2])],
    [([9, 10], [24, 25, 2])],
    [([9, 10], [26] * 4 + [27, 28])],
]
ADVANTAGES = [2.0, -1.0, -1.0]
SAMPLER = {20: -7.5, 22: -4.0, 23: math.nan, 24: -7.0, 27: -3.5}


def sampler(ids):
    return [SAMPLER.get(token, -5.8) for token in ids]


class Replay:
    @gw.hookimpl
    async def graftwork_rollout(self):
        usual = {"policy_version": 0, "finish_reason": "stop"}
        return [
            gw.Rollout(
                [gw.Turn(context_ids=c, sampled_ids=a, logprobs=sampler(a), **usual) for c, a in t],
                "",
                rewards={"script": advantage + 1},
            )
            for t, advantage in zip(TURNS, ADVANTAGES, strict=True)
        ]


RUN = {"rollout": Replay(), "scale_rewards": "none"}
ROWS = [{"prompt_ids": [9, 10]}]
DRAWN = [torch.tensor(sampler(token for _, ids in turns for token in ids)) for turns in TURNS]


def logprobs(model):
    return [torch.cat([tiny.logprobs(model, *turn) for turn in turns]) for turns in TURNS]


def clip(r, a, cap=math.inf):
    return torch.min(r.clip(max=cap) * a, r.clip(0.8, 1.2) * a)


def phi(w, a):
    k, decay = (2, 3) if a > 0 else (3, 2)
    return (w**k * (decay * (1 - w)).exp()).detach()


def gate(r, a):
    t = 0.5 if a > 0 else 3
    return 4 / t / (1 + (t - t * r).exp())


def geometric(r):
    return r.prod() ** (1 / len(r))


SEQUENCE = {"importance_sampling_level": "sequence"}
# The options, and a rollout's share of the objective from its ratios, advantage and log-probs.
FORMULAS = {
    "bnpo": ({"loss_type": "bnpo"}, lambda r, a, p: clip(r, a).sum() / 14),
    "delta": ({"delta": 1.01}, lambda r, a, p: clip(r, a, 1.01).sum() / 14),
    "gspo": ({"loss_type": "grpo", **SEQUENCE}, lambda r, a, p: clip(geometric(r), a) / 3),
    "luspo": (
        {"loss_type": "luspo", **SEQUENCE},
        lambda r, a, p: clip(geometric(r), a) * len(r) / 3,
    ),
    "cispo": (
        {"loss_type": "cispo", "epsilon_high": 1.1},
        lambda r, a, p: (r.detach().clip(max=1.1) * a * p).sum() / 14,
    ),
    "sapo": (
        {"loss_type": "sapo", "sapo_temperature_pos": 0.5, "sapo_temperature_neg": 3},
        lambda r, a, p: (gate(r, a) * a).mean() / 3,
    ),
    "vespo": ({"loss_type": "vespo"}, lambda r, a, p: phi(r.prod(), a) * a * p.sum() / 14),
    "off_policy_mask": (
        {"off_policy_mask_threshold": 0.1},
        lambda r, a, p: clip(r, a).sum() / 14 * (a > 0 or -r.log().mean() <= 0.1),
    ),
    "plain_kl": (
        {"beta": 0.3, "use_bias_correction_kl": False},
        lambda r, a, p: (clip(r, a) - 0.3 * (1 / r + r.log() - 1)).sum() / 14,
    ),
}


class Drift:
    """Moves the policy, after the first step, to one whose ratios lie on both sides of the clip."""

    def __init__(self, model):
        self.model = model

    def __call__(self, event):
        if not hasattr(self, "moved"):
            noise = torch.Generator().manual_seed(3)
            with torch.no_grad():
                for weight in self.model.parameters():
                    shift = 0.025 * torch.randn(weight.shape, generator=noise)
                    weight += shift.to(weight.device)
            self.moved = tiny.model()
            self.moved.load_state_dict(self.model.state_dict())


@pytest.mark.parametrize("name", FORMULAS)
def test_an_off_policy_step_follows_the_formula(gradient, name):
    options, share = FORMULAS[name]
    drift = Drift(tiny.model())
    steps = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.004, "callbacks": drift}
    line, _ = gradient("grpo", ROWS, model=drift.model, **RUN, **steps, **options)

    now, then = logprobs(drift.moved), logprobs(tiny.model())
    ratios = [(new - old.detach()).exp() for new, old in zip(now, then, strict=True)]
    loss = -sum(map(share, ratios, ADVANTAGES, now))
    tiny.close(line["loss"], loss)
    change = tiny.weights(drift.moved) - tiny.weights(drift.model)
    tiny.close(change, 0.004 * tiny.backward(drift.moved, loss), 3e-7)
    if name != "bnpo":  # or the option was not put to the test
        assert abs(loss + sum(map(FORMULAS["bnpo"][1], ratios, ADVANTAGES, now))) > 1e-3


def test_a_greedy_rollout_of_the_unchanged_policy_is_not_masked_as_off_policy(gradient):
    class Greedy:
        @gw.hookimpl
        async def graftwork_rollout(self, task, policy):
            turns = [await policy.sample(task.prompt_ids, temperature=t) for t in (0, 1)]
            return [gw.Rollout([turn], "", rewards={"r": n}) for n, turn in enumerate(turns)]

    run = {"rollout": Greedy(), "max_completion_length": 3, "sampler_correction": "token_mask"}
    _, masked = gradient("grpo", ROWS, **run, off_policy_mask_threshold=0.01)
    tiny.close(masked, gradient("grpo", ROWS, **run)[1])


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("remedy", ["truncate", "mask"])
def test_the_sampler_correction_is_a_bounded_weight_without_gradient(gradient, level, remedy):
    model = tiny.model()
    now = logprobs(model)
    gaps = [own.detach() - drawn for own, drawn in zip(now, DRAWN, strict=True)]
    raw = [gap.nan_to_num().exp() for gap in gaps]
    raw = raw if level == "token" else [own.prod()[None] for own in raw]
    inside = [(own > 0.5) & (own < 3) for own in raw]
    weights = [
        w.clip(0.5, 3) if remedy == "truncate" else w * ok
        for w, ok in zip(raw, inside, strict=True)
    ]
    gain = sum((w * a * p).sum() for w, a, p in zip(weights, ADVANTAGES, now, strict=True))

    options = {"sampler_correction": f"{level}_{remedy}", "sampler_correction_min": 0.5}
    line, change = gradient("grpo", ROWS, **RUN, **options)
    tiny.close(change, tiny.backward(model, -gain / 14))
    modified = line["sampling/frac_modified_importance_sampling_ratio"]
    assert 0 < modified < 1
    tiny.close(modified, 1 - torch.cat(inside).float().mean())
    tiny.close(line["sampling/importance_sampling_ratio/mean"], torch.cat(weights).mean())
    tiny.close(line["sampling/raw_importance_sampling_ratio/max"], torch.cat(raw).max())
    tiny.close(line["sampling/sampling_logp_difference/mean"], torch.cat(gaps).abs().nanmean())


class Stale(Replay):
    brings_old_turns = True

    @gw.hookimpl
    async def graftwork_rollout(self):
        return [
            attrs.evolve(r, turns=[attrs.evolve(turn, policy_version=None) for turn in r.turns])
            for r in await super().graftwork_rollout()
        ]


@pytest.mark.parametrize(
    ("options", "old_policy"),
    [
        ({}, "moved"),
        pytest.param(
            {"replay_fraction": 0.5, "batch_size": 2}, "moved", marks=pytest.mark.needs("buffer")
        ),
        ({"num_iterations": 2}, "start"),
        ({"steps_per_generation": 2}, "start"),
        ({"sync_offset": 1}, "start"),
        ({"num_iterations": 2, "rollout": Replay()}, "start"),
        ({"correct_staleness": False}, "sampler"),
    ],
)
def test_a_stale_batch_is_weighed_against_the_sampler_and_clipped_against_the_trainer(
    gradient, options, old_policy
):
    drift = Drift(tiny.model())
    steps = {"max_steps": 2, "learning_rate": 0.004, "callbacks": drift, "rollout": Stale()}
    options = RUN | steps | {"sampler_correction": "token_mask"} | options
    line, _ = gradient("grpo", ROWS, model=drift.model, **options)

    now = torch.cat(logprobs(drift.moved))
    drawn, start = torch.cat(DRAWN), torch.cat(logprobs(tiny.model()))
    old = {"moved": now, "start": start, "sampler": drawn.where(~drawn.isnan(), now)}[old_policy]
    raw = (old.detach() - drawn).nan_to_num().exp()
    advantage = torch.tensor(ADVANTAGES).repeat_interleave(torch.tensor([5, 3, 6]))
    loss = -(raw * (raw <= 3) * clip((now - old.detach()).exp(), advantage)).mean()

    change = tiny.weights(drift.moved) - tiny.weights(drift.model)
    tiny.close(change, 0.004 * tiny.backward(drift.moved, loss), 3e-7)
    if old_policy != "sampler":
        gap = (old - drawn).abs().nanmean()
        tiny.close(line["sampling/sampling_logp_difference/mean"], gap)
        tiny.close(line["sampling/frac_modified_importance_sampling_ratio"], (raw > 3).sum() / 14)


@pytest.mark.apart
@pytest.mark.needs("buffer")
def test_an_explorer_that_is_ahead_is_corrected_for(train, model_folder):
    options = {"mode": "async", "sync_offset": 2, "sampler_correction": "token_mask"}
    options |= {"max_steps": 3, "learning_rate": 0.01, "max_completion_length": 4}
    run = train("grpo", ROWS, model=model_folder, reward_funcs=varied, **options)
    first, *stale = (line["sampling/sampling_logp_difference/mean"] for line in run.metrics)
    assert first < 1e-4
    assert min(stale) > 0.05


def test_the_built_in_sampler_needs_no_correction(train):
    options = {"sampler_correction": "sequence_mask", "temperature": 0.5}
    run = train("grpo", ROWS, reward_funcs=varied, max_completion_length=4, **options)
    for end in ("min", "max"):
        tiny.close(run.metrics[0][f"sampling/importance_sampling_ratio/{end}"], 1, 1e-4)


@pytest.mark.parametrize("microbatch_tokens", [1, 2048])
def test_the_entropy_quantile_is_of_the_whole_step_less_its_masked_rollouts(
    gradient, microbatch_tokens
):
    model, prompt = tiny.model(), [9, 10]
    trained = {(20, 21, 22, 2): 1.5, (23, 24, 25): -0.5, (26, 27, 28, 29): 0.0}
    script = [(list(ids), a) for ids, a in trained.items()] + [([30] * 9, -1.0, "length")]
    logits = torch.cat([tiny.logits(model, [*prompt, *ids])[1:-1] for ids in trained])
    entropy = torch.distributions.Categorical(logits=logits).entropy().detach()
    high = entropy >= entropy.quantile(0.6) - 1e-5
    gain = torch.cat([a * tiny.logprobs(model, prompt, ids) for ids, a in trained.items()])

    options = {"top_entropy_quantile": 0.4, "mask_truncated_completions": True}
    options |= {"rollout": Scripted(), "scale_rewards": "none"}
    rows = [{"prompt_ids": prompt, "script": script}]
    _, change = gradient("grpo", rows, microbatch_tokens=microbatch_tokens, **options)
    tiny.close(change, tiny.backward(model, -gain[high].sum() / 11))


def test_only_entropy_masking_costs_a_further_pass(train):
    def passes(**options):
        model, calls = tiny.model(), []
        model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
        train("grpo", ROWS, model=model, **RUN, **options)
        return len(calls)

    assert passes(top_entropy_quantile=0.5) == passes() + 1


class Named:
    """Rollouts with the named rewards that a row lists, and an operator on their total."""

    def __init__(self, change):
        self.change = change

    @gw.hookimpl
    async def graftwork_rollout(self, task):
        usual = {"context_ids": [9], "logprobs": [0], "policy_version": 0, "finish_reason": "stop"}
        turns = [gw.Turn(sampled_ids=[20 + i], **usual) for i in range(len(task.row.columns["x"]))]
        return [gw.Rollout([turn], "") for turn in turns]

    @gw.hookimpl
    def graftwork_operate(self, groups):
        def changed(rollouts):
            return [
                attrs.evolve(r, reward=self.change(r.reward, i)) for i, r in enumerate(rollouts)
            ]

        return [gw.Group(group.task, changed(group.rollouts)) for group in groups]


class Everything(Watcher):
    """Has every rollout run, also those without signal."""

    @gw.hookimpl
    def graftwork_loss(self, batch, scores):
        super().graftwork_loss(batch, scores)
        return gw.Loss({"nothing": gw.per_token(0 * scores["policy"].logprobs)})


def first(x, completion_ids):
    return [own[ids[0] - 20] for own, ids in zip(x, completion_ids, strict=True)]


def second(y, completion_ids):
    return first(y, completion_ids)


@pytest.fixture
def advantages(train):
    def advantages(rows, change=lambda reward, index: reward, **options):
        watcher, rows = Everything(), [{"prompt_ids": [9], **row} for row in rows]
        train(
            "grpo", rows, rollout=Named(change), plugins=[watcher], batch_size=len(rows), **options
        )
        ((batch, *_),) = watcher.calls
        return batch.example_extras["advantage"].cpu()

    return advantages


def z(values):
    values = torch.tensor(values, dtype=torch.float)
    return (values - values.mean()) / (values.std() + 1e-4)


def test_batch_scaling_spans_unequal_groups_and_skips_unscored_rollouts(advantages):
    rows = [{"x": [1, None, 0]}, {"x": [5]}, {"x": [0.35] * 4}]
    ours = advantages(rows, reward_funcs=first, scale_rewards="batch")
    deviation = statistics.stdev([1, 0, 5, *[0.35] * 4]) + 1e-4
    tiny.close(ours[:3], torch.tensor([0.5, 0, -0.5]) / deviation)
    assert not ours[3:].any()


GDPO = {"multi_objective_aggregation": "normalize_then_sum"}


@pytest.mark.parametrize("factor", [1, 0.5])
def test_each_reward_is_standardised_before_weighting_however_the_total_is_scaled(
    advantages, factor
):
    rows = [{"x": [100, 0, 50, None], "y": [0, 1, None, None]}, {"x": [1, 1], "y": [2, 2]}]
    options = {"reward_funcs": [first, second], "reward_weights": [1, 3], **GDPO}
    ours = advantages(rows, lambda r, _: r and factor * r, **options)
    sums = z([100, 0, 50]) + 3 * torch.cat([z([0, 1]), torch.zeros(1)])
    tiny.close(ours[:3], z([*sums.tolist(), 0, 0])[:3], 1e-4)
    assert not ours[3:].any()


@pytest.mark.parametrize(
    ("rewards", "change", "final"),
    [
        ([0, 1, 5], lambda reward, _: min(reward, 1), [0, 1, 1]),
        ([2, 2, 2], lambda reward, index: reward - index**2, [2, 1, -2]),
        ([0, 1, 3, 9], lambda reward, index: None if index == 3 else reward, [0, 1, 3]),
    ],
)
def test_an_operators_change_outlasts_the_standardising(advantages, rewards, change, final):
    ours = advantages([{"x": rewards}], change, reward_funcs=first, **GDPO)
    tiny.close(ours, [*z(final).tolist(), 0][: len(rewards)], 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "luspo"}, "importance_sampling_level to sequence"),
        ({"loss_type": "vespo", **SEQUENCE}, "importance_sampling_level would have no effect"),
        ({"loss_type": "vespo", "sampler_correction": "sequence_mask"}, "token_truncate"),
        ({"loss_type": "cispo", "epsilon": 0.1}, "epsilon would have no effect"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "cap on the ratio itself"),
        ({"loss_type": "sapo", "delta": 2}, "delta would have no effect"),
        ({"vespo_k_pos": 1}, "or set loss_type to vespo"),
        ({"use_bias_correction_kl": False}, "or set beta above 0"),
        ({"scale_rewards": "batch", **GDPO}, "scale_rewards would have no effect"),
        ({"sampler_correction_max": 2}, "or set sampler_correction"),
        ({"sampler_correction": "token_mask", "top_k": 5}, "Remove top_k and top_p"),
        ({"sampler_correction": "token_mask", "top_p": 0.9}, "Remove top_k and top_p"),
        ({"off_policy_mask_threshold": 0.5}, "set num_iterations"),
        ({"top_entropy_quantile": 1.5}, "top_entropy_quantile"),
        ({"delta": 0.5}, "delta"),
    ],
)
def test_options_that_would_be_ignored_or_do_harm_are_refused(train, options, message):
    with pytest.raises(gw.OptionError, match=message):
        train("grpo", ROWS, reward_funcs=varied, **options)


@pytest.mark.parametrize("loss_type", ["cispo", "sapo", "vespo", "luspo"])
def test_it_learns_from_reused_batches(train, loss_type):
    options = SEQUENCE if loss_type == "luspo" else {}
    assert_learns(train, "grpo", loss_type=loss_type, num_iterations=2, **options)
