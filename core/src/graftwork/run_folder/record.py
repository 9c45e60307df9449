"""What run.json says of a run, and whether another command asks for the same run."""

import os
import platform
from collections.abc import Mapping
from typing import Any

import attrs
import importlib_metadata as metadata

from graftwork.api.errors import OptionError
from graftwork.api.settings import LENGTH, OPERATIONAL
from graftwork.config.recipe import Recipe
from graftwork.config.secrets import HIDDEN, harmless_loading, is_secret, without_credentials
from graftwork.data.dataset import Dataset
from graftwork.model.adaptation import changed_fields
from graftwork.registry.rewards import has_options

_LIBRARIES = ("graftwork", "torch", "transformers", "tokenizers", "peft")

_LOCATIONS = {
    *("model", "ref_model", "tokenizer", "chat_template_path"),
    *("dataset", "eval_dataset", "columns"),
}
"""These may move between two starts of a run. What they hold is compared instead."""


def described(value: Any, name: str = "") -> Any:
    """An option as JSON: objects and rows by name, and no credentials."""
    if name == "model_init_kwargs":
        value = harmless_loading(value)
    elif value and is_secret(name, value):
        return HIDDEN
    if isinstance(value, str):
        return without_credentials(value)
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "peft_type") and not callable(value):
        value = changed_fields(value)
    if attrs.has(type(value)):
        value = _fields(value)
    if isinstance(value, Mapping):
        if name == "columns":  # whose keys are the user's own words
            return dict(value)
        return {str(key): described(item, str(key)) for key, item in value.items()}
    if isinstance(value, set):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        is_rows = any(isinstance(item, Mapping) and "path" not in item for item in value)
        return f"<{len(value)} rows>" if is_rows else [described(item) for item in value]
    label = getattr(value, "name_or_path", None) or getattr(value, "__name__", "")
    return f"<{type(value).__name__} {label}".rstrip() + ">"


def _fields(options: Any) -> dict[str, Any]:
    """A plugin marks a secret as attrs does, with `repr=False`."""
    values = ((f, getattr(options, f.name)) for f in attrs.fields(type(options)) if f.init)
    return {f.name: v if f.repr or not isinstance(v, str) else HIDDEN for f, v in values}


def describe_run(
    recipe: Recipe, packages: Mapping[str, str], datasets: Mapping[str, Dataset | None]
) -> dict[str, Any]:
    algorithm, *addons = recipe.plugins
    addons += filter(has_options, recipe.rewards)
    options = described(recipe.core_options()) | described(algorithm.options)
    options |= {addon.name: described(_fields(addon.options)) for addon in addons}
    operational = [a.name for a in addons if a.kind in ("sampler", "buffer", "launcher")]
    operational += [
        f"{addon.name}.{field.name}"
        for addon in addons
        for field in attrs.fields(type(addon.options))
        if field.init and not field.eq
    ]
    given = {name.partition(".")[0] for name in recipe.given}
    prints = {name: dataset and dataset.fingerprint for name, dataset in datasets.items()}
    return {
        "algorithm": algorithm.name,
        "defaults_version": recipe.defaults_version,
        "started": recipe.started.isoformat(),
        "addons": [addon.name for addon in addons],
        "options": options,
        "operational": operational,
        "source_rewards": {
            f"{'held-out ' * is_held_out}{source}": [
                [recipe.rewards[index].name, recipe.weights[index]] for index in own
            ]
            for (is_held_out, source), own in recipe.source_rewards.items()
            if own
        },
        "given": [name for name in options if name.replace("-", "_") in given],
        "packages": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
            **{name: v for plugin in recipe.plugins for name, v in plugin.packages.items()},
            **packages,
        },
        "data_fingerprint": prints.pop("dataset"),
        "other_fingerprints": prints,
    }


def without_secrets(record: Mapping[str, Any]) -> dict[str, Any]:
    """Described again, since 1.0 hid less."""
    return {**record, "options": described(record.get("options", {}))}


