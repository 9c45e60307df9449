"""Samples from a running vLLM server, and hands it each new version of the policy."""

from collections.abc import Callable, Mapping
from typing import Any

import graftwork as gw
from graftwork_servers._engine import Engine
from graftwork_servers._options import ServerOptions

_ENGINE = Engine(
    sampler="vllm",
    title="vLLM",
    version="0.32",
    usual_url="http://localhost:8000",
    key_variable="VLLM_API_KEY",
)


class Options(ServerOptions):
    engine = _ENGINE

    url: str | None
    """Required. The server's address, as in http://localhost:8000."""


@gw.hookimpl
def graftwork_sampler(
    options: Options,
    settings: Mapping[str, Any],
    encoder: "gw.Encoder",
    notify: Callable[[str], None],
) -> "gw.Sampler":
    from graftwork_servers._connection import Connection
    from graftwork_servers._sampler import Sampler
    from graftwork_servers._vllm_protocol import VllmServer

    if options.url is None:
        raise gw.OptionError("vllm.url is missing.\nGive the address of a running vLLM server.")
    connection = Connection(_ENGINE, options.url, timeout=options.timeout, retries=options.retries)
    return Sampler(_ENGINE, VllmServer(connection, settings, encoder.stop_ids), settings, notify)
