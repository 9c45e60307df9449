"""A run's tokenizer and encoder, and the note of its chat form that is saved with the model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AddedToken

from graftwork.api.errors import ModelError, OptionError
from graftwork.api.settings import CoreOptions
from graftwork.config.recipe import Recipe
from graftwork.data.encoder import Encoder
from graftwork.model.chat_defaults import original_template
from graftwork.model.loading import Loader, context_length, is_name
from graftwork.model.multimodal import is_multimodal
from graftwork.model.processor import find_processor
from graftwork.registry.manager import blame
from graftwork.run_folder.chat_form import saved_form

TEXT_BLOCK = 1024
"""Tokens. A block as long as a modern model's context would fit on no card."""


def make_encoder(
    recipe: Recipe, loader: Loader, config: Any, notify: Callable[[str], None]
) -> tuple[Encoder, list[int]]:
    """The encoder, and the ids that were added to its vocabulary. `config` may be `None`."""
    settings = recipe.settings
    tokenizer, new_ids = make_tokenizer(settings, loader, notify)
    for name in settings.chat_template_kwargs if tokenizer.chat_template else ():
        if name not in str(tokenizer.chat_template):
            raise OptionError(
                f"chat_template_kwargs has {name}, which the template never reads. Remove it."
            )
    inherited = _inherited(recipe, tokenizer, loader)
    if inherited:
        listed = ", ".join(f"{name}={value!r:.60}" for name, value in inherited.items())
        notify(f"Using the prompt format that the model was trained with: {listed}.")

    limit, context = settings.max_length, context_length(config) if config else None
    if context is not None and (limit is None or limit > context):
        if limit is not None:
            notify(f"max_length is lowered from {limit} to {context}, the model's context length.")
        limit = context
    is_limited = "max_length" in recipe.given or settings.max_length or recipe.defaults_version == 1
    build = partial(
        Encoder,
        tokenizer,
        max_length=limit,
        text_block=None if is_limited else TEXT_BLOCK,
        # An inherited system prompt must not change what rewards get, as a given one does.
        chat=inherited.get("chat", True if settings.system_prompt is not None else settings.chat),
        system_prompt=inherited.get("system_prompt", settings.system_prompt),
        chat_template_kwargs=inherited.get("chat_template_kwargs", settings.chat_template_kwargs),
        split_long_text=settings.split_long_text,
        train_template_ending=settings.train_template_ending,
        quote_control_tokens=settings.quote_control_tokens,
        never_quoted=settings.add_tokens,
        model_eos_ids=loader.eos_ids(settings.model, config),
        today=recipe.started,
        **_processor(recipe, loader, config),
        defaults_version=recipe.defaults_version,
    )
    prelude = inherited.get("template_prelude", "")
    for plugin in recipe.plugins:
        if hook := getattr(plugin.target, "template_prelude", None):
            with blame(f'template_prelude of the plugin "{plugin.name}"', hook):
                piece = hook(plugin.options, build(template_prelude=prelude), notify)
                prelude += piece if piece and piece not in prelude else ""
    return build(template_prelude=prelude), new_ids


def _processor(recipe: Recipe, loader: Loader, config: Any) -> dict[str, Any]:
    """The encoder's arguments for images."""
    settings = recipe.settings
    if settings.learner is not None and config is not None and is_multimodal(config):
        return {"why_no_processor": "a learner takes only text.\nRemove the learner."}
    for plugin in recipe.plugins:
        if plugin.kind == "sampler" and not getattr(plugin.target, "reads_images", False):
            reason = f'the sampler "{plugin.name}" takes only text.\nRemove it, or use another.'
            return {"why_no_processor": reason}
    seen = config if recipe.defaults_version > 1 else None
    return find_processor(settings.model, loader, seen, recipe.hook_settings())


