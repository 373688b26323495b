"""Gets tensors ready for the device that will run them. Start with `connect()`."""

from importlib import import_module
from typing import TYPE_CHECKING

from restride.version import __version__ as __version__

if TYPE_CHECKING:
    from restride.client import AsyncClient, Client, connect, connect_async
    from restride.device import ConvertedDevice, Device, DeviceType
    from restride.errors import Error, InputError
    from restride.files.load import load
    from restride.filled import Evidence, Filled
    from restride.pack import Pack
    from restride.tensor import Quantization, Tensor
    from restride.transport.tls import Tls
    from restride.v1.device_pb2 import DeviceOption
    from restride.v1.pack_pb2 import Manifest
    from restride.workflows.verify import verify


__all__ = [
    "AsyncClient",
    "Client",
    "ConvertedDevice",
    "Device",
    "DeviceOption",
    "DeviceType",
    "Error",
    "Evidence",
    "Filled",
    "InputError",
    "Manifest",
    "Pack",
    "Quantization",
    "Tensor",
    "Tls",
    "connect",
    "connect_async",
    "load",
    "verify",
]

# Each name is imported on first use, so that the command line and the bare stubs start quickly.
_MODULES = {
    "client": ("AsyncClient", "Client", "connect", "connect_async"),
    "device": ("ConvertedDevice", "Device", "DeviceType"),
    "errors": ("Error", "InputError"),
    "files.load": ("load",),
    "filled": ("Evidence", "Filled"),
    "pack": ("Pack",),
    "tensor": ("Quantization", "Tensor"),
    "transport.tls": ("Tls",),
    "v1.device_pb2": ("DeviceOption",),
    "v1.pack_pb2": ("Manifest",),
    "workflows.verify": ("verify",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"restride.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'restride' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
