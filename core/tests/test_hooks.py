"""The hooks for events, optimisers and schedules, and what any hook may ask for."""

import json
import types

import attrs
import pytest
import resuming
import tiny
import torch

import graftwork as gw

ROWS = [tiny.row([9, 10], [20 + n, 21]) for n in range(6)]


def addon(**hooks):
    marked = {f"graftwork_{name}": gw.hookimpl(hook) for name, hook in hooks.items()}
    return types.SimpleNamespace(**marked)


def test_a_plugin_hears_every_event_in_order(train):
    heard = []
    listener = addon(event=lambda event: heard.append((event.name, event.step, len(event.history))))
    train("sft", ROWS, plugins=[listener], max_steps=2, save_steps=2, eval_dataset=ROWS[:1])
    assert heard == [
        *[("check", 0, 0), ("prepare", 0, 0), ("start", 0, 0), ("step", 1, 1), ("step", 2, 2)],
        *[("evaluate", 2, 2), ("save", 2, 2), ("end", 2, 2), ("close", 2, 2)],
    ]


def test_the_last_event_has_the_error_and_the_live_objects(train):
    closed = []

    def listen(event, resources):
        resources.setdefault("first", event.name)
        if event.name == "step":
            raise ValueError("out of luck")
        if event.name == "close":
            closed.append((resources["first"], event.error))

    with pytest.raises(gw.PluginError, match="out of luck") as caught:
        train("sft", ROWS, plugins=[addon(event=listen)])
    assert closed == [("check", caught.value)]


def test_a_plugins_optimiser_and_schedule_make_the_update(gradient, train):
    _, plain = gradient("sft", ROWS)
    model = tiny.model()
    before = tiny.weights(model)
    ascent = addon(
        optimizer=lambda parameter_groups: torch.optim.SGD(parameter_groups, maximize=True),
        schedule=lambda total_steps: lambda taken: 0.25 * total_steps,
    )
    run = train("sft", ROWS, model=model, plugins=[ascent], learning_rate=1.0, max_grad_norm=0)
    tiny.close(before - tiny.weights(run.model), -0.25 * plain)
    assert run.metrics[0]["learning_rate"] == 0.25


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.Adafactor])
def test_a_plugins_optimiser_resumes_to_the_unbroken_run(train, model_folder, tmp_path, kind):
    options = {"model": model_folder, "max_steps": 4, "batch_size": 2, "learning_rate": 1e-2}
    options["plugins"] = [addon(optimizer=lambda parameter_groups: kind(parameter_groups))]
    whole = train("sft", ROWS, **options)
    options["output_dir"] = tmp_path / "broken"
    with pytest.raises(SystemExit):
        train("sft", ROWS, callbacks=[resuming.signal_at(2)], **options)
    resumed = train("sft", ROWS, resume=True, **options)
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))
    assert json.loads((tmp_path / "broken/checkpoint-2/checkpoint.json").read_text())["step"] == 2


def test_an_optimiser_whose_state_cannot_be_saved_stops_at_the_first_step(train):
    class Hoarder(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["past"] = [object()]

    with pytest.raises(gw.PluginError, match=r'keeps a list as "past"'):
        train(
            "sft",
            ROWS,
            plugins=[addon(optimizer=lambda parameter_groups: Hoarder(parameter_groups))],
        )


def test_an_option_that_a_plugin_takes_over_is_refused(train):
    plugin = addon(optimizer=lambda parameter_groups: None)
    with pytest.raises(gw.OptionError, match="optim would have no effect"):
        train("sft", ROWS, plugins=[plugin], optim="sgd")


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("brings_old_turn", True, "brings_old_turns"),
        ("reward_weight", lambda options: {}, "reward_weights"),
        ("template_preludes", lambda options, encoder, notify: None, "template_prelude"),
        ("Option", attrs.make_class("Option", []), "Options"),
    ],
    ids=["flag", "function", "prelude", "class"],
)
def test_a_misspelt_attribute_is_an_error(train, name, value, meant):
    plugin = addon(setup=lambda: None)
    setattr(plugin, name, value)
    with pytest.raises(gw.PluginError, match=f'has "{name}".*Name it {meant}'):
        train("sft", ROWS, plugins=[plugin])


def test_settings_are_attributes_and_keys(train):
    seen = []
    train("sft", ROWS, plugins=[addon(setup=lambda settings: seen.append(settings))], seed=7)
    assert (seen[0].seed, seen[0]["seed"], dict(seen[0])["on_policy"]) == (7, 7, True)
    assert "sede" not in seen[0]