def _inherited(recipe: Recipe, tokenizer: Any, loader: Loader) -> dict[str, Any]:
    """What the model's own form adds to the options."""
    settings = recipe.settings
    if recipe.defaults_version == 1 or settings.chat is False or not tokenizer.chat_template:
        return {}
    has_other = settings.tokenizer is not None and is_name(settings.model)
    has_own = has_other and loader.file(settings.model, "tokenizer_config.json")
    as_saved = partial(loader.tokenizer, None if has_own else settings.tokenizer, settings.model)
    form = saved_form(as_saved() if has_own else tokenizer, settings.model)
    found = {name: form.get(name) for name in ("system_prompt", "chat_template_kwargs")}
    if settings.chat_template_path is not None:
        del found["chat_template_kwargs"]
    if "template_prelude" in form and as_saved().chat_template == tokenizer.chat_template:
        found["template_prelude"] = form["template_prelude"]
    found = {n: v for n, v in found.items() if v not in (None, {}) and n not in recipe.given}
    asks_for_chat = {"chat", "system_prompt", "chat_template_kwargs", "chat_template_path"}
    if form.get("chat") is False and not asks_for_chat & recipe.given.keys():
        found["chat"] = False
    return found


def make_tokenizer(
    settings: CoreOptions, loader: Loader, notify: Callable[[str], None]
) -> tuple[Any, list[int]]:
    """The tokenizer, and the ids that were added to its vocabulary."""
    tokenizer = loader.tokenizer(settings.tokenizer, settings.model)
    known = tokenizer.get_vocab()
    eos_token = settings.eos_token
    if settings.chat_template_path is not None:
        adopted = _adopt_template(tokenizer, str(settings.chat_template_path), loader)
        eos_token = eos_token or adopted
    if eos_token is not None:
        if eos_token not in known and eos_token not in str(tokenizer.chat_template or ""):
            raise OptionError(
                f'eos_token "{eos_token}" is neither in the vocabulary nor in the chat template. '
                "Check its spelling."
            )
        tokenizer.add_special_tokens({"eos_token": eos_token})
    _add_tokens(tokenizer, settings.add_tokens)
    if added := sorted(tokenizer.get_vocab().keys() - known.keys()):
        notify(f"New tokens are added to the vocabulary: {' '.join(added)}")
    return tokenizer, tokenizer.convert_tokens_to_ids(added)


def _add_tokens(tokenizer: Any, words: tuple[str, ...]) -> None:
    """As ordinary tokens: unlike control tokens, they are read in messages and kept in replies."""
    for word in words:
        if not word:
            raise OptionError("add_tokens has an empty token. Remove it.")
        if word in tokenizer.get_added_vocab():
            continue
        tokenizer.add_tokens([AddedToken(word, normalized=False, special=False)])
        back = tokenizer.decode(tokenizer.convert_tokens_to_ids([word]))
        if back.strip() != word.strip():  # a byte-level decoder takes some letters for bytes
            raise OptionError(
                f'add_tokens has "{word}", which this tokenizer does not decode as it is '
                f'written: it gives "{back}".\nSpell the token in ASCII.'
            )


def _adopt_template(tokenizer: Any, source: str, loader: Loader) -> str | None:
    """Set the chat template. Another tokenizer also gives its marker tokens and its stop token."""
    path = Path(source).expanduser()
    if path.suffix.lower() == ".json":
        raise OptionError(f"{source} is not a Jinja file. Give chat_template_path its folder.")
    if path.is_file() or path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt"):
        try:
            tokenizer.chat_template = original_template(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise OptionError(
                f"chat_template_path {source} cannot be read: {error}.\nGive a UTF-8 Jinja file."
            ) from error
        return None
    donor = loader.tokenizer(source, None)
    if not donor.chat_template:
        raise ModelError(f'"{source}" has no chat template. Give chat_template_path one that has.')
    tokenizer.chat_template = donor.chat_template
    markers = donor.added_tokens_decoder.values()
    tokenizer.add_tokens([token for token in markers if token.content in str(donor.chat_template)])
    return str(donor.eos_token) if str(donor.eos_token) in str(donor.chat_template) else None
