"""The call that describes the engine."""

from restride.remote.protocol.operations import GET_SERVER_INFO
from restride.remote.transport.interface import Session
from restride.v1.service_pb2 import GetServerInfoRequest, GetServerInfoResponse


def server_info(session: Session) -> GetServerInfoResponse:
    """Describes the engine that answers this client's calls.

    Returns:
        Its version, features, limits, memory budget, kernel and number of threads.

    Raises:
        restride.Error: No server can be reached, or it refuses this client's token.

    Example:
        >>> import restride
        >>> restride.connect().server_info().version == restride.__version__
        True
    """
    return session.invoke(GET_SERVER_INFO, GetServerInfoRequest())[0]
