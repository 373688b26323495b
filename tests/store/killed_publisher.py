"""For each number on its input, publishes in a child that is killed at that step. Prints the child's exit status."""

import itertools
import os
import signal
import sys

import obstore.store  # noqa: F401  (The children need not each import it.)

import restride
from restride_server.store.bundles import BundleWriter
from restride_server.store.objects import FolderObjects, S3Objects
from tests.store.models import filled

WRITES = [(kind, name) for kind in (FolderObjects, S3Objects) for name in ("create", "replace", "delete", "upload")]


def publish(location, last_step):
    steps = itertools.count()

    def step():
        if next(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def between_steps(function):
        return lambda *given, **named: (step(), function(*given, **named), step())[1]

    for owner, name in *WRITES, (BundleWriter, "write"), (os, "link"), (os, "replace"):
        setattr(owner, name, between_steps(getattr(owner, name)))
    targets = {"cpu": {"dtype": "float16"}}
    restride.connect(store=location).publish("policy", filled(last_step, count=2), targets=targets, keep=2)


if __name__ == "__main__":
    restride.connect().convert(filled(0), dtype="float16", dry_run=True)
    for line in sys.stdin:
        if not (child := os.fork()):
            publish(sys.argv[1], int(line))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
