"""The grpc.aio server."""
