import itertools

import pytest

import restride
from restride import Device, DeviceOption, DeviceType
from restride.v1 import device_pb2
from tests.api.calls.oracle import vectors
from tests.refusals import refused

DIALECTS = ["torch", "paddle", "megengine", "tensorflow", "jax", "dlpack", "onnxruntime"]
UPSTREAM_ONLY = {"FPGA": 7, "MSNPU": 8, "XLA": 9}
NAMES = {"gpu": "CUDA", "rocm": "HIP", "mps": "METAL", "oneapi": "XPU"}


def device_of(fields):
    return Device(UPSTREAM_ONLY.get(fields["type"]) or DeviceType[fields["type"]], fields["index"])


def set_fields(option):
    return {field.name: value for field, value in option.ListFields()}


def test_the_types_are_those_of_the_proto():
    assert {f"DEVICE_TYPE_{each.name}": each.value for each in DeviceType} == dict(device_pb2.DeviceType.items())


def test_conversions_match_caffe2(client, shared):
    functions = {
        "ProtoToType": lambda given: client.option_to_device(DeviceOption(device_type=given)).type.name,
        "TypeToProto": lambda given: client.device_to_option(device_of({"type": given, "index": -1})).device_type,
        "DeviceToOption": lambda given: set_fields(client.device_to_option(device_of(given))),
        "OptionToDevice": lambda given: client.option_to_device(DeviceOption(**given)),
        "ExtractDeviceOption": lambda given: set_fields(
            client.device_to_option(device_of(given["device"]), into=DeviceOption(**given["option"]))
        ),
    }
    for case in vectors(shared, "device_conversion"):
        function, given = functions[case["function"]], case["input"]
        if case.get("error"):
            with refused("INVALID_DEVICE_INDEX" if "-2" in str(given) else "UNKNOWN_DEVICE_TYPE"):
                function(given)
        elif case["quirk"] == "the index is cut to 16 bits":
            assert function(given).index == given["device_id"]
        else:
            is_device = case["function"] == "OptionToDevice"
            assert function(given) == (device_of(case["output"]) if is_device else case["output"]), case


def test_options_have_caffe2s_bytes(client, shared):
    for case in vectors(shared, "device_option_wire"):
        data = bytes.fromhex(case["hex"])
        if case.get("error"):
            with refused("INVALID_OPTION"):
                client.option_to_device(data)
            continue
        option = DeviceOption.FromString(data)
        assert set_fields(option) == case["fields"]
        assert option.SerializeToString().hex() == case["reserialized_hex"]
        if case["id"] != "type-not-in-enum":
            assert client.option_to_device(data).type == case["fields"].get("device_type", 0)
            assert client.pack({}, device=option).manifest.device_option.hex() == case["reserialized_hex"]


def test_spellings_match_each_framework(client, shared):
    for case in vectors(shared, "device_strings"):
        dialect, text, name = case["dialect"], case["text"], case.get("type") or ""
        if text.startswith("/physical_device"):
            continue  # TensorFlow prints this form, though its own parser refuses it.
        kind = DeviceType.__members__.get(NAMES.get(name, name.upper()))
        if kind is None or (name == "xpu" and dialect != "torch") or (dialect == "torch" and case["quirk"]):
            with pytest.raises(restride.InputError) as caught:
                client.convert_device(text, source=dialect, target=dialect)
            if name and not case["quirk"]:
                assert caught.value.reason == "UNSUPPORTED_DEVICE" and name in caught.value.message.lower(), case
            continue
        result = client.convert_device(text, source=dialect, target=dialect)
        assert result.device == Device(kind, case["index"]) and not result.lost, case
        assert result.text == case["extra"].get("canonical", result.text)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(DIALECTS, DIALECTS)))
def test_an_index_survives_every_pair_of_dialects(embedded, first, second):
    there = embedded.convert_device("cuda:1", target=first)
    further = embedded.convert_device(there.text, source=first, target=second, index=there.index)
    assert (further.device, further.index, further.lost) == (Device(DeviceType.CUDA, 1), 1, [])
    assert further.option.SerializeToString().hex() == "08011001"


