"""How to reach S3: obstore's settings, from the `AWS_*` variables and the profile that they name."""

import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from restride.errors import Error, printable

NO_KEYS = "There are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_KEY_VARIABLE = re.compile(r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION_)?TOKEN|WEB_IDENTITY.*|CONTAINER_.*)")
# obstore ignores the variables of these options once it is given any option.
_CLIENT_VARIABLE = re.compile(
    r"AWS_(ALLOW_(HTTP|INVALID_CERTIFICATES)|PROXY_(URL|EXCLUDES|CA_CERTIFICATE)|(CONNECT_|READ_|POOL_IDLE_)?TIMEOUT"
    r"|HTTP[12]_ONLY|POOL_MAX_IDLE_PER_HOST|USER_AGENT)"
)
_ENDPOINT = re.compile(r"(https?://(?:[^/]*@)?)([^/]+)(.*)", re.IGNORECASE)
_IP_ADDRESS = re.compile(r"([\d.]+|\[.*\])(:\d+)?")
# botocore renews keys that have less than 10 minutes left.
_KEYS_LAST = timedelta(minutes=9)


def store_settings(bucket: str, secrets: dict[str, str], refusal: Callable[[str], Error]) -> dict[str, Any]:
    """The keywords of an `S3Store`. `secrets` gets what no message may show, by name, now and as keys are renewed."""
    variables = {name: value for name, value in os.environ.items() if value and name.startswith("AWS_")}
    secrets.update({name: value for name, value in variables.items() if _KEY_VARIABLE.fullmatch(name)})
    if name := next((name for name, value in secrets.items() if not value.isprintable()), None):
        raise refusal(f"{name} holds a line break or another control character. Remove it.")
    is_public = _is_true(variables.get("AWS_SKIP_SIGNATURE"))
    profile, provider = _profile(secrets, refusal, is_public) if "AWS_PROFILE" in variables else ({}, None)
    if _is_true(variables.get("AWS_EC2_METADATA_DISABLED")) and not (secrets or is_public):
        raise refusal(NO_KEYS)

    def setting(key: str, *names: str) -> str:
        return next(filter(None, map(variables.get, names)), profile.get(key) or "")

    endpoint = setting("endpoint", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    is_virtual = _is_true(setting("virtual", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"))
    options: dict[str, Any] = {
        "allow_http": (is_http := endpoint.lower().startswith("http://")),
        "timeout": timedelta(seconds=60),
        # With no keys, obstore asks for the machine's role, and off EC2 nothing may answer.
        "connect_timeout": timedelta(seconds=3 if secrets or is_public else 1),
    }
    options |= {name[4:].lower(): value for name, value in variables.items() if _CLIENT_VARIABLE.fullmatch(name)}
    if is_http and not _is_true(options["allow_http"]):
        raise refusal("The endpoint starts with http://, but AWS_ALLOW_HTTP forbids that. Use https://, or unset it.")
    if endpoint:
        if not (re.fullmatch("[!-~]+", endpoint) and (parts := _ENDPOINT.fullmatch(endpoint.rstrip("/")))):
            raise refusal("The endpoint is no URL. Expected AWS_ENDPOINT_URL to start with https:// or http://.")
        # obstore expects the bucket to be in the host's name already. An IP address has no room for it.
        is_virtual = is_virtual and not _IP_ADDRESS.fullmatch(parts[2])
        lacks_bucket = is_virtual and not parts[2].startswith(f"{bucket}.")
        endpoint = f"{parts[1]}{bucket}.{parts[2]}{parts[3]}" if lacks_bucket else parts[0]
    named = {"aws_endpoint_url_s3": endpoint, "region": setting("region", "AWS_REGION", "AWS_DEFAULT_REGION")}
    config: dict[str, Any] = {key: value for key, value in named.items() if value}
    # Objects are deleted one at a time, and not every server has the bulk request.
    config |= {"virtual_hosted_style_request": is_virtual, "disable_bulk_delete": True}
    # A request that has timed out is tried again only inside this window.
    retries = {"max_retries": 4, "retry_timeout": timedelta(seconds=600 if "AWS_TIMEOUT" in variables else 150)}
    return {"config": config, "client_options": options, "retry_config": retries, "credential_provider": provider}


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "y", "on")


def _profile(
    secrets: dict[str, str], refusal: Callable[[str], Error], is_public: bool
) -> tuple[dict[str, Any], Callable[[], object] | None]:
    """Its settings, and what gives its current keys. Keys in the variables come first, as in AWS's tools."""
    try:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ModuleNotFoundError:
        raise refusal("AWS_PROFILE needs botocore. Install the extra s3, as in restride[s3].") from None

    def current_keys(credentials: Any) -> dict[str, object]:
        keys = credentials.get_frozen_credentials()
        named = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, "token": keys.token}
        secrets.update({f"the profile's {name}": value for name, value in named.items() if value})
        return {**named, "expires_at": datetime.now(UTC) + _KEYS_LAST}

    try:
        own = (session := Session()).get_scoped_config()
        if credentials := None if is_public else session.get_credentials():
            current_keys(credentials)
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise refusal(f"AWS_PROFILE cannot be used: {printable(str(error)[:600])}") from None
    service = session.full_config.get("services", {}).get(own.get("services"), {}).get("s3", {})
    settings = {
        "endpoint": service.get("endpoint_url") or own.get("endpoint_url"),
        "region": own.get("region"),
        "virtual": (own.get("s3") or {}).get("addressing_style") == "virtual",
    }
    return settings, partial(current_keys, credentials) if credentials else None
