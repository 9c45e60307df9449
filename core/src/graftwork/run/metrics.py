"""Means that do not depend on how their values arrived."""

import torch
from torch import Tensor


class Means:
    """Sums and counts by name. Sums stay on their device until `result`."""

    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[Tensor | float, float]]] = {}

    def add(self, name: str, total: Tensor | float, count: float = 1) -> None:
        self._parts.setdefault(name, []).append((total, count))

    def log(self, name: str, value: float) -> None:
        self.add(name, float(value))

    def extend(self, other: "Means") -> None:
        for name, parts in other._parts.items():
            self._parts.setdefault(name, []).extend(parts)

    def result(self) -> dict[str, float]:
        """A name that nothing was counted under is left out."""
        means = {}
        for name, parts in self._parts.items():
            if count := sum(count for _, count in parts):
                tensors = [total for total, _ in parts if isinstance(total, Tensor)]
                numbers = [total for total, _ in parts if not isinstance(total, Tensor)]
                means[name] = (
                    sum(numbers + (torch.stack(tensors).tolist() if tensors else [])) / count
                )
        return means


def losses(terms: Means) -> dict[str, float]:
    """The loss and, if it has several terms, each of them."""
    means = terms.result()
    parts = {f"loss/{name}": value for name, value in means.items()} if len(means) > 1 else {}
    return {"loss": sum(means.values(), 0.0), **parts}
