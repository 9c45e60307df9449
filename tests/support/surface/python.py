"""A module's public names, with their signatures and members."""

import ast
import dataclasses
import functools
import inspect
import re
import sys
import textwrap

import attrs


def shown(value):
    """As `repr`, but the same in every process."""
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(shown, value))) + "}"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def kinds(annotation):
    """The alternatives of a type, a Literal's values among them, however they were spelt."""
    if annotation is inspect.Parameter.empty:
        return ["Any"]
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    try:
        return sorted({*_alternatives(ast.parse(text.replace("~", ""), mode="eval").body)})
    except SyntaxError:  # such as Annotated with a function in it
        return [re.sub(r" at 0x[0-9a-fA-F]+", "", text)]


def _alternatives(node):
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _alternatives(left) + _alternatives(right)
        case ast.Constant(str(text)) | ast.Call(args=[ast.Constant(str(text))]):
            return kinds(text)
        case ast.Name("NoneType"):
            return ["None"]
        case ast.Attribute(attr=name):
            return [name]
        case ast.List(items):
            return [f"[{_joined(items)}]"]
        case ast.Subscript(value, inner):
            (head,), items = _alternatives(value), getattr(inner, "elts", [inner])
            if head == "Literal":
                return list(map(ast.unparse, items))
            if head in ("Union", "Optional"):
                found = [kind for item in items for kind in _alternatives(item)]
                return found + ["None"] * (head == "Optional")
            return [f"{head}[{_joined(items)}]"]
    return [ast.unparse(node)]


def _joined(nodes):
    return ", ".join(" | ".join(sorted(_alternatives(node))) for node in nodes)


def field_facts(field):
    """The default and the bounds of an attrs field."""
    default = field.default
    if isinstance(default, attrs.Factory):
        default = "(computed)" if default.takes_self else default.factory()
    facts = {"required": True} if default is attrs.NOTHING else {"default": shown(default)}
    # attrs shows a validator's bound in its repr, and nowhere else in public.
    for operator, bound in re.findall(r"for x ([<>]=?) ([-+.\de]+)>", repr(field.validator)):
        facts["low" if operator[0] == ">" else "high"] = f"{operator} {bound}"
    if shortest := re.search(r"min_len validator for (\d+)", repr(field.validator)):
        facts["low"] = f">= {shortest[1]}"
    if choices := re.search(r"in_ validator with options (.*?[\])}])>", repr(field.validator)):
        facts["takes"] = sorted(map(repr, ast.literal_eval(choices[1])))
    return facts


def _function(name, function, *, bound=False, implemented=False):
    """If plugins implement it, the core calls it: then what it takes and gives change places."""
    signature = inspect.signature(function)
    takes, gives = ("gives", "takes") if implemented else ("takes", "gives")
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    found = {name: {"kind": kind, gives: kinds(signature.return_annotation)}}
    for position, one in enumerate(list(signature.parameters.values())[bound:]):
        facts, label = {"of": name, takes: kinds(one.annotation)}, one.name
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            label = "*" if one.kind is one.VAR_POSITIONAL else "**"
        elif one.default is one.empty or implemented:
            facts["required"] = True
        else:
            facts["default"] = shown(one.default)
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD, one.VAR_POSITIONAL):
            facts["position"] = position
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            facts["by name"] = True
        found[f"{name}({label})"] = facts
    return found


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("graftwork")


def _constructor(name, cls, public):
    """One that needs an object of a private class is the package's own business."""
    maker = next(base for base in cls.__mro__ if "__init__" in vars(base))
    if not _is_ours(maker) or getattr(cls, "_is_protocol", False):
        return {}
    found = _function(name, cls.__init__, bound=True)
    del found[name]
    scope = vars(sys.modules[maker.__module__])
    needed = [facts["takes"] for facts in found.values() if facts.get("required")]
    for word in re.findall(r"\w+", str(needed)):
        if inspect.isclass(scope.get(word)) and _is_ours(scope[word]) and word not in public:
            return {}
    for field in attrs.fields(cls) if attrs.has(cls) else ():
        if field.name.startswith("_"):
            found.pop(f"{name}({field.alias})", None)
        elif field.init:
            found[f"{name}({field.alias})"] |= field_facts(field)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.init and field.default_factory is not dataclasses.MISSING:
            found[f"{name}({field.name})"]["default"] = shown(field.default_factory())
    return found


def _assigned(cls):
    """The attributes that its methods give to `self`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except OSError:  # made by a function
        return
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _members(name, cls, implemented):
    members, annotations = {}, {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        annotations |= inspect.get_annotations(base)
        members = dict.fromkeys([*_assigned(base), *annotations], attrs.NOTHING) | members
        members |= vars(base)
    found = {}
    for key, member in members.items():
        if key.startswith("_") and not re.fullmatch(_SPECIAL, key):
            continue
        own, function = f"{name}.{key}", getattr(member, "__func__", member)
        if inspect.isfunction(function):
            bound = not isinstance(member, staticmethod)
            found |= _function(own, function, bound=bound, implemented=implemented)
            found[own] |= {"may": ["be called on the class"]} if function is not member else {}
        else:
            annotation = annotations.get(key, inspect.Parameter.empty)
            if isinstance(member, property | functools.cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                annotation = inspect.signature(getter).return_annotation
            found[own] = {
                "kind": "attribute",
                "takes" if implemented else "gives": kinds(annotation),
            }
        found[own]["of"] = name
        if implemented and (member is attrs.NOTHING or hasattr(member, "__get__")):
            found[own]["required"] = True
    return found


_SPECIAL = r"__(call|a?iter|a?next|len|[gs]etitem|contains|fspath|a?enter|a?exit)__"


def describe(module, offered=()):
    """`offered` names the protocols that the core implements. Plugins implement the others."""
    defined = [
        key
        for key, value in vars(module).items()
        if not key.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    public = getattr(module, "__all__", defined)
    found = {module.__name__: {"kind": "module"}}
    for key in public:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if inspect.isclass(value):
            implemented = getattr(value, "_is_protocol", False) and key not in offered
            bases = [base for base in value.__mro__[1:-1] if base.__module__ != "typing"]
            bases = [b.__name__ for b in bases if b.__name__ in public or not _is_ours(b)]
            found[name] = {"kind": "class", "bases": bases}
            found[name] |= (
                {"may": ["be changed"]} if value.__setattr__ is object.__setattr__ else {}
            )
            found |= _constructor(name, value, public) | _members(name, value, implemented)
        elif inspect.isroutine(value):
            found |= _function(name, value)
        else:
            found[name] = {"kind": "value"}
    return found
