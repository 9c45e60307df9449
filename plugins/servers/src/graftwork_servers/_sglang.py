"""Samples from a running SGLang server, and hands it each new version of the policy."""

from collections.abc import Callable, Mapping
from typing import Any

import graftwork as gw
from graftwork_servers._engine import Engine
from graftwork_servers._options import ServerOptions

_ENGINE = Engine(
    sampler="sglang",
    title="SGLang",
    version="1.0",
    usual_url="http://localhost:30000",
    key_variable="SGLANG_API_KEY",
    admin_key_variable="SGLANG_ADMIN_API_KEY",
    admin_routes=("/update_weights_from_disk", "/load_lora_adapter", "/unload_lora_adapter"),
    unserved=("alpha_pattern", "rank_pattern", "use_rslora"),
    takes_layer_pattern=False,
)


class Options(ServerOptions):
    engine = _ENGINE

    url: str | None
    """Required. The server's address, as in http://localhost:30000."""


@gw.hookimpl
def graftwork_sampler(
    options: Options,
    settings: Mapping[str, Any],
    encoder: "gw.Encoder",
    notify: Callable[[str], None],
) -> "gw.Sampler":
    from graftwork_servers._connection import Connection
    from graftwork_servers._sampler import Sampler
    from graftwork_servers._sglang_protocol import SglangServer

    if options.url is None:
        raise gw.OptionError("sglang.url is missing.\nGive the address of an SGLang server.")
    connection = Connection(_ENGINE, options.url, timeout=options.timeout, retries=options.retries)
    return Sampler(_ENGINE, SglangServer(connection, settings, encoder.stop_ids), settings, notify)
