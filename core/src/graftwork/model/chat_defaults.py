"""Writes a run's system prompt, template arguments and prelude into its Jinja chat template.

Other programs then prompt the model as the run did. Each change can be undone from the template's
text alone, so a later run gets the original back.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

_DEFAULTS_START = "{#- The defaults that this model was trained with, added by Graftwork. -#}\n"
_DEFAULTS_END = "{#- The model's own template follows. #}{{- '' }}"
_PLAIN_START = (
    "{#- Graftwork trained this model on plain text, so this template adds no markers to the "
    "messages. The earlier template, percent-encoded: "
)
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def _literal(value: Any) -> str:
    """A Jinja literal that llama.cpp can read too: it has no \\u escapes."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, bool | int | float):
        return str(value).lower()
    return '"' + str(value).translate(_ESCAPES) + '"'


def with_defaults(template: str, system: Any, arguments: Mapping[str, Any], prelude: str) -> str:
    """`system` is the content of the system message for a conversation that has none. `prelude`
    is Jinja that runs next, before the template."""
    lines = []
    for name, value in arguments.items():
        if not name.isidentifier():
            continue
        unset = f"{name} is not defined or {name} is none"
        if name == "enable_thinking":
            # llama.cpp passes this one even if its user did not. It never passes `documents`,
            # which transformers always does.
            unset += " or documents is not defined"
        lines.append(f"{{%- if {unset} %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n")
    if system is not None:
        opening = _literal([{"role": "system", "content": system}])
        lines.append(
            "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{%- set messages = {opening} + messages %}}{{%- endif %}}\n"
        )
    lines += [prelude, "\n"] if prelude else []
    return _DEFAULTS_START + "".join(lines) + _DEFAULTS_END + template if lines else template


def plain_template(replaced: str | None, bos: str) -> str:
    """Joins the messages' texts. With no template at all, llama.cpp would use ChatML."""
    return (
        f"{_PLAIN_START}{quote(replaced or '')} -#}}\n{{{{- {_literal(bos)} }}}}"
        "{%- for message in messages %}{%- if message['content'] is string %}"
        "{{- message['content'] }}{%- else %}{%- for part in message['content'] or [] %}"
        "{{- part['text'] }}{%- endfor %}{%- endif %}{%- endfor %}"
    )


def original_template(template: Any) -> Any:
    """Undoes `with_defaults` and `plain_template`, in one template or in several by name."""
    if isinstance(template, Mapping):
        return {name: original_template(text) for name, text in template.items()}
    if not isinstance(template, str):
        return template
    if template.startswith(_DEFAULTS_START):
        # A literal has no line break, so no system prompt can imitate this.
        return template.split("\n" + _DEFAULTS_END, 1)[-1]
    if match := re.match(re.escape(_PLAIN_START) + r"(\S*) -#\}", template):
        return unquote(match[1]) or None
    return template


def restore_template(tokenizer: Any) -> Any:
    """Remove an export's defaults from the template. A run applies them itself, or others."""
    tokenizer.chat_template = original_template(tokenizer.chat_template)
    if "chat_template" in tokenizer.init_kwargs:
        tokenizer.init_kwargs["chat_template"] = tokenizer.chat_template
    return tokenizer
