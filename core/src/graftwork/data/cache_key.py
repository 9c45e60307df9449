"""Digests of all that decides a row's tokens, besides the row: the parser, the encoder, the core.

A parser is followed through its code to every value that it can reach. Whatever is not known to
depend on its arguments alone, such as `open` or `random`, raises `NotCacheableError`.
"""

import builtins
import copyreg
import dis
import hashlib
import re
import sys
import types
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from graftwork.data.encoder import Encoder

_PURE_MODULES = re.compile(
    r"(graftwork\.(api|data)|_?(abc|ast|attrs?|bisect|collections|contextlib|copy|copyreg"
    r"|dataclasses|enum|functools|html|itertools|json|math|operator|re|reprlib|string|textwrap"
    r"|typing|unicodedata)|builtins)(\..*)?"
)
_IMPURE_BUILTINS = {
    *("open", "print", "input", "eval", "exec", "__import__", "breakpoint"),
    *("globals", "locals", "id", "hash", "setattr", "delattr"),
}
_CONSTRUCTORS = ("__init__", "__attrs_post_init__", "__post_init__")
_COMPILED = (types.MethodDescriptorType, types.WrapperDescriptorType)
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy", "attrs")
_MAX_VALUES = 200_000
_UNFIXED = re.compile(r"""strftime_now\s*\((?!\s*(["'])[^"']*\1\s*\))|\|\s*random\b|lipsum\(""")
"""In a template, what the run's date does not fix."""


class NotCacheableError(Exception):
    """Its message completes "It is not cached, because ..."."""


def digest(value: Any, known: Mapping[int, Any] | None = None) -> str:
    """`known` has stand-ins for some objects, by their ids."""
    try:
        described = repr(_Walk(known or {}).value(value))
    except NotCacheableError:
        raise
    except Exception as error:  # an object's own `__reduce__` may raise anything
        raise NotCacheableError("it uses an object that cannot be compared") from error
    return hashlib.sha256(described.encode(errors="backslashreplace")).hexdigest()


def parser_key(parser: Any, options: Any) -> str:
    """The ready-made parsers read no options, so a sweep of those shares their rows."""
    is_ready_made = getattr(parser, "__globals__", {}).get("__name__") == "graftwork.data.parsers"
    return digest((parser, None if is_ready_made else options))


def encoder_key(encoder: Encoder, started: date) -> str:
    tokenizer = encoder.tokenizer
    template = encoder.template_prelude + str(tokenizer.chat_template)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not type(tokenizer).__module__.startswith("transformers."):
        raise NotCacheableError("the tokenizer has code of its own")
    if getattr(backend.model, "dropout", None) or _UNFIXED.search(template):
        raise NotCacheableError("the tokenizer or its template may give other tokens each time")
    try:
        pipeline = hashlib.sha256(backend.to_str().encode()).hexdigest()
    except Exception as error:  # tokenizers raises nothing narrower
        raise NotCacheableError("the tokenizer has code of its own") from error
    # The large vocabularies that some classes keep are in the pipeline too.
    skipped = ("_tokenizer", "_vocab", "_merges", "_vocab_scores", "deprecation_warnings")
    state = {name: value for name, value in vars(tokenizer).items() if name not in skipped}
    # A parser that calls the tokenizer itself gets today's date, and not the run's.
    days = str((started, date.today())) if "strftime_now" in template else None
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    code = (sys.version, versions, _AS_IMPORTED, _sources())
    known = {id(tokenizer): repr(type(tokenizer)), id(started): days}
    known[id(encoder._media)] = str(encoder.processor is None)  # see `Tokenising`
    return digest((encoder, pipeline, state, code), known)


def _sources() -> str:
    root = Path(__file__).parent.parent
    paths = sorted(p for name in ("api", "data", "inputs") for p in (root / name).glob("*.py"))
    return hashlib.sha256(b"\0".join(p.read_bytes() for p in paths if p.is_file())).hexdigest()


_AS_IMPORTED = _sources()
"""An editable install may have been edited since, and a notebook may or may not reload it."""


def _is_pure(module: str | None) -> bool:
    return bool(_PURE_MODULES.fullmatch(module or ""))


@lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """With those of the functions and comprehensions in it."""
    found = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return found + [instruction for const in inner for instruction in _instructions(const)]


