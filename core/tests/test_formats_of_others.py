"""Rows in other tools' formats give the tokens of the same rows written in our shapes."""

import json

import datasets
import pytest
import templates
import tiny

import graftwork as gw

TOKENIZER = tiny.tokenizer(
    templates.TOOLS.replace("{{ m.content }}", "{{ m.thinking }}{{ m.content }}")
)


@pytest.fixture
def inspect(model_folder):
    def inspect(algorithm, rows, **options):
        options = {"model": model_folder, "tokenizer": TOKENIZER, **options}
        return gw.inspect(algorithm, dataset=[rows] if isinstance(rows, dict) else rows, **options)

    return inspect


def sequences(inspection):
    return [row.sequences for _, row in inspection]


def trained(inspection):
    return [
        TOKENIZER.decode([token for token, flag in zip(s.ids, s.trained, strict=True) if flag])
        for _, row in inspection
        for s in row.sequences
    ]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def parts(role, *blocks):
    return {"role": role, "parts": [{"text": b} if isinstance(b, str) else b for b in blocks]}


Q, PLUM, BRICK = user("Fruit?"), assistant("Plum."), assistant("Brick.")
PAIR = {"prompt": [Q], "chosen": [PLUM], "rejected": [BRICK]}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOL = {"name": "dim", "parameters": SCHEMA}
CALL = {"function": {"name": "dim", "arguments": {"n": 3}}}
AGENT = {
    "system": "Be brief.",
    "tools": [TOOL],
    "messages": [
        user("Dim it."),
        assistant("On it.", reasoning_content="Hm.", tool_calls=[CALL]),
        {"role": "tool", "content": '{"ok": 1}'},
        assistant("Done."),
    ],
}
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Fruit?\n\nAssistant:"
LONG_PAIR = {**PAIR, "prompt": [user("Hi"), assistant("Hello"), Q]}

