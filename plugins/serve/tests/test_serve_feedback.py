"""How episodes become groups, and how the agent is paced."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import until

import graftwork as gw
import graftwork_serve as serve


def refusal(call, *args):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*args)
    return caught.value.status_code, caught.value.code


def waiting(served):
    return len(serve._SERVERS[id(served.options)].exchange._waiting)


def test_episodes_are_grouped_by_task_in_the_order_that_groups_fill(endpoint):
    served = endpoint(num_generations=2, slots=2)
    served.will_say(*"wxyz")
    response = served.ask(n=4)
    missing = [
        served.reward(task, [f"{response.id}:{index}"], index)["missing"]
        for index, task in enumerate(["a", 7, 7, "a"])
    ]
    assert missing == [1, 1, 0, 0]
    groups = [
        [(r.completion[0]["content"], r.rewards["feedback"]) for r in slot.result()]
        for slot in served.slots
    ]
    assert groups == [[("x", 1), ("y", 2)], [("w", 0), ("z", 3)]]


def test_bad_feedback_is_refused_and_changes_nothing(endpoint):
    served = endpoint(num_generations=2)
    one, two, several = served.ask().id, served.ask().id, served.ask(n=2).id
    assert refusal(served.reward, "t", [one, "chatcmpl-x"], 1) == (404, "unknown_completion")
    for ids, reward in [
        ([one, one + ":0"], 1),
        ([several], 1),
        ([], 1),
        ([one], [1, 2]),
        ([one], "1"),
        ([one], True),
        ([one], 1e300),
    ]:
        assert refusal(served.reward, "t", ids, reward) == (400, "invalid_value")
    assert served.reward("t", [one], 1) == {"missing": 1}
    assert refusal(served.reward, "t", [two, one], 1) == (409, "already_rewarded")
    assert served.reward("t", [two], None) == {"missing": 0}
    assert refusal(served.reward, "t", [two], 1) == (409, "already_rewarded")
    assert [rollout.rewards["feedback"] for rollout in served.slots[0].result()] == [1, None]


def test_completions_without_feedback_or_a_group_expire_and_are_counted(endpoint, capsys):
    served = endpoint(num_generations=2, max_pending=3)
    served.reward("t", [served.ask().id, served.ask().id], 9)
    ids = [served.ask().id for _ in range(4)]
    assert refusal(served.reward, "t", ids[:1], 1) == (410, "completion_expired")
    assert served.reward("t", [ids[1]], 1) == {"missing": 1}
    served.reward("t", [ids[2]], 2)
    assert [rollout.rewards["feedback"] for rollout in served.slots[0].result()] == [1, 2]
    assert served.logged == {"serve/expired": 3, "serve/pending": 1}
    assert capsys.readouterr().err.count("expire untrained") == 1


def test_calls_wait_until_the_finished_groups_have_been_taken(endpoint):
    served = endpoint()
    first, second = served.ask().id, served.ask().id
    served.reward("a", [first], 1)
    served.slots[0].result()
    served.reward("b", [second], 1)
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(served.ask)
        until(lambda: waiting(served))
        assert served.open_slot().result()[0].info["task"] == "b"
        assert len(served.contexts) == 2
        served.open_slot()
        assert third.result().choices[0].message.content == "ok"


def test_a_call_that_was_given_up_is_not_sampled(endpoint):
    served = endpoint(slots=0)
    with pytest.raises(openai.APITimeoutError):
        served.ask(timeout=0.2)
    until(lambda: not waiting(served))
    served.open_slot()
    served.ask()
    assert len(served.contexts) == 1


def test_waiting_calls_are_limited_and_told_when_the_run_ends(endpoint):
    served = endpoint(slots=0, max_pending=1)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(served.ask)
        until(lambda: waiting(served))
        second = refusal(served.ask)
        serve.graftwork_teardown(served.options)
        assert (refusal(first.result), second) == ((410, "run_ended"), (429, "too_many_waiting"))
    assert not served.is_served()


def test_a_samplers_failure_reaches_the_run_and_then_the_agent(endpoint):
    async def fail(context_ids, *, max_tokens):
        raise gw.TrainingError("out of memory")

    served = endpoint()
    served.sample = fail
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(served.ask)
        with pytest.raises(gw.TrainingError, match="out of memory"):
            served.slots[0].result()
        serve.graftwork_teardown(served.options)
        assert refusal(call.result) == (410, "run_ended")