def changed_conditions(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What may make a resumed run round differently."""
    before, after = ({"precision": r["precision"], **r["packages"]} for r in (earlier, now))
    return [
        f"The run had {name} {before[name]}, and continues with {after[name]}."
        for name in before
        if name in after and before[name] != after[name]
    ]


def _changeable_options(record: Mapping[str, Any]) -> set[str]:
    return {*OPERATIONAL, *_LOCATIONS, *record["other_fingerprints"], *record["operational"]}


def identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """What the sides of one run agree on, by name."""
    options: dict[str, Any] = {}
    changeable = _changeable_options(record)
    for name, value in record["options"].items():
        if name in record["addons"] and name not in changeable:
            options |= {f"{name}.{key}": own for key, own in value.items()}
        else:
            options[name] = value
    own = {"algorithm": record["algorithm"], "the dataset": record["data_fingerprint"][:12]}
    own["the sources' own rewards"] = record["source_rewards"]
    return own | {name: value for name, value in options.items() if name not in changeable}


def check_same(
    earlier: Mapping[str, Any], now: Mapping[str, Any], recipe: Recipe, folder: Any
) -> None:
    """Refuse to resume with options or data that would make it another run."""
    implied = {
        **recipe.beginning.earlier(type(recipe.settings)),
        **recipe.beginning.earlier(type(recipe.options)),
    }
    earlier = {**earlier, "options": implied | without_secrets(earlier)["options"]}
    if "proxies" not in now["options"]["model_init_kwargs"]:  # which had no effect, so it may go
        earlier["options"].get("model_init_kwargs", {}).pop("proxies", None)
    if "stages" in earlier or earlier["algorithm"] != now["algorithm"]:
        kind = "stages" if "stages" in earlier else earlier["algorithm"]
        refuse(folder, [f"it is a run of {kind}, not of {now['algorithm']}"])
    changeable = _changeable_options(now)
    if len({record["options"].get("mode", "sync") == "sync" for record in (earlier, now)}) > 1:
        changeable.remove("mode")
    if earlier["status"] == "failed" and "best" not in earlier:  # it may have been misspelt
        changeable |= {"metric_for_best_model"}
    if any(name in recipe.given for name in LENGTH):  # `is_extended` compares the steps
        changeable |= {*LENGTH}
    changes = []
    for name, value in now["options"].items():
        # An option that a later release added differs only if it is set.
        old = earlier["options"].get(name, None if name in now["given"] else value)
        if name in changeable or old == value:
            continue
        if isinstance(old, dict) and isinstance(value, dict) and name in now["addons"]:
            differing = [key for key in old if old[key] != value.get(key, old[key])]
            differing = [key for key in differing if f"{name}.{key}" not in changeable]
            changes += [f"{name}.{key} was {old[key]!r} and is {value[key]!r}" for key in differing]
        else:
            changes.append(f"{name} was {old!r} and is {value!r}")
    if (old := earlier.get("source_rewards", {})) != now["source_rewards"]:
        changes.append(f"the sources' own rewards were {old} and are {now['source_rewards']}")
    if not changes:  # else the options explain the data
        before = {"dataset": earlier["data_fingerprint"], **earlier["other_fingerprints"]}
        after = {"dataset": now["data_fingerprint"], **now["other_fingerprints"]}
        changes = [
            (
                f"{name} has different rows, or the tokenizer or chat template has changed their "
                "tokens"
            )
            for name in {**before, **after}
            if before.get(name) != after.get(name)
        ]
    refuse(folder, changes)


def refuse(folder: Any, changes: list[str]) -> None:
    if changes:
        raise OptionError(
            f"The run in {folder} cannot be resumed: {'; '.join(changes)}.\n"
            "Restore the original settings, or start a new run in another output_dir, with a "
            "checkpoint as its model if you like."
        )
