"""Data sets on the Hub, which a small server on the loopback stands in for."""

import hashlib
import http.server
import io
import json
import socket
import threading
import time
import types
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest
from huggingface_hub import file_download

import igo_timm
from igo_timm._errors import IGOError
from tests.trainer.toys import Net

CARD = b"""---
configs:
- {config_name: pets, default: true, data_files: pets.parquet}
- {config_name: cars, data_files: cars.parquet}
---
"""
COMMITS = {"main": "a" * 40, "v1": "b" * 40}
# A session keeps the settings under which it was opened. Before version 1, the function had the other name.
close_session = getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the repository someone/things. Its front page is always down."""

    def respond(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/" or hub.failures:
            hub.failures -= bool(hub.failures) and "things" in path
            return self.send(503)
        if "someone/things" not in path:
            return self.send(404, error="RepoNotFound")
        action, revision, name = [*path.partition("someone/things")[2].split("/", 3)[1:], "", "", ""][:3]
        commit = COMMITS.get(revision or "main", revision)
        if commit not in hub.files:
            return self.send(404, error="RevisionNotFound")
        files = hub.files[commit]
        if action in ("tree", "paths-info") and not name:
            listing = [
                {"type": "file", "path": key, "size": len(x), "oid": tag(x)} for key, x in files.items()
            ]
            return self.send(200, json.dumps(listing).encode())
        if action in ("", "revision"):
            return self.send(200, json.dumps({"id": "someone/things", "sha": commit}).encode())
        if name not in files:
            return self.send(404, error="EntryNotFound", commit=commit)
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return self.send(200, files[name][int(first) : int(last) + 1 if last else None], commit=commit)

    do_GET = do_HEAD = do_POST = respond

    def send(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": tag(body),
            "X-Error-Code": error,
            "X-Repo-Commit": commit,
        }
        for key, value in headers.items():
            if value != "":
                self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(table, tmp_path, monkeypatch):
    def parquet(*names):
        stream = io.BytesIO()
        table(names * 10, size=(8, 8)).to_parquet(stream)
        return stream.getvalue()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.failures = 0
    server.files = {
        COMMITS["main"]: {"pets.parquet": parquet("cat", "dog"), "cars.parquet": parquet("bus", "van")},
        COMMITS["v1"]: {"pets.parquet": parquet("ant", "bee"), "cars.parquet": parquet("cab", "car", "gig")},
    }
    for files in server.files.values():
        files["README.md"] = CARD
    address = f"http://127.0.0.1:{server.server_port}"
    file_address = address + "/{repo_id}/resolve/{revision}/{filename}"
    for module, values in {
        datasets.config: {
            "HF_ENDPOINT": address,
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # These two would go to other hosts.
            "USE_PARQUET_EXPORT": False,
            "DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
        },
        huggingface_hub.constants: {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": file_address,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        },
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    # Before version 1, this module has a copy of the constant.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", file_address, raising=False)
    no_waits = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_waits)

    strays, resolve = [], socket.getaddrinfo

    def only_this_server(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            strays.append(host)
            raise OSError("only the test's own server may be reached")
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    monkeypatch.setenv("no_proxy", "*")
    close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    close_session()
    assert strays == []


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("settings", "classes"),
    [
        ({}, ["cat", "dog"]),
        ({"dataset_config": "cars"}, ["bus", "van"]),
        ({"dataset_revision": "v1"}, ["ant", "bee"]),
        ({"dataset_config": "cars", "dataset_revision": COMMITS["v1"]}, ["cab", "car", "gig"]),
    ],
)
def test_config_and_revision_choose_the_data(load, settings, classes):
    assert load("hfds/someone/things", **settings).info.class_names == classes


def test_a_passing_fault_is_retried(hub, load):
    hub.failures = 3
    assert load("someone/things").info.class_names == ["cat", "dog"]
    assert hub.failures == 0


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("someone/pets", {}, "'someone/pets' doesn't exist on the Hub"),
        ("someone/things", {"dataset_revision": "v9"}, "Revision 'v9' doesn't exist"),
        ("someone/things", {"dataset_config": "cats"}, "'cats' not found.*pets.*cars.*--dataset-config"),
    ],
)
def test_a_wrong_name_gets_the_hubs_reason(load, name, settings, reason):
    with pytest.raises(IGOError, match=reason):
        load(name, **settings)


@pytest.mark.parametrize("reason", ["HTTP 503", "Couldn't reach"])
def test_an_unreachable_hub_is_explained_in_one_line(hub, load, reason):
    hub.failures = 10**6
    if reason == "Couldn't reach":
        hub.shutdown()
        hub.server_close()
    with pytest.raises(IGOError, match=rf"\A[^\n]*{reason}[^\n]*Point --dataset at a local copy[^\n]*\Z"):
        load("someone/things")


def test_an_unreachable_hub_falls_back_on_the_cached_copy_of_that_revision_alone(hub, load, assert_same):
    newest, pinned = load("someone/things"), load("someone/things", dataset_revision="v1")
    hub.failures = 10**6
    assert_same(load("someone/things"), newest)
    assert_same(load("someone/things", dataset_revision="v1"), pinned)
    with pytest.raises(IGOError, match="HTTP 503"):
        load("someone/things", dataset_revision="v2")


@pytest.mark.usefixtures("hub")
def test_offline_mode_takes_the_cached_copy(load, assert_same, monkeypatch):
    online = load("someone/things", dataset_config="cars", dataset_revision="v1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert_same(load("someone/things", dataset_config="cars", dataset_revision="v1"), online)


@pytest.mark.usefixtures("hub")
@pytest.mark.filterwarnings("error:.*do nothing for local data")
def test_a_run_remembers_them_for_its_own_data_only(table, tmp_path):
    settings = {"dataset_config": "cars", "dataset_revision": "v1", "epochs": 1, "batch_size": 9}
    run = igo_timm.train(Net(), "someone/things", output=tmp_path / "run", method="lr", **settings)
    score = igo_timm.evaluate(run.output, model=Net())
    assert score["eval_loss"] == pytest.approx(run.metrics[-1]["eval_loss"])
    assert (
        igo_timm.evaluate(run.output, table(["cab", "gig"], first=900, size=(8, 8)), model=Net())[
            "eval_samples"
        ]
        == 2
    )
    with pytest.raises(IGOError, match="dataset_revision was 'v1'"):
        igo_timm.train(Net(), resume=run.output, dataset_revision="main")


def test_for_local_data_they_get_a_warning(pets, load):
    with pytest.warns(UserWarning, match="do nothing for local data"):
        load(pets(), dataset_revision="v1")
