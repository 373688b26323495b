"""An aiohttp service that calls Restride: POST a .npy file, and get it back in another layout.

    python examples/async_service.py [--server HOST:PORT] [--port 8080]
    curl --data-binary @in.npy -o out.npy 'http://127.0.0.1:8080/layout?from=NCHW&to=NHWC'

Without --server the engine runs in this process. With it, restride-client and aiohttp are all that it needs.
"""

import argparse
import io
import os
import socket
from collections.abc import AsyncIterator

import numpy as np
from aiohttp import web

import restride

CLIENT = web.AppKey("restride", restride.AsyncClient)


async def change_layout(request: web.Request) -> web.Response:
    try:
        array = np.lib.format.read_array(io.BytesIO(await request.read()), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        return web.json_response({"reason": "NOT_NPY", "message": str(error)}, status=400)
    source, target = request.query.get("from", "NCHW"), request.query.get("to", "NHWC")
    try:
        result = await request.app[CLIENT].convert_layout(array, source, target)
    except restride.Error as error:
        # The SDK has already tried again wherever that could help.
        status = 400 if isinstance(error, ValueError) else 503
        return web.json_response({"reason": error.reason, "message": error.message}, status=status)
    file = io.BytesIO()
    np.save(file, result)
    file.seek(0)
    return web.Response(body=file, content_type="application/octet-stream")


def make_app(server: str | None) -> web.Application:
    async def keep_client(app: web.Application) -> AsyncIterator[None]:
        # All requests share one client, and with it the connections.
        async with restride.connect_async(server, timeout=10) as client:
            app[CLIENT] = client
            yield

    app = web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(keep_client)
    app.router.add_post("/layout", change_layout)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", default=os.environ.get("RESTRIDE_SERVER") or None, metavar="HOST:PORT")
    parser.add_argument("--port", type=int, default=8080, help="0 picks one")
    arguments = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", arguments.port))
    print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    # A caller that hangs up cancels its handler, and with it the call to Restride.
    web.run_app(make_app(arguments.server), sock=listener, handler_cancellation=True, print=None)


if __name__ == "__main__":
    main()