DEMONSTRATIONS = {
    "gemini": (
        {
            "systemInstruction": parts("system", "Be brief."),
            "tools": [
                {
                    "functionDeclarations": [
                        {
                            "name": "dim",
                            "parameters": {
                                "type": "OBJECT",
                                "properties": {"n": {"type": "INTEGER"}},
                            },
                        }
                    ]
                }
            ],
            "contents": [
                parts("user", "Dim ", "it."),
                parts(
                    "model",
                    {"text": "Hm.", "thought": True},
                    "On it.",
                    {"functionCall": {"name": "dim", "args": {"n": 3}}},
                ),
                parts("user", {"functionResponse": {"name": "dim", "response": {"ok": 1}}}),
                parts("model", "Done."),
            ],
        },
        AGENT,
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "tools": [{"name": "dim", "input_schema": SCHEMA}],
            "messages": [
                user("Dim it."),
                assistant(
                    [
                        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                        {"type": "text", "text": "On it."},
                        {"type": "tool_use", "id": "c", "name": "dim", "input": {"n": 3}},
                    ]
                ),
                user([{"type": "tool_result", "tool_use_id": "c", "content": '{"ok": 1}'}]),
                assistant("Done."),
            ],
        },
        AGENT,
    ),
    "bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "Be brief."}],
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "dim", "inputSchema": {"json": SCHEMA}}}]
            },
            "messages": [
                user([{"text": "Dim it."}]),
                assistant(
                    [
                        {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                        {"text": "On it."},
                        {"toolUse": {"toolUseId": "c", "name": "dim", "input": {"n": 3}}},
                    ]
                ),
                user([{"toolResult": {"toolUseId": "c", "content": [{"json": {"ok": 1}}]}}]),
                assistant([{"text": "Done."}]),
            ],
        },
        AGENT,
    ),
    "responses": (
        {
            "instructions": "Be brief.",
            "tools": [{"type": "function", **TOOL}],
            "input": [
                user([{"type": "input_text", "text": "Dim it."}]),
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"type": "message", **assistant("On it.")},
                {"type": "function_call", "call_id": "c", "name": "dim", "arguments": '{"n": 3}'},
                {"type": "function_call_output", "call_id": "c", "output": '{"ok": 1}'},
            ],
            "output": [
                {"type": "message", **assistant([{"type": "output_text", "text": "Done."}])}
            ],
        },
        AGENT,
    ),
    "cohere": (
        {"messages": [{**Q, "role": "User"}, {**PLUM, "role": "Chatbot"}]},
        {"messages": [Q, PLUM]},
    ),
    "vertex text": ({"input_text": "Fruit?", "output_text": "Plum."}, {"messages": [Q, PLUM]}),
    "swift query": (
        {"system": "S", "query": "Fruit?", "response": "Plum.", "history": [["Hi", "Hello"]]},
        {"system": "S", "prompt": LONG_PAIR["prompt"], "completion": [PLUM]},
    ),
    "swift turns": (
        {"conversation": [{"assistant": "Plum.", "human": "Fruit?"}]},
        {"messages": [Q, PLUM]},
    ),
    "dolly": (
        {"instruction": "Fruit?", "context": "It is purple.", "response": "Plum."},
        {"messages": [user("Fruit?\n\nIt is purple."), PLUM]},
    ),
    "self-instruct": (
        {"instruction": "Fruit?", "instances": [{"input": "Purple.", "output": "Plum."}]},
        {"messages": [user("Fruit?\n\nPurple."), PLUM]},
    ),
    "oasst": (
        {
            "text": "Fruit?",
            "role": "prompter",
            "replies": [
                {"text": "Brick.", "role": "assistant", "rank": 2},
                {"text": "Spam.", "role": "assistant", "rank": 0, "deleted": True},
                {"text": "Plum.", "role": "assistant", "rank": 1},
            ],
        },
        {"messages": [Q, PLUM]},
    ),
    "oasst export": (
        {
            "prompt": {
                "text": "Fruit?",
                "role": "prompter",
                "replies": [{"text": "Plum.", "role": "assistant"}],
            }
        },
        {"messages": [Q, PLUM]},
    ),
}
PAIRS = {
    "openai": (
        {
            "input": {"messages": [Q], "tools": [{"type": "function", "function": TOOL}]},
            "preferred_output": [PLUM],
            "non_preferred_output": [BRICK],
        },
        {**PAIR, "tools": [TOOL]},
    ),
    "gemini pair": (
        {
            "system_instruction": {"parts": [{"text": "S"}]},
            "contents": [parts("user", "Fruit?")],
            "completions": [
                {"score": 0, "completion": parts("model", "Brick.")},
                {"score": 1, "completion": parts("model", "Plum.")},
            ],
        },
        {**PAIR, "system": "S"},
    ),
    "bedrock pair": (
        {
            "messages": [
                user([{"text": "Fruit?"}]),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "Brick."}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "Plum."}], "preferenceLabel": "preferred"},
                    ],
                },
            ]
        },
        PAIR,
    ),
    "swift response": (
        {"messages": [*LONG_PAIR["prompt"], PLUM], "rejected_response": "Brick."},
        LONG_PAIR,
    ),
    "swift messages": ({"messages": [Q, PLUM], "rejected_messages": [Q, BRICK]}, PAIR),
    "swift trajectory": (
        {"messages": AGENT["messages"], "rejected_response": [BRICK]},
        {"chosen": AGENT["messages"], "rejected": [user("Dim it."), BRICK]},
    ),
    "swift query pair": (
        {"query": "Fruit?", "response": "Plum.", "rejected_response": "Brick."},
        PAIR,
    ),
    "responses pair": (
        {"messages": [Q], "chosen_response": [PLUM], "rejected_response": [BRICK]},
        PAIR,
    ),
    "hh": ({"chosen": HH + " Plum.", "rejected": HH + " Brick."}, LONG_PAIR),
    "hh with a prompt": ({"prompt": HH, "chosen": " Plum.", "rejected": " Brick."}, LONG_PAIR),
}
CASES = DEMONSTRATIONS | PAIRS


@pytest.mark.parametrize("name", CASES)
def test_a_row_of_another_tool_gives_the_tokens_of_ours(inspect, name):
    algorithm, (theirs, ours) = "dpo" if name in PAIRS else "sft", CASES[name]
    found = inspect(algorithm, theirs)
    assert sequences(found) == sequences(inspect(algorithm, ours))
    assert found.report[0]["unused_columns"].keys() <= {"schemaVersion"}


