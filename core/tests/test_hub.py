"""`push_to_hub`, through the real client, against a stand-in for the Hub on loopback."""

import base64
import json
import re
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import tiny
import torch
import transformers
from ruamel.yaml import YAML

import graftwork as gw


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("/auth-check/write"):
            return self.answer(200 if self.may_write() else 403, {})
        if re.fullmatch("/api/models/someone/[^/]+", self.path):
            return self.answer(200, {"id": self.path[12:], "private": self.server.private})
        listing = [
            {"type": "file", "path": f.name, "size": 1, "oid": "0"}
            for f in self.server.folder.iterdir()
        ]
        return self.answer(200 if "/tree/" in self.path else 404, listing)

    def may_write(self):
        return self.headers["Authorization"] == "Bearer secret"

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        address, status, reply = f"http://127.0.0.1:{hub.server_port}", 200, {}
        if not self.may_write():
            status = 403 if self.headers["Authorization"] == "Bearer read-only" else 401
        elif self.path == "/api/repos/create":
            hub.created = json.loads(body)
            reply = {"url": f"{address}/someone/{hub.created['name']}"}
            if hub.private is None:
                hub.private = (
                    hub.created.get("private") or hub.created.get("visibility") == "private"
                )
            else:
                status = 409
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [{"path": f["path"], **plain} for f in json.loads(body)["files"]]}
        elif "/commit/" in self.path and hub.refuses:
            status, reply = 400, {"error": hub.refuses}
        elif "/commit/" in self.path:
            for entry in map(json.loads, body.splitlines()):
                file = hub.folder / entry["value"].get("path", "")
                if entry["key"] == "file":
                    file.write_bytes(base64.b64decode(entry["value"]["content"]))
                elif entry["key"] == "deletedFile":
                    file.unlink()
            reply = {"commitUrl": f"{address}/someone/x/commit/0", "commitOid": "0"}
        elif self.path != "/api/validate-yaml":
            status = 404
        self.answer(status, reply)

    def answer(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.refuses = tmp_path / "hub", False
    server.private = None  # until the repository exists
    server.folder.mkdir()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def options(tmp_path, model_folder):
    (tmp_path / "rows.json").write_text('[{"prompt": "q", "completion": "yes"}]')
    inputs = {"model": model_folder, "dataset": tmp_path / "rows.json", "max_steps": 2}
    return {**inputs, "output_dir": tmp_path / "mine", "push_to_hub": True}


def blocks(hub):
    card = (hub.folder / "README.md").read_text()
    return [YAML().load(text) for _, text in re.findall(r"(?ms)^(`{3,})yaml\n(.*?)^\1$", card)]


def test_the_model_arrives_with_its_recipe_and_versions_and_nothing_private(hub, options, tmp_path):
    prompt = "```\n# Not a heading\n<script>"
    run = gw.train("sft", **options, system_prompt=prompt, save_steps=1, hub_private_repo=True)
    assert hub.created["name"] == "mine"
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    pushed = transformers.AutoModelForCausalLM.from_pretrained(hub.folder)
    assert torch.equal(tiny.weights(pushed), tiny.weights(run.model).to(pushed.dtype))
    recipe, versions = blocks(hub)
    model = options["model"].name
    assert recipe == {
        "model": model,
        "dataset": "rows.json",
        "max_steps": 2,
        "system_prompt": prompt,
    }
    assert {"graftwork", "graftwork-sft", "torch"} <= versions.keys()
    assert huggingface_hub.ModelCard.load(hub.folder / "README.md").data.tags == [
        "graftwork",
        "sft",
    ]
    for file in hub.folder.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file


def test_stages_are_pushed_once_with_every_recipe(hub, options):
    stages = [{"algorithm": "sft"}, {"algorithm": "sft", "loss_type": "dft"}]
    gw.train(stages=stages, hub_model_id="someone/both", **options)
    assert hub.created["name"] == "both"
    assert [stage.get("loss_type") for stage in blocks(hub)[0]["stages"]] == [None, "dft"]
    assert (hub.folder / "model.safetensors").exists()


def test_an_earlier_model_leaves_the_repository_and_other_files_stay(hub, options, tmp_path):
    gw.train("sft", use_peft=True, **options)
    (hub.folder / "notes.txt").write_text("mine")
    (hub.folder / "tokenizer.model").write_text("another model's")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/README.md").write_text("mine")
    gw.train("sft", **{**options, "output_dir": tmp_path / "full", "dataset": tmp_path / "r*.json"})
    assert not list(hub.folder.glob("adapter*"))
    assert not (hub.folder / "tokenizer.model").exists()
    assert blocks(hub)[0]["dataset"] == "r*.json"
    assert (hub.folder / "notes.txt").read_text() == (tmp_path / "full/README.md").read_text()


def test_a_wrong_token_is_found_before_training(hub, options, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(gw.OptionError, match="hf auth login"):
        gw.train("sft", **options)
    assert not options["output_dir"].exists()


def test_a_failed_upload_is_made_good_by_resume(hub, options):
    hub.refuses = "No room"
    with pytest.raises(gw.TrainingError, match="The model is saved"):
        gw.train("sft", use_peft=True, **options)
    hub.refuses = False
    gw.train("sft", use_peft=True, resume=True, callbacks=lambda event: 1 / 0, **options)
    assert (hub.folder / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("token", "private", "message"),
    [
        ("read-only", None, "a token that has write access"),
        ("secret", True, "exists and is public"),
    ],
)
def test_an_existing_repository_is_checked_before_training(
    hub, options, monkeypatch, token, private, message
):
    hub.private = False
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(gw.OptionError, match=message):
        gw.train("sft", hub_model_id="someone/old", hub_private_repo=private, **options)
    assert not options["output_dir"].exists()


def test_a_repository_that_became_public_during_training_gets_nothing(hub, options):
    def publish(event):
        hub.private = False

    with pytest.raises(gw.TrainingError, match=r"(?s)is public.*The model is saved"):
        gw.train("sft", hub_private_repo=True, callbacks=publish, **options)
    assert not list(hub.folder.iterdir())
    assert (options["output_dir"] / "model.safetensors").exists()


def test_no_secret_is_in_an_error_or_in_the_uploaded_files(hub, options):
    hidden = "SESAME"
    options["model_init_kwargs"] = {"token": hidden}
    hub.refuses = f"PUT https://me:{hidden}@store/x?signature={hidden} failed for secret"
    with pytest.raises(gw.TrainingError, match="store/x failed for <token>") as caught:
        gw.train("sft", use_peft=True, **options)
    assert hidden not in "".join(traceback.format_exception(caught.value))
    hub.refuses = False
    gw.train("sft", use_peft=True, resume=True, **options)
    assert [f.name for f in hub.folder.iterdir() if hidden.encode() in f.read_bytes()] == []
