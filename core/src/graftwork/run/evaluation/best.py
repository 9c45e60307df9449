"""Which checkpoint is best, and when evaluation has stopped improving."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

from graftwork.errors import OptionError, suggest
from graftwork.run.options.settings import EvaluationOptions


class Best:
    def __init__(self, options: EvaluationOptions, rewarded: bool) -> None:
        name = options.metric_for_best_model or ("reward" if rewarded else "loss")
        self.metric = f"eval_{name.removeprefix('eval_')}"
        greater, restore = options.greater_is_better, options.load_best_model_at_end
        self._sign = 1 if ("loss" not in name if greater is None else greater) else -1
        self._patience = options.early_stopping_patience
        self._threshold = options.early_stopping_threshold
        self.restores = bool(self._patience) if restore is None else restore
        self.is_sought = bool(
            self.restores or self._patience or options.metric_for_best_model or greater is not None
        )
        """Whether each new best is to be saved. Otherwise it is the best of those saved anyway."""
        self.state: dict[str, Any] = {"step": None, "value": None, "stale": 0}

    def check(self, line: Mapping[str, float]) -> None:
        if self.metric not in line and self.is_sought and self.state["step"] is None:
            offered = [name for name in line if name.startswith("eval_")]
            raise OptionError(
                f"Evaluation gives no {self.metric}.{suggest(self.metric, offered)}\n"
                f"Set metric_for_best_model to one of {', '.join(offered)}."
            )

    def judge(self, line: Mapping[str, float], *, saved: bool) -> bool:
        """Take in a line with an evaluation, and say whether it is the new best."""
        self.check(line)
        if not (saved or self.is_sought):
            return False
        value, best = line.get(self.metric, float("nan")), self.state["value"]
        gain = self._sign * (value - best) if best is not None else float("inf") * isfinite(value)
        self.state["stale"] = 0 if gain > self._threshold else self.state["stale"] + 1
        if gain > 0:
            self.state |= {"step": int(line["step"]), "value": value}
        return bool(gain > 0)

    def reason_to_stop(self) -> str | None:
        if self._patience is None or self.state["stale"] < self._patience:
            return None
        return f"{self.metric} has not improved in {self._patience} evaluations"
