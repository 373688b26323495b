"""Runs nets in real Caffe2, under Python 3.9. Each argument is a folder with net.pb or net.pbtxt, and feeds.npz.

It leaves outputs.npz in the folder, or error.txt. A net runs in a process of its own, since a bad one may crash Caffe2.
"""

import os
import sys
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace
from google.protobuf import text_format


def run(folder):
    net = caffe2_pb2.NetDef()
    if (folder / "net.pb").exists():
        net.ParseFromString((folder / "net.pb").read_bytes())
    else:
        text_format.Parse((folder / "net.pbtxt").read_text(), net)
    for name, array in np.load(folder / "feeds.npz").items():
        workspace.FeedBlob(name, array)
    # One by one, since Caffe2 refuses a whole net whose external_input is incomplete, as Glow's are.
    for operator in net.op:
        workspace.RunOperatorOnce(operator)
    np.savez(folder / "outputs.npz", **{name: fetch(name) for name in net.external_output or net.op[-1].output})


def fetch(name):
    try:
        return workspace.FetchBlob(name)
    except TypeError:
        return workspace.FetchInt8Blob(name).data


for argument in sys.argv[1:]:
    if not os.fork():
        try:
            run(Path(argument))
        except Exception as error:
            Path(argument, "error.txt").write_text(str(error))
        os._exit(0)
    if os.wait()[1]:
        Path(argument, "error.txt").write_text("Caffe2 crashed.")