def test_arrow_adds_nothing_to_another_tools_row(inspect):
    for name in ("gemini", "bedrock", "oasst"):
        # With sorted keys, since older releases of pyarrow sort them.
        theirs, ours = json.loads(json.dumps(CASES[name], sort_keys=True))
        table = datasets.Dataset.from_list([theirs])
        assert sequences(inspect("sft", table)) == sequences(inspect("sft", ours))


def test_a_pair_of_another_tool_serves_every_kind_of_algorithm(inspect):
    for name in ("openai", "swift response", "hh"):
        for algorithm in ("sft", "kto", "grpo"):
            theirs, ours = (sequences(inspect(algorithm, row)) for row in PAIRS[name])
            assert theirs == ours


def test_a_conversation_named_as_chosen_is_not_part_of_the_prompt(inspect):
    row = {"messages": [Q, PLUM], "rejected_response": "Brick."}
    found = inspect("dpo", row, columns="chosen=messages rejected=rejected_response")
    assert sequences(found) == sequences(inspect("dpo", PAIR))
    swapped = inspect("dpo", row, columns="rejected=messages chosen=rejected_response")
    assert trained(swapped) == ["Brick.<|end|>", "Plum.<|end|>"]


def test_columns_beats_a_format(inspect):
    row = {"query": "Fruit?", "response": "Brick.", "fixed": "Plum."}
    assert trained(inspect("sft", row, columns="prompt=query completion=fixed")) == ["Plum.<|end|>"]
    row = {"messages": [Q, PLUM, Q, BRICK], "rejected_response": "No."}
    found = inspect("sft", row, columns="rejected_response=")
    assert trained(found) == ["Plum.<|end|>Brick.<|end|>"]


@pytest.mark.parametrize("options", [{"chat": False}, {"tokenizer": tiny.tokenizer(None)}])
def test_a_transcript_stays_text_where_nothing_is_a_conversation(inspect, options):
    ((chosen, _),) = sequences(inspect("dpo", PAIRS["hh"][0], **options))
    assert TOKENIZER.decode(chosen.ids) == HH + " Plum.</s>"


def test_each_instance_of_a_task_is_a_row(inspect):
    instances = [{"input": "1", "output": "one"}, {"input": "2", "output": "two"}]
    found = inspect("sft", {"instruction": "Spell.", "instances": instances})
    assert trained(found) == ["one<|end|>", "two<|end|>"]
    assert [row.place for _, row in found] == [
        f'the list, row 1, item {n} of "instances"' for n in (1, 2)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "4"}},
        {"prompt": [Q], "reward_model": '{"ground_truth": "4"}'},
        {"messages": [Q], "reference_answer": {"answer": "4"}},
        {"prompt": [Q], "answer": "4", "reward_model": {"ground_truth": "5"}},
    ],
)
def test_a_tasks_ground_truth_is_the_answer_that_rewards_read(inspect, row):
    ((_, task),) = inspect("grpo", {**row, "extra_info": {"index": None}})
    assert (task.columns["answer"], task.columns["extra_info"]) == ("4", {"index": None})


def test_a_row_in_one_of_our_shapes_gains_no_column(inspect):
    row = {"prompt": "q", "completion": "a", "query": "x", "response": "y", "contents": "z"}
    row |= {"reference_answer": "a", "input_text": "i", "output_text": "o"}
    ((_, found),) = inspect("sft", row)
    assert found.columns == row


