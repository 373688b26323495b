"""The transport of a client that has neither a server nor an engine. It can still plan."""

from typing import NoReturn

from restride.installation import engine_not_installed


def _refuse(*arguments: object) -> NoReturn:
    raise engine_not_installed()


class AbsentTransport:
    invoke = allocate = engine = models = can_carry = staticmethod(_refuse)

    def bind(self, call: object) -> None:
        return None

    def close(self) -> None:
        """It holds nothing."""
