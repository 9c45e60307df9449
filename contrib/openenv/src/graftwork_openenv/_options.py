"""The options, which a run spells `openenv.OPTION`."""

import re
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt, le


@attrs.frozen(kw_only=True)
class Options:
    url: str | None = attrs.field(default=None, eq=False)
    """The address of a running server, such as `http://localhost:8000`."""
    app: str | None = None
    """Instead of `url`: a server, as `module:app`, that the run starts on loopback and stops."""
    instructions: str = ""
    """A description of the task, which the model sees before the first observation."""
    observation_fields: tuple[str, ...] = ()
    """The fields of an observation that the model is shown. By default all but `metadata`."""
    reset: dict[str, Any] = attrs.field(factory=dict)
    """Arguments for the environment's `reset`, in addition to the task's `seed`."""
    size: int = attrs.field(default=5000, validator=[ge(1), le(10**6)])
    """The number of tasks in the `train` split. Their seeds depend on the run's `seed`."""
    eval_size: int = attrs.field(default=200, validator=[ge(1), le(10**6)])
    """The number of tasks in the `test` split. They are the same for every `seed`."""
    hold_out: Literal["observation", "seed"] = "observation"
    """`observation` keeps one first observation in ten out of training. `seed` only gives `test`
    other seeds, for games whose tasks start alike and differ in hidden state."""
    max_turns: int = attrs.field(default=10, validator=ge(1))
    """The maximum number of actions in an episode."""
    invalid_action_reward: float | None = None
    """The reward for an invalid action. By default it is the lowest reward that a valid action got
    in the same group, or 0 if that is lower."""
    max_observation_chars: int = attrs.field(default=8000, validator=ge(1))
    """An observation is cut after this many characters."""
    max_sessions: int = attrs.field(default=256, validator=ge(1), eq=False)
    """The maximum number of concurrent episodes per process. The server may allow fewer."""
    timeout: float = attrs.field(default=120.0, validator=gt(0), eq=False)
    """The time limit, in seconds, for the server to start or to answer one request."""

    def __attrs_post_init__(self) -> None:
        if (self.url is None) == (self.app is None):
            raise ValueError("url or app is required. Give exactly one of them")
        if self.url is not None and not re.fullmatch(r"https?://[^/@\s]+[^@\s]*", self.url):
            raise ValueError("url must be like http://localhost:8000, with no user or password")
        if self.app is not None and not re.fullmatch(r"[\w.]+:\w+", self.app):
            raise ValueError("app must be module:name, such as my_env.server.app:app")
        if "seed" in self.reset:
            raise ValueError("reset cannot set seed: each task has its own")
