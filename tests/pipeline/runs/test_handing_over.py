import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from data_prep import open_corpus
from pipeline.runs.exporting.card import model_card
from pipeline.runs.locate import locate
from tests.helpers import CORPUS, command, run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, run(out, data__path=None, data__sources=[{"path": str(CORPUS), "name": "a|`\n<b>"}])


@pytest.mark.slow
def test_the_card_states_the_facts_and_no_text_or_path(finished, tmp_path):
    out, first = finished
    card, corpus = ModelCard.load(out / "model" / "README.md"), open_corpus(CORPUS)
    assert (card.data.pipeline_tag, card.data.base_model) == ("fill-mask", None)
    stated = dict(re.findall(r"^\| `([^`]*)` \| `([^`]*)` \|$", card.text, re.MULTILINE))
    name = r"a\|' <b>"
    expected = {
        f"{name}.fingerprint": corpus.fingerprint,
        f"{name}.tokens.train": "14530",
        f"{name}.documents.train": "293",
        "optim.lr": "0.001",
        "versions.torch": torch.__version__,
        "versions.transformers": transformers.__version__,
    }
    assert expected.items() <= stated.items()
    assert f"| `eval/loss` | `{first.history[0]['eval/loss']:.6g}` | `{first.metrics['eval/loss']:.6g}` |" in card.text
    tokenizer = corpus.load_tokenizer()
    assert not any(tokenizer.decode(ids[:20]) in card.text for ids in corpus.documents() if len(ids) >= 20)

    second = run(tmp_path, model__type=None, model__config={}, model__name=str(first.model), train__steps=1)
    text = (second.model / "README.md").read_text()
    assert f"Trained from the local model of `{out.name}`" in text and "base_model" not in text
    assert not any(str(path) in text for path in (out, tmp_path, CORPUS.parent))


def test_a_card_names_a_hub_base_also_from_the_first_releases_checkpoint():
    state = locate(CORPUS.with_name("checkpoint-v1")).checkpoint().state
    state.run.settings["model.name"] = "google-t5/t5-small"
    assert ModelCard(model_card(state)).data.base_model == "google-t5/t5-small"


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub as an upload of small files needs."""

    def do_GET(self):
        self.reply({"id": "lab/notes", "private": self.server.private})

    def do_POST(self):
        body, hub, home = self.rfile.read(int(self.headers["Content-Length"])), self.server, self.server.address
        if self.headers["Authorization"] != "Bearer good" and "validate" not in self.path:
            self.reply({"error": "Invalid credentials"}, 400)
        elif self.path == "/api/repos/create":
            status, asked = 200 if hub.private is None else 409, json.loads(body)
            if hub.private is None:
                hub.private = bool(asked.get("private") or asked.get("visibility") == "private")
            self.reply({"url": f"{home}/lab/notes"}, status)
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [file | modes for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply({"commitUrl": f"{home}/lab/notes/commit/abc", "commitOid": "abc"})
        else:
            self.reply({})

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private, server.files, server.address = None, {}, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "good")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("public", [False, True])
def test_push_uploads_the_export_alone(finished, hub, tmp_path, public):
    assert command("export", finished[0], "--out", tmp_path, "--push", "lab/notes", *["--public"] * public) == 0
    assert hub.private is not public
    assert hub.files == {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert {"README.md", "model.safetensors", "tokenizer.json"} <= hub.files.keys()


def test_push_takes_the_users_card_but_not_their_notes(finished, hub):
    arguments = ["export", finished[0], "--dtype", "fp16"]
    assert command(*arguments) == 0
    (export,) = finished[0].glob("exports/*-fp16")
    exported = {file.name for file in export.iterdir()}
    for name in ("README.md", "notes.txt"):
        (export / name).write_text("mine")
    assert command(*arguments, "--push", "lab/notes") == 0
    assert hub.files.keys() == exported and hub.files["README.md"] == b"mine"


def test_public_says_that_a_private_repository_stays_private(finished, hub, tmp_path, capsys):
    hub.private = True
    assert command("export", finished[0], "--out", tmp_path, "--push", "lab/notes", "--public") == 0
    assert "lab/notes exists and stays private" in capsys.readouterr().err
    assert hub.private and "model.safetensors" in hub.files


def test_push_refuses_a_public_repository_and_explains_a_failure(finished, hub, monkeypatch, capsys):
    hub.private = False
    assert command("export", finished[0], "--push", "lab/notes") == 2
    assert "exists and is public" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", "stale")
    assert command("export", finished[0], "--push", "lab/notes", "--public") == 2
    assert "hf auth login" in capsys.readouterr().err and not hub.files


def test_push_keeps_back_an_adapter_that_names_a_local_path(pretrained, hub, tmp_path, capsys):
    start = {"model__type": None, "model__config": {}, "model__name": str(pretrained("bert"))}
    run(tmp_path / "run", **start, model__lora__rank=2, train__steps=1)
    assert command("export", tmp_path / "run", "--push", "lab/notes") == 0
    assert "The adapter is not uploaded" in capsys.readouterr().err
    assert "model.safetensors" in hub.files
    assert not any(start["model__name"].encode() in content for content in hub.files.values())
