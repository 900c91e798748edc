"""Models on the Hub, which is a server of the test's own."""

import hashlib
import http.server
import json
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from huggingface_hub import constants

from data_prep import UserError
from pipeline.model.loading.hub import snapshot
from pipeline.model.loading.pretrained import card_metadata, companion_files, fetch_model
from tests.helpers import run
from tests.pipeline.model.adapting import built, continuing, logits, stock
from tests.pipeline.model.loading.test_adapters import made_by_peft

NAME = "someone/model"
IDS = torch.arange(10, 34).view(2, 12)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves each revision of NAME from a folder. `failing` gives files another status."""
    state = SimpleNamespace(main=tmp_path / "main", early=tmp_path / "early", failing={})
    stock("gpt2", state.main)
    stock("gpt2", state.early, num_hidden_layers=1)
    (state.main / "1_Pooling").mkdir()
    (state.main / "1_Pooling" / "config.json").write_text("{}")
    (state.main / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]')
    (state.main / "README.md").write_text("---\nlicense: mit\n---\n")
    (state.main / "generation_config.json").write_text('{"top_k": 7, "do_sample": true}')
    commits = {"main": "a" * 40, "early": "b" * 40}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            revision, _, name = self.path.partition(f"/{NAME}/resolve/")[2].partition("/")
            revision = {commit: each for each, commit in commits.items()}.get(revision, revision)
            file = tmp_path / revision / name
            body = file.read_bytes() if file.is_file() else b""
            status = state.failing.get(name, 200 if file.is_file() else 404)
            self.send_response(status)
            self.send_header("X-Repo-Commit", commits.get(revision, "c" * 40))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            if status == 404 and name not in state.failing:
                self.send_header("X-Error-Code", "EntryNotFound" if revision in commits else "RevisionNotFound")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # between its retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        snapshot.cache_clear()
        yield state
        server.shutdown()


def test_what_was_fetched_serves_an_offline_run_and_its_export(hub, tmp_path, monkeypatch):
    fetch_model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(hub.main)
    export = run(tmp_path / "run", **continuing(NAME, train__steps=1)).model
    assert (export / "1_Pooling" / "config.json").exists() and "license: mit" in (export / "README.md").read_text()
    assert tf.GenerationConfig.from_pretrained(export).top_k == 7


@pytest.mark.parametrize(
    ("file", "status", "load"),
    [
        ("1_Pooling/config.json", 503, companion_files),
        ("README.md", 500, card_metadata),
        ("model.safetensors", 503, fetch_model),
        ("generation_config.json", 503, built),
        ("tokenizer.json", 429, built),
        ("config.json", 429, built),
    ],
)
def test_a_hub_that_fails_is_named_and_is_not_a_missing_file(hub, file, status, load):
    hub.failing[file] = status
    with pytest.raises(UserError, match=f"the Hub answered {status}"):
        load(NAME)


def test_a_routers_own_modules_are_carried(hub):
    (hub.main / "modules.json").write_text('[{"path": ""}, {"path": "1_Router"}]')
    (hub.main / "1_Router" / "query_0_Dense").mkdir(parents=True)
    (hub.main / "1_Router" / "query_0_Dense" / "config.json").write_text("{}")
    (hub.main / "1_Router" / "router_config.json").write_text('{"types": {"query_0_Dense": "Dense", "../..": "x"}}')
    expected = {"modules.json", "1_Router/router_config.json", "1_Router/query_0_Dense/config.json"}
    assert companion_files(NAME).keys() == companion_files(str(hub.main)).keys() == expected


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    hub.failing["README.md"] = 404
    assert card_metadata(NAME) == {}


def test_a_revision_pins_a_model_and_an_adapters_base(hub, tmp_path):
    early = tf.AutoModelForCausalLM.from_pretrained(hub.early)
    result = run(tmp_path / "run", **continuing(f"{NAME}@early", train__steps=1, optim__lr=0, model__lora__rank=2))
    exported = json.loads((result.model / "adapter" / "adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["revision"]) == (NAME, "early")
    assert torch.equal(logits(result.load_model(), IDS), logits(early, IDS))
    with pytest.raises(UserError, match=f"Cannot find '{NAME}@late'"):
        built(f"{NAME}@late")

    adapted = made_by_peft(hub.early, tmp_path / "adapter", fan_in_fan_out=True).eval()
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": NAME, "revision": "early"}))
    torch.testing.assert_close(logits(built(file.parent)[0], IDS), logits(adapted, IDS), atol=1e-4, rtol=1e-4)