class _Walk:
    """Describes a value by plain values, which are the same in every process."""

    def __init__(self, known: Mapping[int, Any]) -> None:
        self._known, self._count = known, 0
        self._seen: dict[int, tuple[int, Any]] = {}

    def value(self, value: Any) -> Any:
        self._count += 1
        if self._count > _MAX_VALUES:
            raise NotCacheableError(f"it uses over {_MAX_VALUES:,} values")
        kind = type(value)
        if kind in (str, bytes, int, float, complex, bool, types.NoneType, types.EllipsisType):
            return value
        if kind is tuple:
            return tuple(map(self.value, value))
        if kind in (set, frozenset):
            return kind.__name__, sorted(repr(self.value(item)) for item in value)
        if id(value) in self._known:
            return "known", self._known[id(value)]
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value  # kept alive, or its id could be reused
        return kind.__name__, [self.value(part) for part in self._parts(value)]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return value
        if kind in (dict, types.MappingProxyType):
            return value.items()
        if kind is types.CodeType:
            names = ("code", "consts", "names", "varnames", "freevars", "flags", "exceptiontable")
            signature = value.co_name, value.co_argcount, value.co_kwonlyargcount
            return [signature, *(getattr(value, f"co_{name}") for name in names)]
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is types.GenericAlias:
            return value.__origin__, value.__args__
        if kind is property:
            return [value.fget]
        if kind in (staticmethod, classmethod) or kind.__name__ == "_lru_cache_wrapper":
            return [value.__wrapped__]
        if kind is types.BuiltinFunctionType:
            owner = None if isinstance(value.__self__, types.ModuleType) else value.__self__
            is_pure = _is_pure(value.__module__) and value.__name__ not in _IMPURE_BUILTINS
            if owner is None and not is_pure:
                raise NotCacheableError(f"it uses {value.__qualname__}")
            return value.__module__, value.__qualname__, owner
        if isinstance(value, types.ModuleType):
            if value.__name__ != "graftwork" and not _is_pure(value.__name__):
                raise NotCacheableError(f"it uses {value.__name__}")
            return [value.__name__]
        if isinstance(value, type):
            return self._members(value, is_built=False)
        if kind.__module__ == "tokenizers" and kind.__name__ == "AddedToken":
            return [repr(value)]
        return [*self._members(kind, is_built=True), *self._state(value)]

    def _state(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind.__module__.startswith("graftwork.data") and hasattr(value, "__dict__"):
            lazy = {n for n, member in vars(kind).items() if isinstance(member, cached_property)}
            yield {name: item for name, item in vars(value).items() if name not in lazy}
            if not isinstance(value, dict):
                return
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # the name of a singleton
            yield reduced, None if _is_pure(kind.__module__) else vars(value)
            return
        yield tuple(argument for argument in reduced[1] if argument is not kind)
        yield from reduced[2:3]
        yield from (list(items or ()) for items in reduced[3:5])

    def _members(self, kind: type, *, is_built: bool) -> Iterator[Any]:
        """How an object that `is_built` was made no longer matters."""
        for base in kind.__mro__:
            yield base.__module__, base.__qualname__
            is_compiled = any(
                isinstance(member, _COMPILED) and member.__objclass__ is base
                for member in vars(base).values()
            )
            # A class that is made by `exec` or by a call may claim any module.
            is_there = getattr(sys.modules.get(base.__module__), base.__name__, None) is base
            if _is_pure(base.__module__) and (is_compiled or is_there):
                continue
            if is_compiled:
                raise NotCacheableError(f"it uses {base.__module__}.{base.__qualname__}")
            for name, member in vars(base).items():
                file = getattr(getattr(member, "__code__", None), "co_filename", "")
                if is_built and (name in _CONSTRUCTORS or file.startswith("<attrs generated")):
                    continue
                is_record = name.startswith(("__", "_abc_")) and not callable(member)
                if not is_record and not isinstance(member, types.MemberDescriptorType):
                    yield name, member

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code, home = function.__code__, function.__globals__
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        free = dict(zip(code.co_freevars, cells, strict=True))
        if _is_pure(home.get("__name__")):
            yield home["__name__"], code.co_qualname, free
            return
        yield code, function.__defaults__, function.__kwdefaults__, vars(function)
        instructions, names = _instructions(code), {**vars(builtins), **home}
        for index, (operation, name) in enumerate(instructions):
            is_store = operation in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
            if is_store and code.co_name not in _CONSTRUCTORS:
                raise NotCacheableError(f"it sets {name}")
            if operation in ("LOAD_ATTR", "LOAD_METHOD") and name == "read_image":
                # With the processor, which no key covers.
                raise NotCacheableError("it reads images")
            # The level of a relative import is the constant two instructions before it.
            if operation == "IMPORT_NAME" and (instructions[index - 2][1] or not _is_pure(name)):
                raise NotCacheableError(f"it imports {name or 'a module'}")
            scope = free if operation.endswith("_DEREF") else names
            if operation.endswith(("_DEREF", "LOAD_GLOBAL", "LOAD_NAME")) and name in scope:
                used = scope[name]
                for following, attribute in instructions[index + 1 : index + 9]:
                    is_attribute = following in ("LOAD_ATTR", "LOAD_METHOD")
                    if not is_attribute or not isinstance(used, types.ModuleType):
                        break
                    used = getattr(used, attribute)  # of a module, only what is used counts
                yield name, used
