"""What passes between the user's process and the run's members, and the actor that carries it."""

from typing import Literal, NamedTuple

import attrs

import graftwork as gw

_KINDS = (gw.OptionError, gw.DataError, gw.ModelError, gw.PluginError, gw.TrainingError)


class Name(NamedTuple):
    role: Literal["worker", "explorer"]
    number: int


@attrs.frozen
class Arrival:
    machine: str


@attrs.frozen
class Output:
    stream: Literal["stdout", "stderr"]
    text: str


@attrs.frozen
class Failure:
    """An exception as plain data, since not every one can be pickled."""

    kind: type[gw.GraftworkError]
    message: str
    trace: str = ""
    """Of an exception that is not Graftwork's, whose message then lacks its sender."""

    @classmethod
    def of(cls, error: gw.GraftworkError) -> "Failure":
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), gw.GraftworkError)
        return cls(kind, str(error))


Letter = Arrival | Output | Failure


@attrs.define
class Orders:
    admitted: set[Name] = attrs.field(factory=set)
    """Those that may begin."""
    stopped: set[str] = attrs.field(factory=set)
    """The roles that are to stop, without loss."""
    at_once: bool = False


class Mailbox:
    def __init__(self) -> None:
        self._letters: list[tuple[Name, Letter]] = []
        self._orders = Orders()

    def post(self, name: Name, letters: list[Letter]) -> Orders:
        self._letters += [(name, letter) for letter in letters]
        return self._orders

    def collect(self, orders: Orders) -> list[tuple[Name, Letter]]:
        letters, self._letters, self._orders = self._letters, [], orders
        return letters