def test_an_answer_that_only_looks_like_blocks_is_left_alone(inspect):
    answer = json.dumps([{"type": "reasoning", "text": "x"}])
    assert trained(inspect("sft", {"prompt": "q", "completion": answer})) == [answer + "<|end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"contents": [parts("user", {"fileData": {"fileUri": "x"}})]}, 'type "fileData"'),
        ({"contents": [parts("user", {"inline_data": {}}, "What?")]}, 'type "inline_data"'),
        ({"messages": [user([{"image": {"format": "png"}}]), PLUM]}, "has an image, and"),
        ({"input": [Q, {"type": "web_search_call"}]}, 'type "web_search_call"'),
        ({"contents": ["Fruit?"]}, """item 1 of "contents" is 'Fruit"""),
        ({"contents": [parts("user", "q")], "completions": [{"score": 1}] * 2}, "is not a pair"),
        ({"messages": [Q], "rejected_response": "Brick."}, "End it with the chosen one"),
        (
            {"input": {}, "preferred_output": [PLUM], "non_preferred_output": [BRICK]},
            'no "messages',
        ),
    ],
)
def test_what_a_format_has_that_cannot_be_read_is_refused(inspect, row, message):
    with pytest.raises(gw.DataError, match=f"row 1: .*(\n.*)?{message}"):
        inspect("sft", row)


def with_format(convert):
    class Cards:
        @gw.hookimpl
        def graftwork_formats(self):
            return [gw.RowFormat("a card", convert, needs=("query", "response"), unless=("skip",))]

    return {"plugins": [Cards()]}


def test_an_addons_format_comes_before_the_built_in_ones(inspect):
    def backwards(row, use):
        use.note("the card is turned over")
        return {"prompt": row["response"], "completion": row["query"]}

    rows = [{"Query": "a", "response": "b"}, {"query": "c", "response": "d", "skip": True}]
    found = inspect("sft", rows, **with_format(backwards))
    assert trained(found) == ["a<|end|>", "d<|end|>"]
    assert {"read as a card", "the card is turned over"} <= {*found.report[0]["notes"]}


def test_a_format_that_fails_is_named_with_the_row(inspect):
    with pytest.raises(gw.PluginError, match='row 1: the format "a card" raised KeyError'):
        inspect("sft", {"query": "a", "response": "b"}, **with_format(lambda row, use: row["x"]))


@pytest.fixture
def saved(tmp_path):
    """Lines as `evaluate --save_completions` writes them."""

    def line(task, **fields):
        head = {"format_version": 1, "step": None, "task": task, "place": f"a, line {task}"}
        return {**head, "prompt": f"q{task}", "columns": {"answer": "4", "system": "S"}, **fields}

    return [
        line(0, completion="right", reward=1, passed=True, truncated=False),
        line(0, completion="wrong", reward=0, passed=False, truncated=False),
        line(0, completion="cut o", reward=1, passed=True, truncated=True),
        line(0, completion="unscored", reward=None, passed=False, truncated=False),
        line(1, failure="it crashed", passed=False),
    ]


def test_of_saved_completions_only_the_finished_ones_that_passed_are_imitated(inspect, saved):
    found = inspect("sft", saved)
    expected = inspect("sft", {"system": "S", "prompt": "q0", "completion": "right"})
    assert sequences(found) == sequences(expected)
    assert {reason: own["count"] for reason, own in found.report[0]["dropped"].items()} == {
        "the completion did not pass": 1,
        "the completion was cut off": 1,
        "the completion has no score": 1,
        "the task failed, so there is no completion": 1,
    }
    assert len(sequences(inspect("sft", saved, columns="passed="))) == 3


def test_saved_completions_are_labelled_by_whether_they_passed(inspect, saved):
    found = inspect("kto", saved)
    assert trained(found) == ["right<|end|>", "wrong<|end|>"]
    assert [row.columns["label"] for _, row in found] == [True, False]


def test_saved_completions_give_an_online_run_each_task_once(inspect, saved):
    tasks = [dict(row.columns) for _, row in inspect("grpo", saved)]
    assert tasks == [{"prompt": f"q{n}", "answer": "4", "system": "S"} for n in (0, 1)]


def test_what_evaluate_really_saves_is_recognised(inspect, model_folder, tmp_path):
    def always(completions):
        return [1.0] * len(completions)

    path, sampling = tmp_path / "saved.jsonl", {"max_completion_length": 2, "temperature": 0}
    rows = [{"prompt": "q", "answer": "4"}]
    gw.evaluate(
        model=model_folder, dataset=rows, reward_funcs=always, save_completions=path, **sampling
    )
    assert json.loads(path.read_text())["truncated"]
    with pytest.raises(gw.DataError, match="1 dropped: the completion was cut off"):
        inspect("sft", path)
