"""What both ends know of the handshake that hands over shared memory. docs/rpc.md specifies it."""

SOCKET_PREFIX = "restride-"
SECRET_BYTES = 16
"""The length of a ticket, a proof and a segment's key."""
HANDSHAKE_SECONDS = 5.0
