"""Against OpenEnv's real server, on loopback."""

import json
import socket
from functools import partial
from pathlib import Path

import psutil
import pytest
import tiny
from environment_play import marked, plugin_running

import graftwork as gw
import graftwork_openenv as plugin
from graftwork_openenv._server import started

real = pytest.mark.real
running = partial(plugin_running, plugin)


@pytest.fixture(scope="module")
def importable():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("servers"))
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        patch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
        yield


@pytest.fixture(scope="module")
def url(importable):
    with started("toy_servers:app") as url:
        plugin.Server(f"{url}/door", plugin.Options(url=url, timeout=250), print)  # waits for it
        yield url


def playing(url, **options):
    return running(url=url, size=2, hold_out="seed", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"openenv": {}}, "url or app is required"),
        ({"openenv": {"url": "localhost:8000"}}, "url must be like"),
        ({"openenv": {"app": "a:b", "reset": {"seed": 1}}}, "reset cannot set seed"),
        ({"eval_dataset": [{"prompt": "?"}]}, "give --eval_split test"),
        ({"eval_fraction": 0.1}, "give --eval_split test"),
        ({"chat": False}, "needs a chat template"),
    ],
)
def test_options_that_cannot_work_are_refused(model_folder, options, message):
    options = {"rollout": "openenv", "openenv": {"app": "a:b"}, **options}
    with pytest.raises(gw.OptionError, match=message):
        gw.inspect("grpo", model=model_folder, **options)


