"""The cache of planned jobs."""

from dataclasses import replace

import pytest

from restride.v1.map_pb2 import ApplyMapResponse
from restride_server.kernel import Copy, Input, Output, View
from restride_server.service.job import cached_job, copy_job


@pytest.mark.parametrize(("copy_count", "is_kept"), [(10, True), (10_000, False)])
@pytest.mark.parametrize("only_copies", [True, False])
def test_a_job_with_many_copies_is_not_kept_whatever_else_it_does(copy_count, is_kept, only_copies):
    def plan():
        copies = tuple(Copy(1, (), View(Input(0), at, ()), View(Output(0), at, ())) for at in range(copy_count))
        job = copy_job(ApplyMapResponse(), [copy_count], copies)
        return job if only_copies else replace(job, plan=None)

    key = object()
    assert (cached_job(key, 0, plan) is cached_job(key, 0, plan)) is is_kept