@pytest.mark.parametrize(
    ("text", "source", "target", "spelt", "lost"),
    [
        ("gpu:1", "paddle", "torch", "cuda:1", []),
        ("cuda", "torch", "megengine", "gpux", []),
        ("hip:2", "torch", "dlpack", "kDLROCM", []),
        ("cuda:300", "torch", "tensorflow", "/device:GPU:300", []),
        ("cpu:1", "torch", "paddle", "cpu", ["index 1"]),
        ("gpu1:2", "megengine", "torch", "cuda:1", ["stream 2"]),
        ("gpu:1", "megengine", "jax", "cuda:0", ["stream 1"]),
        ("/job:w/task:1/gpu:3", "tensorflow", "paddle", "gpu:3", ["job w", "task 1"]),
    ],
)
def test_what_the_target_cannot_say_is_listed(client, text, source, target, spelt, lost):
    result = client.convert_device(text, source=source, target=target)
    assert (result.text, result.lost) == (spelt, lost)


@pytest.mark.parametrize(
    ("text", "source"), [("rocm:1", "jax"), ("RocmDevice(id=1)", "jax"), ("rocm1", "megengine"), ("hip:1", "torch")]
)
def test_a_rocm_device_is_cuda_to_torch(client, text, source):
    result = client.convert_device(text, source=source, target="torch")
    assert (result.text, result.device, result.lost) == ("cuda:1", Device(DeviceType.HIP, 1), [])


@pytest.mark.parametrize(
    ("source", "printed", "spelt"),
    [
        ("paddle", "Place(gpu:0)", "cuda:0"),
        ("paddle", "Place(cpu)", "cpu"),
        ("paddle", "CUDAPlace(3)", "cuda:3"),
        ("paddle", "CPUPlace", "cpu"),
        ("tensorflow", "/physical_device:GPU:0", "cuda:0"),
        ("tensorflow", "PhysicalDevice(name='/physical_device:CPU:0', device_type='CPU')", "cpu:0"),
        ("tensorflow", "LogicalDevice(name='/device:GPU:2', device_type='GPU')", "cuda:2"),
        ("torch", "device(type='cuda', index=1)", "cuda:1"),
        ("torch", "device(type='mps')", "mps"),
    ],
)
def test_a_device_is_read_as_its_framework_prints_it(client, source, printed, spelt):
    assert client.convert_device(printed, source=source).text == spelt


@pytest.mark.parametrize("printed", ["Place(xpu:0)", "Place(gpu_pinned)", "CUDAPinnedPlace", "XPUPlace(1)"])
def test_a_printed_place_with_no_type_is_refused_by_name(embedded, printed):
    with refused("UNSUPPORTED_DEVICE", "paddle"):
        embedded.convert_device(printed, source="paddle")


def test_our_own_types_keep_their_index(client):
    for kind in (DeviceType.METAL, DeviceType.XPU, DeviceType.TPU, DeviceType.VULKAN):
        for device in (Device(kind), Device(kind, 2)):
            assert client.option_to_device(client.device_to_option(device)) == device


def test_into_is_overwritten_whole_and_returned(client):
    into = DeviceOption.FromString(bytes.fromhex("08063802"))
    assert client.device_to_option("cuda:300", into=into) is into
    assert into.SerializeToString().hex() == "080110ac02"


def test_bad_devices_are_refused(client):
    with refused("INVALID_DEVICE", "gpu:0", "torch"):
        client.device_to_option("gpu:0")
    with refused("UNKNOWN_DIALECT", "mxnet"):
        client.convert_device("cpu", target="mxnet")
    with refused("UNSUPPORTED_DEVICE", "paddle", "XPU"):
        client.convert_device("xpu:0", target="paddle")
    with refused("INVALID_DEVICE_INDEX", "300"):
        client.convert_device("gpu:300", source="paddle", target="torch")
    with refused("INVALID_DEVICE_INDEX"):
        client.convert_device("cuda:1", index=2)
    with refused("LIMIT_EXCEEDED"):
        client.convert_device("cuda:" + "1" * 5000)


def test_a_torch_device_is_respelled(client):
    torch = pytest.importorskip("torch")
    assert client.convert_device(torch.device("cuda", 1), target="paddle").text == "gpu:1"
