"""Who may call, and how much they may send."""

import hmac
import re

from starlette.requests import Request

from graftwork_serve._options import TOKEN, is_loopback
from graftwork_serve._requests import RefusedError

MAX_BYTES = 4 * 2**20


def admit(request: Request, token: str) -> None:
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Header values are decoded as Latin-1, so this gives back the bytes that were sent.
        matches = hmac.compare_digest(given.encode("latin-1"), token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise RefusedError(401, "invalid_api_key", f"Give the run's {TOKEN} as the API key.")
        return
    # A web page can make its own name resolve to loopback, but then sends that name.
    host = re.sub(r":\d+\Z", "", request.headers.get("host", "")).strip("[]").lower()
    if not is_loopback(host) or "origin" in request.headers:
        raise RefusedError(
            403,
            "forbidden_origin",
            "Without a token, only programs that call 127.0.0.1 or localhost are served, and no "
            f"web pages. To call by another name, start the run with {TOKEN}.",
        )


async def body_of(request: Request) -> bytes:
    # A page may post other types to any address without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != (
        "application/json"
    ):
        raise RefusedError(415, "unsupported_media_type", "Set Content-Type to application/json.")
    too_large = RefusedError(413, "request_too_large", f"Send at most {MAX_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise too_large
    return bytes(body)
