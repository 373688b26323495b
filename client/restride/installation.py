"""Says how to mend an installation whose engine cannot run.

The distributions `restride` and `restride-client` both ship this package. pip lets one overwrite the other's files, and
uninstalling either removes the files of both.
"""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from restride.errors import Error
from restride.reasons import Reason

_MEND = "run `pip uninstall --yes restride restride-client`, and then `pip install .` in a clone of Restride."


def has_engine() -> bool:
    _check_not_overwritten()
    with suppress(ModuleNotFoundError):
        return find_spec("restride_server") is not None
    return False


def check_engine_installed() -> None:
    if not has_engine():
        raise engine_not_installed()


def engine_not_installed() -> Error:
    return Error(
        Reason.ENGINE_NOT_INSTALLED,
        "only restride-client is installed, which has no engine and no server. Give a server's address (--server on "
        f"the command line). Or, to install the engine, {_MEND}",
    )


def _check_not_overwritten() -> None:
    """Refuses an engine whose half of this package has been replaced by another version of the client."""
    packages = Path(__file__).parents[1]
    if not any(packages.glob("restride_client-*.dist-info")):
        return
    # Only an installation with both distributions pays for these imports.
    from base64 import urlsafe_b64encode
    from hashlib import new
    from importlib.metadata import distributions

    for distribution in distributions(name="restride", path=[str(packages)]):
        for file in distribution.files or ():
            if file.parts[0] == "restride" and file.suffix == ".py" and file.hash:
                digest = new(file.hash.mode, file.read_binary()).digest()
                if urlsafe_b64encode(digest).decode().rstrip("=") != file.hash.value:
                    raise Error(
                        Reason.ENGINE_NOT_INSTALLED,
                        "both restride and restride-client are installed, and the client has overwritten files that "
                        f"the engine needs. restride includes the client, so keep only that one: {_MEND}",
                    )
