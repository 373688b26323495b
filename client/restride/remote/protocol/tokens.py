"""The bearer token, read the same way by client and server."""

import os

from restride.errors import InputError
from restride.reasons import Reason


def token_variable(name: str) -> str:
    """An empty variable is unset. White space alone is more likely a secret that went missing."""
    token = os.environ.get(name, "")
    if token and not token.strip():
        raise InputError(Reason.INVALID_TOKEN, f"{name} holds only white space. Set it to the token, or unset it.")
    return token


def bearer(token: str) -> str | None:
    """The value of the `authorization` header, or None for no token. A file's trailing newline is no part of one."""
    if not isinstance(token, str):
        raise InputError(Reason.INVALID_TOKEN, f"the token is of type {type(token).__name__}. Expected a string.")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(
            Reason.INVALID_TOKEN, "the token has characters that no header can hold. Expected printable ASCII."
        )
    return f"Bearer {token}" if token else None
