"""Local fake servers for S3 and the Hugging Face Hub."""

import functools
import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import boto3
import pytest


@functools.cache
def _start_s3_server() -> str:
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    return f"http://127.0.0.1:{server.get_host_and_port()[1]}"


def create_s3_bucket(monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.setenv("AWS_ENDPOINT_URL", _start_s3_server())
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    name = f"test-{uuid.uuid4().hex}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@contextmanager
def serve_hub_files(
    files: dict[str, bytes], monkeypatch: pytest.MonkeyPatch, kind: str = "datasets"
) -> Iterator[str]:
    """Serve `files` as one repository of `kind`, "datasets" or "buckets", and yield its URI."""
    api_path = f"/api/{kind}/someone/cards"
    revision, hash_field = ("/main", "oid") if kind == "datasets" else ("", "xetHash")
    repository = {"id": "someone/cards", "private": False, "createdAt": "2026-01-01T00:00:00.000Z"}

    def list_entries(prefix: str = "") -> list[dict]:
        directories = {path.rpartition("/")[0] for path in files} - {""}
        entries = [{"type": "directory", "path": path, "oid": "0"} for path in directories] + [
            {"type": "file", "path": path, "size": len(data), hash_field: sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        return [entry for entry in entries if entry["path"].startswith(prefix)]

    class HubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            name = path.removeprefix(f"/{kind}/someone/cards/resolve{revision}/")
            directory = path.removeprefix(f"{api_path}/tree{revision}").lstrip("/")
            if path in (api_path, f"{api_path}/revision/main"):
                self.respond(200, repository | {"size": 0, "totalFiles": len(files)})
            elif name in files:
                first, last = self.headers["Range"].removeprefix("bytes=").split("-")
                self.respond(206, files[name][int(first) : int(last) + 1])
            elif not path.startswith(api_path):
                self.respond(404, {}, "RepoNotFound")
            elif matches := list_entries(f"{directory}/" if directory else ""):
                self.respond(200, matches)
            else:
                self.respond(404, {}, "EntryNotFound")

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            parameters = parse_qs(body) if kind == "datasets" else json.loads(body)
            self.respond(
                200, [entry for entry in list_entries() if entry["path"] in parameters["paths"]]
            )

        def respond(self, status, body, error_code=""):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Error-Code", error_code)
            self.end_headers()
            self.wfile.write(body)

    with _serve_hub(HubHandler, monkeypatch):
        yield f"hf://{kind}/someone/cards"


@contextmanager
def serve_model_files(
    files: dict[tuple[str, str], bytes], monkeypatch: pytest.MonkeyPatch
) -> Iterator[list[str]]:
    """Serve `files`, by repository and name, and yield the list of requested paths."""
    contents = {
        f"/{repository}/resolve/main/{name}": data for (repository, name), data in files.items()
    }
    requested_paths = []

    class ModelHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            content = contents.get(self.path, b"")
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("X-Error-Code", "" if content else "RepoNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", sha1(content).hexdigest())
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(contents.get(self.path, b""))

    with _serve_hub(ModelHandler, monkeypatch):
        yield requested_paths


@contextmanager
def _serve_hub(handler: type, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    from huggingface_hub import HfFileSystem, constants

    class QuietHandler(handler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), QuietHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The client derives both from HF_ENDPOINT, when it is imported.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # The environment's value may exceed the maximum socket timeout.
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        HfFileSystem.clear_instance_cache()  # A cached instance keeps its endpoint.
        try:
            yield
        finally:
            server.shutdown()
