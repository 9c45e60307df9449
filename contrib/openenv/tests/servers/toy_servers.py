"""Environments on OpenEnv's own server."""

import random
import time
from typing import Literal

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Say(Action):
    text: str


class Move(Action):
    way: Literal["up", "down"]
    steps: int


class Heard(Observation):
    text: str


class Door(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, is_seeded=True, doors=2**31):
        number = seed % doors if is_seeded else random.random()
        return Heard(text=f"Door {number}", metadata={"password": "open"})

    def step(self, action):
        if isinstance(action, Move):
            return Heard(text="Moved", reward=action.steps, done=True)
        if action.text == "raise":
            raise RuntimeError("the hinge broke")
        if action.text == "garble":
            return Heard(text=None)
        if action.text == "hang":
            time.sleep(3)
        if action.text == "open":
            return Heard(text="It opens", reward=1.0, done=True)
        return Heard(text="Shut<|end|>", reward=-len(set(action.text)) / 10)


class Adder(MCPEnvironment):
    state = State()

    def __init__(self):
        mcp = FastMCP("adder")

        @mcp.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(mcp)

    def reset(self, seed=None):
        return Observation(metadata={"task": "Add."})

    def _step_impl(self, action, timeout_s=None):
        raise NotImplementedError


door = create_fastapi_app(Door, Say, Heard, max_concurrent_envs=64)
app = FastAPI()
app.mount("/door", door)
app.mount("/narrow", create_fastapi_app(Door, Say, Heard))
app.mount("/ladder", create_fastapi_app(Door, Move, Heard))
app.mount("/adder", create_fastapi_app(Adder, CallToolAction, CallToolObservation))
