"""Messages and tools as Anthropic, Bedrock, Gemini and OpenAI's Responses API write them.

They put calls, results and reasoning in a list of blocks. Chat templates expect each in a field or
a message of its own.
"""

from collections.abc import Mapping
from typing import Any

import graftwork as gw
from graftwork.builtin.formats.values import as_structure, object_at, objects_at

Message = dict[str, Any]

_CALLS = ("toolUse", "functionCall", "function_call")
_RESULTS = ("toolResult", "functionResponse", "function_response")
_ITEMS = ("function_call", "function_call_output", "reasoning")
_ITEM_KEYS = {
    *("type", "id", "status", "call_id", "name", "arguments", "output"),
    *("content", "summary", "encrypted_content"),
}
_TYPED_BLOCKS = ("tool_use", "tool_result", "thinking")
_SPEAKERS = ("system", "developer", "user", "assistant", "model")
_OTHER_SPELLINGS = {"chatbot": "assistant", "prompter": "user"}


def speaker(message: Any) -> str:
    """A message's role as it is spelt, in lower case."""
    if not isinstance(message, Mapping):
        return ""
    return str(message.get("role") or message.get("from") or "").strip().lower()


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _unreadable(block: Mapping[str, Any], where: str) -> gw.DataError:
    name = block.get("type") or next((k for k in block if block[k] is not None), "empty")
    return gw.DataError(
        f'{where} has a part of type "{name}", but only text, reasoning and function calls can be '
        "trained on.\nRemove the part or the row."
    )


def _is_image(block: Mapping[str, Any]) -> bool:
    file = _first(block, "inlineData", "inline_data", "fileData", "file_data")
    mime_type = _first(file, "mimeType", "mime_type") if isinstance(file, Mapping) else None
    return "image" in str(block.get("type") or mime_type) or block.get("image") is not None


def _as_part(block: Mapping[str, Any], where: str) -> Message:
    """An image is left for the run's processor to read."""
    if _is_image(block):
        return {**block, "type": "image"}
    if not isinstance(block.get("text"), str):
        raise _unreadable(block, where)
    return {**block, "type": block.get("type") or "text"}  # with any mask it has


def text_of(value: Any, where: str) -> str:
    """Of text, of text blocks, or of a message that holds either."""
    if isinstance(value, Mapping) and (inner := _first(value, "parts", "content")) is not None:
        value = inner
    if isinstance(value, str):
        return value
    blocks = objects_at(value, where)
    for block in blocks:
        if not isinstance(block.get("text"), str):
            raise _unreadable(block, where)
    return "".join(block["text"] for block in blocks)


def is_foreign(message: Any) -> bool:
    """Whether `to_messages` would convert it."""
    if not isinstance(message, Mapping):
        return False
    role, content = speaker(message), message.get("content")
    if not role:
        return message.get("type") in _ITEMS
    if role in _OTHER_SPELLINGS:
        return True
    if content is None:
        return role in (*_SPEAKERS, "tool", "function") and message.get("parts") is not None
    return (
        isinstance(content, list | tuple)
        and role in _SPEAKERS
        and any(isinstance(b, Mapping) and b.get("type") in (None, *_TYPED_BLOCKS) for b in content)
    )


def to_messages(given: Any, field: str, use: gw.RowUse) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(objects_at(given, f'"{field}"'), 1):
        where = f'message {number} of "{field}"'
        if not speaker(item) and item.get("type") not in (None, "message"):
            others = {key: value for key, value in item.items() if key not in _ITEM_KEYS}
            made = [_from_item(item, where, use) | others]  # such as a weight
        else:
            made = _from_blocks(item, where, use) if is_foreign(item) else [dict(item)]
            if made[-1].get("type") == "message":
                made[-1] = {k: v for k, v in made[-1].items() if k not in ("type", "id", "status")}
        # In the Responses API, reasoning, text and calls are separate items of one turn.
        last = messages[-1] if messages else {}
        follows_reasoning = last.keys() == {"role", "reasoning_content"}
        is_call = item.get("type") == "function_call" and made[0].keys() == {"role", "tool_calls"}
        if is_call and speaker(last) == "assistant":
            last["tool_calls"] = [*(last.get("tool_calls") or ()), *made[0]["tool_calls"]]
        elif follows_reasoning and speaker(made[0]) == "assistant":
            earlier = last["reasoning_content"]
            last |= made[0] | {"reasoning_content": earlier + made[0].get("reasoning_content", "")}
            messages += made[1:]
        else:
            messages += made
    return messages


def _from_item(item: Mapping[str, Any], where: str, use: gw.RowUse) -> Message:
    """An item of the Responses API that is not a message."""
    if item["type"] == "function_call":
        return {"role": "assistant", "tool_calls": [_call(item, "call_id", "arguments")]}
    if item["type"] == "function_call_output":
        return _result(item.get("call_id"), None, item.get("output"), where)
    if item["type"] != "reasoning":
        raise _unreadable(item, where)
    if not item.get("content"):
        use.note("reasoning is only summarised or encrypted, so it is left out")
    return {"role": "assistant", "reasoning_content": text_of(item.get("content") or "", where)}


