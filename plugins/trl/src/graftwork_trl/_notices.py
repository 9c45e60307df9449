"""What the user is told."""

import os
import sys
from typing import Any

import graftwork as gw


def say(text: str) -> None:
    """From the first process only, with control characters spelt out."""
    if os.environ.get("RANK", "0") == "0":
        shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
        print("".join(shown), file=sys.stderr, flush=True)


def unsupported(name: str, value: Any, remedy: str = "Remove it.") -> gw.OptionError:
    return gw.OptionError(
        f"{name} is {value!r:.80}, which is not supported, and ignoring it would change the "
        f"result.\n{remedy}"
    )
