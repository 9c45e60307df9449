"""Samples from a running vLLM server, and hands it each new version of the policy."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs
from attrs.validators import ge, gt, le

import graftwork as gw

__all__ = ["Options", "graftwork_sampler"]


def _is_address(_: Any, __: Any, url: str | None) -> None:
    if url is None:
        return
    parts = urlsplit(url)
    if "@" in url or parts.query or parts.fragment:
        raise ValueError(
            "url is written to run.json, so it cannot hold a password or a query. "
            "Put the key in the environment variable VLLM_API_KEY"
        )
    is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    if not is_http or not url.isprintable():
        raise ValueError("url must be an address such as http://localhost:8000")


@attrs.frozen(kw_only=True)
class Options:
    url: str | None = attrs.field(default=None, validator=_is_address)
    """Required. The server's address, as in http://localhost:8000."""
    timeout: float = attrs.field(default=600, validator=gt(0))
    """How many seconds to wait for one completion, or for weights to load."""
    retries: int = attrs.field(default=8, validator=[ge(0), le(1000)])
    """How often to repeat a request that may yet succeed. The pauses double from 0.25 to 30 s."""


@gw.hookimpl
def graftwork_sampler(
    options: Options,
    settings: Mapping[str, Any],
    encoder: "gw.Encoder",
    notify: Callable[[str], None],
) -> "gw.Sampler":
    from graftwork_vllm.connection import Connection
    from graftwork_vllm.sampler import Sampler
    from graftwork_vllm.server import Server

    if options.url is None:
        raise gw.OptionError("vllm.url is missing.\nGive the address of a running vLLM server.")
    connection = Connection(options.url, timeout=options.timeout, retries=options.retries)
    return Sampler(Server(connection, settings, encoder.stop_ids), settings, notify)
