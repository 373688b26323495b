"""What a server is told when it starts. docs/server.md explains each setting."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str
    memory_limit_bytes: int
    queue_limit: int
    message_limit_bytes: int
    stall_seconds: float
    drain_delay_seconds: float
    drain_seconds: float
    shared_memory: bool
    token: str = field(repr=False)
    read_token: str = field(repr=False)
    store: str | None
    cache_dir: Path | None
    cache_limit_bytes: int | None
    tls_certificate: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    metrics_listen: str | None
    log_level: str
