"""Work of other libraries that a real run does not notice, and that is a third of a tiny one's."""

import functools
import gc
import ssl
import sys
import types
from pathlib import Path

import importlib_metadata
import torch
import transformers


def cut():
    """For the rest of this process. No result changes."""
    usual = {*sys.path}
    for name in ("entry_points", "metadata", "version"):
        setattr(importlib_metadata, name, _remembered(getattr(importlib_metadata, name), usual))
    importlib_metadata.PathDistribution.metadata = property(
        functools.lru_cache(1024)(importlib_metadata.Distribution.metadata.fget)
    )
    # Each config that is loaded is compared with a default one, for a log line that is not shown.
    transformers.PreTrainedConfig.__repr__ = lambda self: f"{type(self).__name__} {vars(self)}"
    # Each seeding formats the stack once for each kind of device that has not been used.
    for device in (torch.cuda, torch.mtia, torch.xpu):
        device.traceback = types.SimpleNamespace(format_stack=list)
    # Each HTTP client reads all root certificates, though no test speaks TLS.
    ssl.create_default_context = functools.cache(ssl.create_default_context)
    gc.set_threshold(20_000)


def _remembered(read, usual):
    """A test that installs a package does so in a folder that it adds to the path."""
    cached = functools.cache(read)

    def remembered(*arguments, **options):
        has_more = any(any(Path(entry).glob("*-info")) for entry in {*sys.path} - usual)
        return (read if has_more else cached)(*arguments, **options)

    return remembered