def test_an_address_with_no_server_is_refused_before_the_model_loads(model_folder):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        openenv = {"url": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        with pytest.raises(gw.OptionError, match="No OpenEnv server answers"):
            gw.inspect("grpo", model=model_folder, rollout="openenv", openenv=openenv)


@real
def test_exactly_the_sampled_ids_are_trained_and_observations_stay_text(url):
    with playing(f"{url}/door", instructions="Go.") as run:
        split = run.encoder.encode("ca") + run.encoder.encode("t")  # "cat" is one token
        (rollout,) = run.play([split, "open"])
    seed = run.rows[0].columns["seed"]
    assert marked(run.encoder, rollout) == (
        f"<|start|>user\nGo.\n\nDoor {seed}<|end|>\n<|start|>assistant\n[cat<|end|>]\n"
        "<|start|>user\nShut<|end|><|end|>\n<|start|>assistant\n[open<|end|>]"
    )
    first, second = rollout.turns
    assert second.context_ids[len(first.context_ids) :][:2] == split
    assert second.context_ids.count(tiny.END) == 3
    assert rollout.rewards == {"openenv": [-0.3, 1.0]}


@real
@pytest.mark.parametrize(
    ("line", "cause"),
    [("raise", "the hinge broke"), ("garble", "ValidationError"), ("hang", "more than 2 seconds")],
)
def test_a_failing_environment_drops_the_task_and_frees_its_sessions(url, line, cause):
    with playing(f"{url}/door", timeout=2, max_sessions=2) as run:
        with pytest.raises(gw.DropRow, match=cause):
            run.play([line], ["open"], ["open"])
        assert [r.rewards for r in run.play(["open"], ["open"])] == [{"openenv": [1.0]}] * 2


@real
def test_an_environment_that_ignores_the_seed_gives_no_group(url):
    with (
        playing(f"{url}/door", reset={"is_seeded": False}) as run,
        pytest.raises(gw.DropRow, match="different observations for the same seed"),
    ):
        run.play(["open"], ["open"])
    with (
        pytest.raises(gw.DataError, match="different observations for the same seed"),
        running(url=f"{url}/door", reset={"is_seeded": False}),
    ):
        pass


@real
def test_a_reset_that_always_fails_is_refused_with_its_cause(url):
    with (
        pytest.raises(gw.DataError, match="modulo by zero"),
        running(url=f"{url}/door", reset={"doors": 0}),
    ):
        pass


@real
def test_a_server_with_a_short_list_never_trains_on_a_held_out_task(url):
    options = {"url": f"{url}/door", "size": 30, "reset": {"doors": 30}}
    with running(**options) as run:
        groups = [run.play(["open"], ["open"], row=row) for row in range(30)]
    assert all(one.info == other.info for one, other in groups)
    trained = {int(one.info["prompt"][0]["content"].split()[1]) for one, _ in groups}
    settings = gw.Settings(seed=7, only_evaluates=True)
    test = plugin.graftwork_dataset(
        plugin.Options(**options), settings, run.encoder, run.notes.append
    )
    held_out = [seed % 30 for seed in test["seed"]]
    assert len(set(held_out)) == len(held_out) > 0
    assert not trained & set(held_out)
    assert f"has {len(held_out)} different held-out tasks" in run.notes[-1]


@real
def test_episodes_wait_for_a_server_that_has_room_for_one(url):
    with playing(f"{url}/narrow") as run:
        assert [len(r.turns) for r in run.play(*[["a", "open"]] * 4)] == [2] * 4
    assert "only 1 episodes at once" in run.notes[0]


@real
def test_an_invalid_action_is_explained_to_the_model_which_tries_again(url):
    lines = ["up", '{"way": "left", "steps": 1}', '```json\n{"way": "up", "steps": 3}\n```']
    with playing(f"{url}/ladder", invalid_action_reward=-1) as run:
        (rollout,) = run.play(lines)
    assert rollout.rewards == {"openenv": [-1, -1, 3]}
    assert '"enum": ["up", "down"]' in rollout.info["prompt"][0]["content"]
    assert "not valid JSON" in rollout.completion[1]["content"]
    assert "way: Input should be 'up' or 'down'" in rollout.completion[3]["content"]


@real
@pytest.mark.parametrize(("steps", "penalty"), [(-2, -2), (3, 0)])
def test_an_invalid_action_never_pays_better_than_a_valid_one(url, steps, penalty):
    with playing(f"{url}/ladder", max_turns=1) as run:
        group = run.play(["?"], [json.dumps({"way": "up", "steps": steps})])
    assert [rollout.rewards["openenv"] for rollout in group] == [[penalty], [steps]]


@real
def test_an_mcp_environment_lists_and_runs_its_tools(url):
    call = json.dumps({"tool_name": "add", "arguments": {"a": 40, "b": 2}})
    with playing(f"{url}/adder", max_turns=2) as run:
        (rollout,) = run.play([call, call])
    assert "Adds two numbers" in rollout.info["prompt"][0]["content"]
    assert "42" in rollout.completion[1]["content"]


@real
def test_an_episode_that_fills_the_context_is_cut_and_keeps_its_rewards(url):
    with playing(f"{url}/door", max_length=50) as run:
        (rollout,) = run.play(["a", "open"])
    assert (rollout.truncated, rollout.rewards) == (True, {"openenv": [-0.1]})


@pytest.fixture
def run(model_folder, url):
    openenv = {"url": f"{url}/door", "size": 8, "eval_size": 3}
    sampling = {"max_completion_length": 6, "num_generations": 4}
    return {"model": model_folder, "rollout": "openenv", "openenv": openenv, **sampling}


@real
def test_a_resumed_run_faces_the_same_tasks_and_none_is_held_out(run, tmp_path):
    seen = []

    def watch(prompts):
        seen.extend(prompt[0]["content"] for prompt in prompts)
        return [0.0] * len(prompts)

    run |= {"reward_funcs": watch}
    gw.evaluate(**run)
    assert len(seen) == 3 * 4
    run |= {"batch_size": 2, "lr_scheduler_type": "constant"}
    whole = gw.train("grpo", max_steps=2, output_dir=tmp_path / "whole", **run)
    for steps in (1, 2):
        parts = gw.train("grpo", max_steps=steps, output_dir=tmp_path / "parts", resume=True, **run)
    assert seen[12:28] == seen[28:]
    assert len(set(seen)) == 3 + 4
    assert parts.metrics[-1]["reward"] == pytest.approx(whole.metrics[-1]["reward"])
    assert whole.metrics[-1]["grad_norm"] > 0


@real
def test_tasks_that_cannot_be_told_apart_are_reported_as_overlapping(run, capsys):
    run["openenv"] |= {"size": 2, "eval_size": 5, "reset": {"doors": 5}}
    assert gw.evaluate(**run)["eval_tasks/overlap_ratio"] == pytest.approx(2 / 5)
    assert "2 of the 5 test tasks" in capsys.readouterr().err


def servers():
    return {c.pid for c in psutil.Process().children(True) if "_serve.py" in " ".join(c.cmdline())}


@real
def test_a_server_that_the_run_starts_ends_with_it_also_after_an_error(run, tmp_path):
    before, during = servers(), set()

    def fail(completions):
        during.update(servers())
        raise ValueError("no score")

    run["openenv"] = {"app": "toy_servers:door", "size": 8}
    with pytest.raises(gw.PluginError, match="no score"):
        gw.train("grpo", max_steps=1, output_dir=tmp_path / "out", reward_funcs=fail, **run)
    assert len(during - before) == 1
    assert servers() == before


@real
@pytest.mark.parametrize(
    ("app", "message"), [("gone:app", "no module"), ("json:app", "at json:app")]
)
def test_an_app_that_does_not_exist_is_an_error(app, message):
    with pytest.raises(gw.OptionError, match=message), running(app=app):
        pass


@real
def test_it_explores_in_another_process(run, tmp_path):
    options = {"mode": "async", "max_steps": 2, "batch_size": 2, "eval_split": "test"}
    run["openenv"]["reset"] = {"doors": 1}
    last = gw.train("grpo", output_dir=tmp_path / "out", **options, **run).metrics[-1]
    assert (last["step"], last["eval_groups/count"]) == (2, 3)
    assert last["rewards/openenv/mean"] < 0
    assert last["eval_tasks/overlap_ratio"] == 1
