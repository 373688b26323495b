"""The Restride engine and its gRPC server."""
