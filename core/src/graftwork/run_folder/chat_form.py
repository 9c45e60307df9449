"""How a run wrote its prompts: noted beside its tokenizer, and built into an export's template."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from graftwork.api.settings import CoreOptions
from graftwork.data.encoder import Encoder
from graftwork.data.report import Report
from graftwork.model.chat_defaults import plain_template, with_defaults
from graftwork.model.heads import LANGUAGE, head_of
from graftwork.model.loading import is_name
from graftwork.model.original import CHAT_FORM, Files
from graftwork.model.saving import stamp
from graftwork.model.tokenizer_files import with_processor_template, with_template
from graftwork.run_folder.record import described


def saved_form(tokenizer: Any, model: Any) -> dict[str, Any]:
    """The `chat`, `system_prompt`, `chat_template_kwargs` and any `template_prelude` that `model`
    was trained under, if Graftwork trained it. `tokenizer` is the one saved with it."""
    if form := tokenizer.init_kwargs.get(CHAT_FORM):
        return dict(form)
    with suppress(OSError, ValueError, KeyError, TypeError):  # a run from before that key
        source: Any = model if is_name(model) else model.name_or_path or None
        folder = Path(source).expanduser()
        record = json.loads((folder / "run.json").read_bytes())
        for stage in record.get("stages", ())[-1:]:
            record = json.loads((folder / stage / "run.json").read_bytes())
        # run.json has only the report's words for the rows' forms.
        shapes = " ".join(s for source in record["data"]["dataset"] for s in source["shapes"])
        is_plain = tokenizer.chat_template and "plain text" in shapes
        chat = True if "conversational" in shapes else False if is_plain else None
        options = record["options"]
        return _form(chat, options["system_prompt"], options["chat_template_kwargs"])
    return {}


def _form(
    chat: bool | None, system_prompt: str | None, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "format_version": 1,
        "chat": chat,
        "system_prompt": system_prompt,
        "chat_template_kwargs": dict(kwargs),
    }


def record_form(encoder: Encoder, reports: list[Report]) -> None:
    """Note on the tokenizer, and so in all that the run saves, how its rows were written."""
    tokenizer = encoder.tokenizer
    chat = tokenizer.init_kwargs.get(CHAT_FORM, {}).get("chat")  # raw text and ids do not say
    if any(report.has_conversations for report in reports):
        chat = True
    elif tokenizer.chat_template and any(report.has_plain_text for report in reports):
        chat = False
    form = _form(chat, encoder.system_prompt, encoder.chat_template_kwargs)
    form |= {"template_prelude": encoder.template_prelude} if encoder.template_prelude else {}
    tokenizer.init_kwargs[CHAT_FORM] = json.loads(json.dumps(form, default=str))


def record_classifier_form(
    model: Any, encoder: Encoder, reports: list[Report], settings: CoreOptions, options: Any
) -> None:
    """Note how a classifier's texts were written, with its algorithm's `options`."""
    form = {
        "chat": any(report.has_conversations for report in reports),
        "system_prompt": settings.system_prompt,
        "chat_template_kwargs": settings.chat_template_kwargs,
    }
    if all(report.is_pretokenised for report in reports):
        del form["chat"]  # ids do not say
    stamp(model, encoder.tokenizer, described(options) | described(form))


def _apply(tokenizer: Any, template: str, messages: list[Any]) -> str:
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return str(tokenizer.apply_chat_template(messages, **options))


def _content(tokenizer: Any, template: str, text: str | None) -> Any:
    """Some multimodal templates read only lists of parts, and pass over a string."""

    def prints(content: Any) -> bool:
        try:
            return "Probe" in _apply(tokenizer, template, [{"role": "user", "content": content}])
        except Exception:  # a template may raise anything
            return False

    if text is None or prints("Probe") or not prints([{"type": "text", "text": "Probe"}]):
        return text
    return [{"type": "text", "text": text}]


def _added_bos(tokenizer: Any) -> str:
    """The token that plain text was trained with in front of it, if any."""
    ids = tokenizer.encode("a")
    return str(tokenizer.bos_token) if ids[:1] == [tokenizer.bos_token_id] else ""


def with_form(
    files: Files, model: Any, tokenizer: Any, form: Mapping[str, Any]
) -> tuple[Files, Any]:
    """The tokenizer's and processor's `files` with the chat `form` built in, and the template."""
    own = tokenizer.chat_template
    named = dict(own) if isinstance(own, Mapping) else {"default": own} if own else {}
    system, arguments = form.get("system_prompt"), form.get("chat_template_kwargs") or {}
    if prelude := form.get("template_prelude", ""):
        named.pop("tool_use", None)  # transformers would choose it, and the run did not

    def add_defaults(template: str) -> str:
        return with_defaults(template, _content(tokenizer, template, system), arguments, prelude)

    if head_of(model) == LANGUAGE and form and (form.get("chat") is False or not named):
        plain = partial(plain_template, bos=_added_bos(tokenizer))
        named = {name: plain(text) for name, text in (named or {"default": None}).items()}
        files, detected = with_processor_template(files, plain), None
    else:
        detected = named.get("default")
        named = {name: add_defaults(text) for name, text in named.items()}
        files = with_processor_template(files, add_defaults)
    template = named["default"] if named.keys() == {"default"} else named
    return with_template(files, template, detected=detected), template or None
