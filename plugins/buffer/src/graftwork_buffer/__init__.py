"""A durable buffer in SQLite or PostgreSQL."""

from collections.abc import Callable, Mapping
from typing import Any

import graftwork as gw

__all__: list[str] = []


@gw.hookimpl
def graftwork_buffer(
    run: Mapping[str, Any],
    side: str,
    reward_weights: Mapping[str, float],
    settings: Mapping[str, Any],
    encoder: Any,
    notify: Callable[[str], None],
) -> Any:
    # Only now: every run that names a buffer imports this module to check its options.
    from graftwork_buffer._admission import admit
    from graftwork_buffer._store import Store

    return Store(admit(run, side, settings, encoder, reward_weights), notify)
