"""`push_to_hub`: uploads a finished model, with a card that says how it was made."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCardData,
    get_token,
)
from ruamel.yaml import YAML

import graftwork as gw


@contextmanager
def _reraised_as(kind: type[gw.GraftworkError], problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's own, its HTTP library's, and ValueError
        # Not chained: a traceback would show the error as it was.
        raise kind(f"{problem}: {_without_secrets(str(error)):.500}\n{remedy}") from None


def _without_secrets(text: str) -> str:
    """The client's errors quote addresses, whose queries sign uploads, and malformed headers."""
    text = re.sub(r"(?<=://)[^\s/]*@|\?[^\s'\"]*=[^\s'\"]*|(?<=Bearer )[^'\"]+", "", text)
    with suppress(OSError, ValueError):
        if token := get_token():
            text = text.replace(token, "<token>")
    return text.strip()


@gw.hookimpl
def graftwork_event(event: gw.Event, settings: gw.Settings, resources: gw.Resources) -> None:
    if not settings.push_to_hub:
        return
    private = settings.hub_private_repo
    if event.name == "prepare":  # before training, so that a token that cannot write costs nothing
        name = settings.hub_model_id or event.output_dir.resolve().name
        remedy = "Log in with `hf auth login`, and check hub_model_id."
        with _reraised_as(gw.OptionError, f'The repository "{name}" cannot be created', remedy):
            # For a repository that exists, this checks neither the token nor `private`.
            made = HfApi().create_repo(name, private=private, exist_ok=True)
        resources["repository"] = made.repo_id
        _check(made.repo_id, private, gw.OptionError, "")
    elif event.name == "close" and event.error is None:
        _push(resources["repository"], private, event.output_dir, event.record)


def _check(repository: str, private: bool | None, kind: type[gw.GraftworkError], then: str) -> None:
    api = HfApi()
    remedy = f"Log in with `hf auth login` and a token that has write access.{then}"
    with _reraised_as(kind, f'The repository "{repository}" cannot be written to', remedy):
        api.auth_check(repository, write=True)
        is_exposed = private and not api.repo_info(repository).private
    if is_exposed:
        raise kind(
            f'hub_private_repo is set, but "{repository}" exists and is public.\n'
            f"Make it private in its settings, or choose another hub_model_id.{then}"
        )


def _push(repository: str, private: bool | None, folder: Path, record: Mapping[str, Any]) -> None:
    text = card(repository, record.get("stage_records", [record])).encode(errors="backslashreplace")
    # Not run.json, whose data report quotes local paths, and no checkpoint.
    named = [folder / name for name in (*record["files"], "metrics.jsonl")]
    found = (file for path in named for file in (path, *path.rglob("*")) if file.is_file())
    files: dict[str, Any] = {file.relative_to(folder).as_posix(): file for file in found}
    files["README.md"] = text
    api = HfApi()
    remedy = f"The model is saved in {folder}. Rerun with --resume to upload it."
    with _reraised_as(gw.TrainingError, f"Writing the model card in {folder} failed", remedy):
        if not (folder / "README.md").exists():
            (folder / "README.md").write_bytes(text)
    _check(repository, private, gw.TrainingError, f" {remedy}")  # training may have taken days
    with _reraised_as(gw.TrainingError, f"Uploading to {repository} failed", remedy):
        changes: list[Any] = [CommitOperationAdd(name, file) for name, file in files.items()]
        earlier = {*api.list_repo_files(repository)} - files.keys()
        changes += [CommitOperationDelete(name) for name in earlier if gw.is_model_file(name)]
        api.create_commit(repository, changes, commit_message="Upload the trained model")
    print(f"Uploaded to {repository}.", file=sys.stderr)


def _public(value: Any) -> Any:
    """Without the folders of this machine."""
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, str) and value.startswith("<"):
        return re.sub(r" /.*/", " ", value)
    if isinstance(value, str):  # a file, `file.py:function` or a pattern
        parent = os.path.dirname(os.path.expanduser(value).partition("*")[0]).rstrip(os.sep)
        return Path(value).name if os.path.isdir(parent) else value
    return value


def _fenced(content: Mapping[str, Any]) -> str:
    """As YAML, in a fence that nothing inside can close."""
    stream, yaml = io.StringIO(), YAML()
    yaml.dump(json.loads(json.dumps(content)), stream)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", stream.getvalue()))])
    return f"{fence}yaml\n{stream.getvalue()}{fence}"


def card(repository: str, records: list[dict[str, Any]]) -> str:
    recipes = [
        {
            name: _public(r["options"][name])
            for name in r["given"]
            if name not in gw.Settings.operational
        }
        for r in records
    ]
    algorithms = [re.sub(r"[^\w.-]", "_", record["algorithm"]) for record in records]
    model = records[0]["options"]["model"]
    on_hub = re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model) and not os.path.exists(model)
    header = ModelCardData(
        base_model=model if on_hub else None,
        library_name="peft" if "adapter_config.json" in records[-1]["files"] else "transformers",
        tags=list(dict.fromkeys(["graftwork", *algorithms])),
    )
    recipe, command = recipes[0], f"graftwork train {algorithms[0]}"
    if len(records) > 1:
        start = {"model": recipe["model"]}
        own = [{k: v for k, v in r.items() if k != "model" and v is not None} for r in recipes]
        stages = [{"algorithm": a, **r} for a, r in zip(algorithms, own, strict=True)]
        recipe, command = {**start, "stages": stages}, "graftwork train"
    packages = {name: v for record in records for name, v in record["packages"].items()}
    # run_folder/aside.py recognises a card by the words "Trained with Graftwork: ".
    return (
        f"---\n{header.to_yaml()}\n---\n\n# {repository.rpartition('/')[2]}\n\n"
        f"Trained with Graftwork: {', then '.join(algorithms)}.\n\n## Recipe\n\n"
        f"`{command} --config recipe.yaml --output_dir out`, with this recipe.yaml:\n\n"
        f"{_fenced(recipe)}\n\n## Versions\n\n{_fenced(packages)}\n"
    )
