"""Shows a reward function the trainer's state in `evaluate`, which is a run of its own."""

import inspect
from typing import Any

import graftwork as gw


def with_state(reward: Any, state: Any) -> Any:
    is_model = isinstance(reward, gw.Classifier) or hasattr(reward, "state_dict")
    if is_model or not callable(reward) or inspect.isclass(reward):
        return reward

    def call(**arguments: Any) -> Any:
        if "trainer_state" in arguments:
            arguments["trainer_state"] = state
        return reward(**arguments)

    inner = getattr(reward, "func", reward)  # of a functools.partial
    call.__name__ = getattr(inner, "__name__", type(inner).__name__)
    call.__signature__ = inspect.signature(reward)  # type: ignore[attr-defined]
    return call
