"""Serves routes.yaml to Traefik, with one server for each address that the given names have now.

Docker's DNS answers a service's name with all its containers. Traefik would send every call to the first of them, and
its own Docker provider needs the Docker socket, which gives root on the host.
"""

import argparse
import json
import socket
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template

ROUTES = Path(__file__).with_name("routes.yaml")


def host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host, int(port)


def routes(names: Sequence[tuple[str, int]]) -> str:
    urls = set()
    for host, port in names:
        # A service with no running container has no name.
        with suppress(socket.gaierror):
            urls |= {f"h2c://{found[4][0]}:{port}" for found in socket.getaddrinfo(host, port, socket.AF_INET)}
    # DNS shuffles its answers, and any change makes Traefik forget which servers are unhealthy.
    servers = [{"url": url} for url in sorted(urls)]
    return Template(ROUTES.read_text()).safe_substitute(servers=json.dumps(servers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", type=host_and_port, required=True, metavar="HOST:PORT")
    parser.add_argument("names", type=host_and_port, nargs="+", metavar="NAME:PORT")
    arguments = parser.parse_args()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = routes(arguments.names).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(arguments.listen, Handler) as server:
        print(f"listening on {arguments.listen[0]}:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
