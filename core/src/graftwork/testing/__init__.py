"""The conformance kit's parts, for a plugin's own tests. `graftwork.check` runs the kit itself."""

from graftwork.testing._models import tiny_model, tiny_tokenizer
from graftwork.testing._scripted import Scripted
from graftwork.testing._strategies import tasks, token_ids

__all__ = ["Scripted", "tasks", "tiny_model", "tiny_tokenizer", "token_ids"]