def _from_blocks(given: Mapping[str, Any], where: str, use: gw.RowUse) -> list[Message]:
    """The tool results in a message, and then the message itself if it holds anything else."""
    role = _OTHER_SPELLINGS.get(speaker(given), speaker(given))
    rest = {key: value for key, value in given.items() if key not in ("parts", "content", "from")}
    blocks = _first(given, "content", "parts")
    if not isinstance(blocks, list | tuple | Mapping):
        return [{**rest, "role": role, "content": blocks}]
    texts, reasoning, calls, results = [], "", [], []
    for block in objects_at(blocks, where):
        if block.get("type") == "tool_use":
            calls.append(_call(block, "id", "input"))
        elif (call := _first(block, *_CALLS)) is not None:
            call = object_at(call, f"a call in {where}")
            calls.append(_call(call, "toolUseId" if "toolUseId" in call else "id", "args", "input"))
        elif block.get("type") == "tool_result":
            results.append(_result(block.get("tool_use_id"), None, block.get("content"), where))
        elif (result := _first(block, *_RESULTS)) is not None:
            result = object_at(result, f"a result in {where}")
            if result.get("parts"):
                raise _unreadable(objects_at(result["parts"], where)[0], where)
            output = _first(result, "response", "content")
            results.append(
                _result(_first(result, "toolUseId", "id"), result.get("name"), output, where)
            )
        elif block.get("type") == "thinking":
            reasoning += text_of(_first(block, "thinking", "text") or "", where)
        elif (thought := block.get("reasoningContent")) is not None:
            thought = object_at(thought, f"the reasoning in {where}")
            reasoning += text_of(thought.get("reasoningText") or thought, where)
        elif block.get("thought"):
            reasoning += text_of(block, where)
        else:
            texts.append(_as_part(block, where))
        if block.get("is_error") or (block.get("toolResult") or {}).get("status") == "error":
            use.note("a tool result is marked as an error, and only its text is used")
    if results and not (texts or reasoning or calls):
        return results
    is_plain = all(text.keys() == {"type", "text"} and text["type"] == "text" for text in texts)
    message = {**rest, "role": role, "content": text_of(texts, where) if is_plain else texts}
    if calls:
        message["tool_calls"] = [*(rest.get("tool_calls") or ()), *calls]
    if reasoning:
        message["reasoning_content"] = reasoning
    return [*results, message]


def _call(call: Mapping[str, Any], id_key: str, *argument_keys: str) -> Message:
    function = {"name": call.get("name"), "arguments": _first(call, *argument_keys) or {}}
    return {"id": call.get(id_key), "type": "function", "function": function}


def _result(call_id: Any, name: Any, output: Any, where: str) -> Message:
    if isinstance(output, list | tuple):
        blocks = objects_at(output, f"a result in {where}")
        if any(map(_is_image, blocks)):
            output = [_as_part(block, where) for block in blocks]
        else:
            is_json = len(blocks) == 1 and blocks[0].get("json") is not None
            output = blocks[0]["json"] if is_json else text_of(blocks, where)
    labels = {key: value for key, value in (("tool_call_id", call_id), ("name", name)) if value}
    return {"role": "tool", **labels, "content": "" if output is None else output}


def to_tools(given: Any) -> list[Any]:
    """Function schemas with "name", "description" and "parameters"."""
    tools: list[Any] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        tool = object_at(as_structure(item), 'a tool of "tools"')
        if declarations := _first(tool, "functionDeclarations", "function_declarations"):
            if others := {k for k, v in tool.items() if v is not None and v is not declarations}:
                raise gw.DataError(
                    f'"tools" has "{min(others)}", which is not a function tool.\nRemove it.'
                )
            tools += map(_schema, objects_at(declarations, 'the functions of "tools"'))
        elif tool.get("function") is None:
            tools.append(_schema(object_at(tool.get("toolSpec") or tool, 'a tool of "tools"')))
        else:
            tools.append(tool)
    return tools


def has_foreign_tools(tools: Any) -> bool:
    keys = ("functionDeclarations", "function_declarations", "toolSpec", "input_schema")
    return isinstance(tools, list | tuple) and any(
        isinstance(tool, Mapping) and _first(tool, *keys) is not None for tool in tools
    )


def _schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    keys = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
    schema = {key: value for key, value in tool.items() if key not in (*keys, "type")}
    if (parameters := _first(tool, *keys)) is not None:
        if isinstance(parameters, Mapping) and parameters.keys() == {"json"}:  # Bedrock's wrapper
            parameters = object_at(as_structure(parameters["json"]), "a tool's schema")
        schema["parameters"] = _with_lower_case_types(parameters)
    return schema


def _with_lower_case_types(schema: Any) -> Any:
    """Gemini writes "OBJECT" where JSON Schema, and so every template, has "object"."""
    if isinstance(schema, list):
        return list(map(_with_lower_case_types, schema))
    if not isinstance(schema, Mapping):
        return schema
    lowered = dict(schema)
    if isinstance(schema.get("type"), str):
        lowered["type"] = schema["type"].lower()
    for key in schema.keys() & {"items", "anyOf"}:
        lowered[key] = _with_lower_case_types(schema[key])
    if isinstance(fields := schema.get("properties"), Mapping):
        lowered["properties"] = {k: _with_lower_case_types(v) for k, v in fields.items()}
    return lowered
