"""The fine-tuning formats of other tools, each turned into one of Graftwork's row shapes."""

import re
from collections.abc import Mapping
from typing import Any

import graftwork as gw
from graftwork.builtin.formats.messages import (
    Message,
    has_foreign_tools,
    is_foreign,
    speaker,
    text_of,
    to_messages,
    to_tools,
)
from graftwork.builtin.formats.values import as_structure, object_at, objects_at

Columns = dict[str, Any]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_TOKENISED = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")
_PROMPTS = ("prompt", "instruction", *_CONVERSATIONS, "chosen", *_TOKENISED)
_ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "target")
_SIDES = ("chosen", "rejected")
_NAMED_SIDES = ("chosen_response", "rejected_response")
_SWIFT_REJECTED = ("rejected_messages", "rejected_response")
_WITH_MESSAGES = (*_CONVERSATIONS, "prompt", "completion", *_SIDES)
_PROMPT_ROLES = ("system", "developer", "user", "human")
_ANSWER_ROLES = ("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call")
_HH_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def _openai_preference(row: Columns, use: gw.RowUse) -> Columns:
    request = as_structure(row["input"])
    if not isinstance(request, Mapping) or "role" in request:
        request = {"messages": request}
    for key in request.keys() - {"messages", "tools", "parallel_tool_calls"}:
        use.note(f'"input.{key}" is not used')
    if not request.get("messages"):
        raise gw.DataError('"input" has no "messages".\nGive the conversation up to the answer.')
    return {
        "prompt": request["messages"],
        "chosen": row["preferred_output"],
        "rejected": row["non_preferred_output"],
        **({"tools": request["tools"]} if request.get("tools") else {}),
    }


def _openai_responses(row: Columns, use: gw.RowUse) -> Columns | None:
    items, output = as_structure(row["input"]), as_structure(row.get("output", []))
    if not isinstance(items, list | tuple) or not any(map(speaker, items)):
        return None
    if not (isinstance(output, list | tuple) and all(isinstance(o, Mapping) for o in output)):
        output = [output if speaker(output) else {"role": "assistant", "content": row["output"]}]
    made: Columns = {"messages": to_messages([*items, *output], "input", use)}
    if row.get("instructions"):
        made["system"] = row["instructions"]
    if row.get("tools"):
        made["tools"] = to_tools(as_structure(row["tools"]))
    return made


def _gemini(row: Columns, use: gw.RowUse) -> Columns | None:
    contents = as_structure(row["contents"])
    if not isinstance(contents, list | tuple | Mapping):
        return None

    def messages(value: Any, field: str, role: str) -> list[Message]:
        turns = [{**t, "role": t.get("role") or role} for t in objects_at(value, f'"{field}"')]
        return to_messages(turns, field, use)

    made: Columns = {"messages": messages(contents, "contents", "user")}
    if system := row.get("systeminstruction") or row.get("system_instruction"):
        made["system"] = text_of(as_structure(system), "the system instruction")
    if row.get("completions"):
        scored = objects_at(as_structure(row["completions"]), '"completions"')
        made["prompt"] = made.pop("messages")
        for side, one in _sides(scored, "score", "1", "0", '"completions"').items():
            made[side] = messages(one.get("completion"), "completions", "model")
    return made


def _sides(given: list[Mapping[str, Any]], key: str, good: str, bad: str, where: str) -> Columns:
    marks = [str(one.get(key)).removesuffix(".0") for one in given]
    if marks not in ([good, bad], [bad, good]):
        raise gw.DataError(
            f'{where} is not a pair.\nGive two, one with the "{key}" {good} and one with {bad}.'
        )
    return {"chosen": given[marks.index(good)], "rejected": given[marks.index(bad)]}


def _bedrock_preference(row: Columns, use: gw.RowUse) -> Columns | None:
    messages = row["messages"]
    last = messages[-1] if isinstance(messages, list | tuple) and messages else None
    if not isinstance(last, Mapping) or not last.get("candidates"):
        return None
    given = objects_at(last["candidates"], '"candidates"')
    sides = _sides(given, "preferenceLabel", "preferred", "non-preferred", '"candidates"')
    answers = {s: [{"role": "assistant", "content": c.get("content")}] for s, c in sides.items()}
    return {"prompt": messages[:-1], **answers}


def _bedrock_tools(row: Columns, use: gw.RowUse) -> Columns | None:
    config = object_at(as_structure(row["toolconfig"]), '"toolConfig"')
    return {"tools": config["tools"]} if config.get("tools") else None


def _swift_turns(row: Columns, use: gw.RowUse) -> Columns | None:
    turns = as_structure(row["conversation"])
    first = turns[0] if isinstance(turns, list | tuple) and turns else None
    if not isinstance(first, Mapping) or "human" not in first:
        return None
    messages = [
        {"role": role, "content": turn[role]}
        for turn in objects_at(turns, '"conversation"')
        for role in sorted(turn, key=lambda role: (role != "system", role != "human"))
        if turn[role] is not None
    ]
    return {"conversation": messages}


