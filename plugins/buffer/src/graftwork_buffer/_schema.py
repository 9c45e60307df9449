"""The keys of a line of an export."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, FiniteFloat


class _Strict(pydantic.BaseModel, extra="forbid"):
    pass


class RecordedTurn(_Strict):
    policy_version: int | None = None
    finish_reason: Literal["stop", "length"]
    shared: int
    """How much of the prompt, or of the turn before, its context begins with."""
    context_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float | None]
    full_logprobs: list[float | None] | None = None


class Original(_Strict):
    text: str
    """A digest of the completion."""
    prompt: str
    """A digest of the prompt in its info."""
    total: float | None = None
    named: dict[str, float | None]
    parts: list[float | None]
    turns: list[RecordedTurn]


class Recorded(_Strict):
    sampling: dict[str, Any]
    row: str
    """A digest of the prompt and the columns."""
    stand_in: dict[str, Any] | None = None
    """If the line's prompt is a rollout's own: the row's, as a column, if it has one."""
    index: int
    is_chat: bool
    prompt_ids: list[int]
    originals: dict[str, Original]


class GivenRollout(_Strict):
    id: str | None = None
    completion: Any
    reward: FiniteFloat | None = None
    rewards: dict[str, FiniteFloat | None] = {}
    turn_rewards: list[FiniteFloat | None] | None = None
    info: dict[str, Any] = {}


class Line(_Strict):
    format_version: int
    task: Annotated[int, Field(ge=0, lt=2**63)]
    prompt: Any = None
    rollouts: list[GivenRollout]
    failure: str | None = None
    place: str = ""
    columns: dict[str, Any] = {}
    checksum: str
    recorded: Recorded
