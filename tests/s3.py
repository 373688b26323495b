"""A real S3 server on loopback: SeaweedFS, with made-up keys."""

import http.client
import json
import secrets
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.servers import free_ports, wait_until

BUCKET, KEY, SECRET, REGION = "models", "madeup", "madeupsecret", "us-east-1"
_PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@dataclass
class S3:
    process: subprocess.Popen
    endpoint: str

    @property
    def environment(self):
        return environment_for(self.endpoint)

    def new_store(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def upload(self, path, url=None):
        """Copies a file or a folder, and gives its URL."""
        from obstore.store import S3Store

        settings = {"endpoint": self.endpoint, "access_key_id": KEY, "secret_access_key": SECRET, "region": REGION}
        settings["aws_endpoint_url_s3"] = self.endpoint  # The variable of this name may point at a proxy.
        store = S3Store(BUCKET, config=settings, client_options={"allow_http": True})
        url = url or f"{self.new_store()}/{path.name}"
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            store.put(Path(url.removeprefix(f"s3://{BUCKET}/"), file.relative_to(path)).as_posix(), file)
        return url


def environment_for(endpoint):
    """With an endpoint, both keys and a region, a client has no cause to ask any other address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _put(url):
    signing = ["--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{KEY}:{SECRET}"]
    command = ["curl", "--silent", "--fail", "--noproxy", "*", "--max-time", "10", *signing, "-X", "PUT", url]
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def start_s3(weed="weed"):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    ports = dict(zip(_PORT_FLAGS, free_ports(len(_PORT_FLAGS)), strict=True))
    with tempfile.TemporaryDirectory(prefix="restride-s3-") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=32", "-s3"]
        command += ["-s3.port.iceberg=0", "-s3.config=s3.json", *(f"{flag}={port}" for flag, port in ports.items())]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
                wait_until(lambda: _put(f"{endpoint}/{BUCKET}"), 60)
                yield S3(process, endpoint)
            finally:
                process.kill()


class Proxy(ThreadingHTTPServer):
    """Stands before the server, counts what is read, and can add latency or answer in its place."""

    request_queue_size = 256

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.behind, self.endpoint = endpoint.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.latency_seconds, self.lock = 0, threading.Lock()
        self.intercept = lambda request: None
        """May give a status, a body and any headers to answer with."""
        self.reset()

    def reset(self):
        self.requests = self.read_bytes = self.in_flight = self.most_in_flight = 0

    def handle_error(self, request, address):
        """A client may hang up at any time."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, behind = "HTTP/1.1", True, None

    def do_GET(self):
        proxy = self.server
        with proxy.lock:
            proxy.requests, proxy.in_flight = proxy.requests + 1, proxy.in_flight + 1
            proxy.most_in_flight = max(proxy.most_in_flight, proxy.in_flight)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(proxy.latency_seconds)
        if own := proxy.intercept(self):
            status, body, *headers = *own, ("Content-Length", len(own[1]))
        else:
            self.behind = self.behind or http.client.HTTPConnection(proxy.behind)
            self.behind.request(self.command, self.path, self.body or None, headers=dict(self.headers))
            answer = self.behind.getresponse()
            status, body = answer.status, answer.read()
            headers = [(name, value) for name, value in answer.getheaders() if name != "Transfer-Encoding"]
            headers += [("Content-Length", len(body))] if answer.chunked else []
        with proxy.lock:
            proxy.read_bytes, proxy.in_flight = proxy.read_bytes + len(body), proxy.in_flight - 1
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def finish(self):
        with suppress(AttributeError):
            self.behind.close()
        super().finish()


@contextmanager
def start_proxy(endpoint):
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
