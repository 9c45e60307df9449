"""Which differences between two surfaces would break somebody's code, config or script."""

import re

_WIDER = {
    "int": ("float",),
    "dict": ("Mapping",),
    "list": ("Sequence", "Collection", "Iterable"),
    "Sequence": ("Collection", "Iterable"),
    "Collection": ("Iterable",),
}


def _is_within(kind, kinds):
    """Whether a value of this type, or this literal, is also one of `kinds`."""
    head, bracket, rest = kind.partition("[")
    wider = {kind, head, "Any", "object", *(w + bracket + rest for w in _WIDER.get(head, ()))}
    return bool((wider | ({"str"} if kind.startswith("'") else set())) & {*kinds})


def _outside(some, others):
    return ", ".join(kind for kind in some if not _is_within(kind, others))


def _changes(old, new):
    for fact in ("kind", "position", "default", "values", "added"):
        if fact in old and new.get(fact) != old[fact]:
            yield f"changed its {fact} from {old[fact]} to {new.get(fact, 'nothing')}"
    if new.get("required") and not old.get("required"):
        yield "is now required"
    if old.get("by name") and not new.get("by name"):
        yield "can no longer be passed by name"
    if lost := _outside(old.get("takes", ["Any"]), new.get("takes", ["Any"])):
        yield f"no longer takes {lost}"
    if more := _outside(new.get("gives", ["Any"]), old.get("gives", ["Any"])):
        yield f"may now give {more}"
    for fact in ("bases", "runs"):
        if lost := sorted({*old.get(fact, ())} - {*new.get(fact, ())}):
            yield f"lost {', '.join(lost)} from its {fact}"
    for lost in sorted({*old.get("may", ())} - {*new.get("may", ())}):
        yield f"may no longer {lost}"
    for fact, sign in (("low", 1), ("high", -1)):
        if fact in new and (fact not in old or _tight(new[fact], sign) > _tight(old[fact], sign)):
            yield f"must now be {new[fact]}"


def _tight(bound, sign):
    operator, number = bound.split()
    return sign * float(number), "=" not in operator


def _addition(name, facts, old, core):
    is_dated = re.fullmatch(r"\d+(\.\d+)+", str(facts.get("added")))
    if old and name.startswith("option core: ") and not is_dated:
        yield (
            "is new, and a plugin may have an option of that name: give its field "
            'metadata={"added": "VERSION"}'
        )
    if facts.get("of") in old:
        if facts.get("required"):
            yield "is new and required"
        if "overrides" in facts and any(option in core | old for option in facts["overrides"]):
            yield f"changed its default to {facts['default']}"


def breaks(old, new, core=()):
    """A sentence for each. `core` is the core's record, whose defaults an algorithm may change."""
    found = []
    for name, facts in old.items():
        if name in new:
            found += [f"{name} {change}" for change in _changes(facts, new[name])]
        elif facts.get("of") not in old or facts["of"] in new:  # else it went with its owner
            found.append(f"{name} is gone")
    for name, facts in new.items():
        if name not in old:
            found += [f"{name} {problem}" for problem in _addition(name, facts, old, dict(core))]
    return found
