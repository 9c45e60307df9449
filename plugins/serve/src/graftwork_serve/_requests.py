"""What an agent may send, and how the rest is refused."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic import model_validator as validator

MAX_DEPTH = 32
MAX_REWARD = 1e9
"""Squares and sums of rewards must stay finite in fp32."""
Message = dict[str, Any]
_JSON: TypeAdapter[Any] = TypeAdapter(Any)


class RefusedError(Exception):
    """Goes to the agent, in OpenAI's error format. The run goes on."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def read_json(text: str | bytes) -> Any:
    """Raises `ValueError` also for deep nesting, lone surrogates, NaN and infinity."""
    try:
        level = [value := _JSON.validate_json(text)]
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(item, float) and not math.isfinite(item) for item in level):
            raise ValueError("Numbers must be finite")
        nests = (i.values() if isinstance(i, dict) else i for i in level if type(i) in (dict, list))
        if not (level := [item for nest in nests for item in nest]):
            return value
    raise ValueError(f"JSON may be nested at most {MAX_DEPTH} deep")


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        match part:
            case {"type": "text", "text": str()}:
                pass
            case _:
                raise ValueError('only parts of the type "text" are supported')
    return "".join(part["text"] for part in content)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _unquoted(value: Any) -> Any:
    """The API quotes a call's arguments, and templates want the object."""
    return read_json(value or "{}") if isinstance(value, str) else value


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        return {name: v for name, v in given.items() if v is not None or name in required}

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(read_json(body))
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))[:200] or None
            unknown = first["type"] == "extra_forbidden"
            problem = "It is not supported; remove it" if unknown else first["msg"]
            message = f"{param or 'The body'}: {problem.removeprefix('Value error, ')}."
            raise RefusedError(400, "invalid_value", message, param) from None
        except ValueError as error:
            raise RefusedError(400, "invalid_json", f"The body: {error}.") from None


class _Function(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_unquoted)]


class _Call(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str = ""
    annotations: list[Any] = Field([], max_length=0)

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        given = {name: value for name, value in self.model_dump().items() if value}
        return given | {"role": role, "content": self.content}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str()}}:
            return tool
    raise ValueError('a tool is {"type": "function", "function": {"name": ...}}')


def _only(*neutral: Any) -> BeforeValidator:
    """For a field that would change the distribution sampled from, or the form of the answer."""

    def check(value: Any) -> Any:
        if value not in neutral:
            allowed = " or ".join(_JSON.dump_json(own).decode() for own in neutral)
            raise ValueError(f"only {allowed} can be honoured; send that, or remove it")
        return value

    return BeforeValidator(check)


class _StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: Annotated[Any, _only(False)] = False


class ChatRequest(_Body):
    messages: list[_Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    model: str = Field("policy", max_length=256)
    tools: list[Annotated[dict[str, Any], BeforeValidator(_tool)]] = Field([], fail_fast=True)
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = Field(
        [], max_length=16, fail_fast=True
    )
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    # The run's own take their place.
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None

    tool_choice: Annotated[Any, _only("auto", "none")] = "auto"
    parallel_tool_calls: Annotated[Any, _only(True)] = True
    frequency_penalty: Annotated[Any, _only(0)] = 0
    presence_penalty: Annotated[Any, _only(0)] = 0
    logit_bias: Annotated[Any, _only({})] = None
    logprobs: Annotated[Any, _only(False)] = False
    response_format: Annotated[Any, _only({"type": "text"})] = None

    # For a provider's books. They change no answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None


def _reward(reward: Any) -> Any:
    for value in reward if isinstance(reward, list) else [reward]:
        if value is not None and not (type(value) in (int, float) and abs(value) <= MAX_REWARD):
            raise ValueError(
                f"give a number between -{MAX_REWARD:g} and {MAX_REWARD:g}, null for no opinion, "
                "or a list with one of those for each completion"
            )
    return reward


class Feedback(_Body):
    task: Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)] = (
        Field(min_length=1, max_length=1024)
    )
    completion_ids: list[Annotated[str, Field(max_length=64)]] = Field(min_length=1, fail_fast=True)
    reward: Annotated[float | list[float | None] | None, BeforeValidator(_reward)]
