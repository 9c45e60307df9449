"""The facts about vLLM or SGLang that the shared code needs."""

import attrs


@attrs.frozen(kw_only=True)
class Engine:
    sampler: str
    """The name of its entry point, with which its options begin."""
    title: str
    version: str
    """The one whose protocol is spoken."""
    usual_url: str
    key_variable: str
    admin_key_variable: str | None = None
    admin_routes: tuple[str, ...] = ()
    """Those that take the admin key in place of the other."""
    unserved: tuple[str, ...] = ()
    """The fields of a PEFT config that this engine gets wrong, beside those that both do."""
    takes_layer_pattern: bool = True
    """Whether an adapter's `target_modules` may be a regular expression."""
