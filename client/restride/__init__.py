"""Gets tensors ready for the device that will run them. Start with `connect()`."""

from importlib import import_module
from typing import TYPE_CHECKING

from restride.version import __version__ as __version__

if TYPE_CHECKING:
    from restride.api.client import AsyncClient, AsyncPublisher, Client, connect, connect_async
    from restride.api.embedded import convert, diff, draft, prepare
    from restride.api.fill import Evidence, Filled
    from restride.api.load import load, verify
    from restride.api.packing import Pack
    from restride.api.store.fetching import Weights
    from restride.api.store.publishing import Publisher
    from restride.api.store.versions import VersionInfo
    from restride.compare.diff import Diff, TensorDiff
    from restride.compare.draft import Draft
    from restride.errors import Error, InputError
    from restride.pipeline.options import Options
    from restride.reasons import Reason
    from restride.remote.transport.channels import Tls
    from restride.tensors.device import ConvertedDevice, Device, DeviceType
    from restride.tensors.tensor import Quantization, Tensor
    from restride.v1.device_pb2 import DeviceOption
    from restride.v1.pack_pb2 import Manifest


__all__ = [
    "AsyncClient",
    "AsyncPublisher",
    "Client",
    "ConvertedDevice",
    "Device",
    "DeviceOption",
    "DeviceType",
    "Diff",
    "Draft",
    "Error",
    "Evidence",
    "Filled",
    "InputError",
    "Manifest",
    "Options",
    "Pack",
    "Publisher",
    "Quantization",
    "Reason",
    "Tensor",
    "TensorDiff",
    "Tls",
    "VersionInfo",
    "Weights",
    "connect",
    "connect_async",
    "convert",
    "diff",
    "draft",
    "load",
    "prepare",
    "verify",
]

# Each name is imported on first use, so that the command line and the bare stubs start quickly.
_MODULES = {
    "api.client": ("AsyncClient", "AsyncPublisher", "Client", "connect", "connect_async"),
    "tensors.device": ("ConvertedDevice", "Device", "DeviceType"),
    "api.embedded": ("convert", "diff", "draft", "prepare"),
    "compare.diff": ("Diff", "TensorDiff"),
    "compare.draft": ("Draft",),
    "pipeline.options": ("Options",),
    "errors": ("Error", "InputError"),
    "reasons": ("Reason",),
    "api.load": ("load", "verify"),
    "api.fill": ("Evidence", "Filled"),
    "api.store.fetching": ("Weights",),
    "api.store.publishing": ("Publisher",),
    "api.store.versions": ("VersionInfo",),
    "api.packing": ("Pack",),
    "tensors.tensor": ("Quantization", "Tensor"),
    "remote.transport.channels": ("Tls",),
    "v1.device_pb2": ("DeviceOption",),
    "v1.pack_pb2": ("Manifest",),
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