def _swift_query(row: Columns, use: gw.RowUse) -> Columns:
    if "rejected_response" not in row:
        return {"instruction": row["query"], "output": row["response"]}
    sides = {"chosen": row["response"], "rejected": row["rejected_response"]}
    return {"instruction": row["query"], **sides}


def _named_sides(row: Columns, use: gw.RowUse) -> Columns:
    return {"chosen": row["chosen_response"], "rejected": row["rejected_response"]}


def _swift_preference(row: Columns, use: gw.RowUse) -> Columns | None:
    others = [name for name in _SWIFT_REJECTED if row.get(name)]
    if not others:
        return None
    if len(others) > 1:
        raise gw.DataError('the row has "rejected_messages" and "rejected_response".\nRemove one.')
    if not _is_whole(as_structure(row["messages"])):
        raise gw.DataError(
            f'the row has "{others[0]}", but "messages" is not a conversation that ends with an '
            "answer.\nEnd it with the chosen one."
        )
    sides = {"chosen": row["messages"], "rejected": row[others[0]]}
    return {"messages": row["messages"], **(_complete_pair(sides, use) or sides)}


def _is_whole(value: Any) -> bool:
    """Whether it is a conversation from its question to its answer."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return speaker(value[0]) in _PROMPT_ROLES and speaker(value[-1]) in _ANSWER_ROLES


def _complete_pair(row: Columns, use: gw.RowUse) -> Columns | None:
    """One side is a whole conversation, and the other only what replaces its answer."""
    sides = {name: as_structure(row[name]) for name in _SIDES}
    for whole, other in (("chosen", "rejected"), ("rejected", "chosen")):
        if not _is_whole(sides[whole]):
            continue
        answer = sides[other] if isinstance(sides[other], list | tuple) else [sides[other]]
        if not answer or not speaker(answer[0]):
            answer = [{"role": "assistant", "content": row[other]}]
        if speaker(answer[0]) in _ANSWER_ROLES:
            prompt = list(sides[whole])
            # Text replaces the last turn. Messages replace every turn after the question.
            is_text = answer[0].get("content") is row[other]
            while speaker(prompt[-1]) not in _PROMPT_ROLES:
                if is_text and speaker(prompt[-1]) not in _ANSWER_ROLES:
                    break
                prompt.pop()
            return row | {other: [*prompt, *answer]}
    return None


def _oasst_tree(row: Columns, use: gw.RowUse) -> Columns | None:
    """The conversation that follows the best-ranked reply at each turn."""
    node = row if "replies" in row else row["prompt"]
    if not isinstance(node, Mapping) or speaker(node) != "prompter":
        return None

    def order(reply: Mapping[str, Any]) -> tuple[bool, float]:
        is_dead_end = speaker(reply) == "prompter" and not reply.get("replies")
        rank = reply.get("rank")
        return is_dead_end, rank if isinstance(rank, int | float) else float("inf")

    messages = []
    while node is not None:
        role = "user" if speaker(node) == "prompter" else speaker(node)
        messages.append({"role": role, "content": node.get("text")})
        replies = objects_at(as_structure(node.get("replies") or []), '"replies"')
        kept = [r for r in replies if not r.get("deleted") and r.get("review_result") is not False]
        node = min(kept, key=order, default=None)
        if len(replies) > (node is not None):
            use.note("of several replies, only the best-ranked is followed")
    if len(messages) == 1 and not use.tasks:
        raise gw.DropRow("the question has no reply")
    return {"messages": messages}


def _dolly(row: Columns, use: gw.RowUse) -> Columns | None:
    return None if use.tasks else {"instruction": row["instruction"], "output": row["response"]}


def _self_instruct(row: Columns, use: gw.RowUse) -> Columns | None:
    instances = as_structure(row["instances"])
    if not isinstance(instances, list | tuple) or len(instances) != 1:
        return None
    instance = object_at(instances[0], "the instance")
    for key in instance.keys() - {"input", "output"}:
        use.note(f'the "{key}" of an instance is not used')
    return {"instruction": row["instruction"], **{k: instance.get(k) for k in ("input", "output")}}


def _vertex_text(row: Columns, use: gw.RowUse) -> Columns:
    return {"prompt": row["input_text"], "completion": row["output_text"]}


def _as_answer(value: Any, use: gw.RowUse) -> Columns | None:
    if isinstance(value, Mapping) and len(value) == 1:  # as in {"target": ["Paris"]}
        (value,) = value.values()
    return {"answer": value} if use.rewards and value is not None else None


def _verl(row: Columns, use: gw.RowUse) -> Columns | None:
    grading = as_structure(row["reward_model"])
    return _as_answer(grading.get("ground_truth"), use) if isinstance(grading, Mapping) else None


def _reinforcement(row: Columns, use: gw.RowUse) -> Columns | None:
    return _as_answer(row["reference_answer"], use)


def _content_blocks(row: Columns, use: gw.RowUse) -> Columns | None:
    made: Columns = {}
    for name in row.keys() & _WITH_MESSAGES:
        messages = as_structure(row[name])
        is_list = isinstance(messages, list | tuple)
        if any(map(is_foreign, messages if is_list else [messages])):
            if is_list and not any(map(speaker, messages)):  # an answer that is JSON
                continue
            made[name] = to_messages(messages, name, use)
    system = row.get("system")
    if isinstance(system, list | tuple) and not any(map(speaker, system)):
        made["system"] = text_of(system, '"system"')
    if has_foreign_tools(tools := as_structure(row.get("tools"))):
        made["tools"] = to_tools(tools)
    return row | made if made else None


def _transcript(text: Any) -> list[Message] | None:
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return None
    _, *pieces = _HH_TURN.split("\n\n" + text.lstrip())
    messages: list[Message] = []
    for name, said in zip(pieces[::2], pieces[1::2], strict=True):
        role = "user" if name == "Human" else "assistant"
        if messages and messages[-1]["role"] == role:  # many templates need turns to alternate
            messages[-1]["content"] += f"\n\n{said}"
        else:
            messages.append({"role": role, "content": said})
    return messages if len(messages) > 1 else None


def _hh_rlhf(row: Columns, use: gw.RowUse) -> Columns | None:
    if not use.chat:
        return None
    prompt = _transcript(row.get("prompt"))
    sides = {name: _transcript(row.get(name)) for name in _SIDES}
    made: Columns = sides if all(sides.values()) else {}
    if prompt and prompt[-1]["role"] == "assistant" and not prompt[-1]["content"].strip():
        answers = {name: text.removeprefix(" ") for name, text in row.items() if type(text) is str}
        made = answers | made | {"prompt": prompt[:-1]}
    return row | made if made else None


FORMATS = (
    gw.RowFormat(
        "an OpenAI preference row",
        _openai_preference,
        ("input", "preferred_output", "non_preferred_output"),
        unless=("chosen",),
    ),
    gw.RowFormat(
        "Responses API items",
        _openai_responses,
        ("input",),
        may_have=("output", "instructions", "tools"),
        unless=(*_PROMPTS, "completion"),
    ),
    gw.RowFormat(
        "Gemini contents",
        _gemini,
        ("contents",),
        may_have=("systeminstruction", "system_instruction", "completions"),
        unless=(*_CONVERSATIONS, "completion", "chosen"),
    ),
    gw.RowFormat("a Vertex text row", _vertex_text, ("input_text", "output_text"), unless=_PROMPTS),
    gw.RowFormat(
        "a Bedrock preference row", _bedrock_preference, ("messages",), unless=("chosen",)
    ),
    gw.RowFormat("Bedrock tools", _bedrock_tools, ("toolconfig",), unless=("tools",)),
    gw.RowFormat("ms-swift turns", _swift_turns, ("conversation",)),
    gw.RowFormat(
        "an ms-swift query",
        _swift_query,
        ("query", "response"),
        may_have=("rejected_response",),
        unless=_PROMPTS,
    ),
    gw.RowFormat("a pair of responses", _named_sides, _NAMED_SIDES, unless=("chosen",)),
    gw.RowFormat(
        "an ms-swift preference row",
        _swift_preference,
        ("messages",),
        may_have=_SWIFT_REJECTED,
        unless=_SIDES,
    ),
    gw.RowFormat(
        "an OASST tree", _oasst_tree, ("text", "replies"), may_have=("role",), unless=_PROMPTS
    ),
    gw.RowFormat("an OASST tree", _oasst_tree, ("prompt",), unless=_CONVERSATIONS),
    gw.RowFormat(
        "a Dolly row",
        _dolly,
        ("instruction", "response"),
        unless=("output", "completion", "chosen", "prompt", *_CONVERSATIONS),
    ),
    gw.RowFormat(
        "a self-instruct task",
        _self_instruct,
        ("instruction", "instances"),
        unless=("input", "output", "completion", "prompt"),
        splits="instances",
    ),
    gw.RowFormat("a verl task", _verl, ("reward_model",), unless=("answer",)),
    gw.RowFormat("a reinforcement task", _reinforcement, ("reference_answer",), unless=_ANSWERS),
    gw.RowFormat(
        "another API's messages", _content_blocks, may_have=(*_WITH_MESSAGES, "system", "tools")
    ),
    gw.RowFormat("a conversation and one more answer", _complete_pair, _SIDES),
    gw.RowFormat("an hh-rlhf transcript", _hh_rlhf, may_have=("prompt", "completion", *_SIDES)),
)
