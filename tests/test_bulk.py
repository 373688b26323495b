import gc
from contextlib import ExitStack

import pytest

from restride.bulk import pausing_gc


@pytest.fixture(autouse=True)
def _with_the_collector_on():
    gc.enable()
    yield
    gc.enable()


def test_the_collector_resumes_after_an_error():
    with pytest.raises(KeyError), pausing_gc():
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_the_program_disabled_stays_so():
    gc.disable()
    with pausing_gc():
        pass
    assert not gc.isenabled()


def test_the_collector_resumes_if_one_thread_leaves_while_another_enters(monkeypatch):
    first, is_enabled = ExitStack(), gc.isenabled
    first.enter_context(pausing_gc())

    def interrupted():
        with first:
            return is_enabled()

    monkeypatch.setattr(gc, "isenabled", interrupted)
    with pausing_gc():
        pass
    assert is_enabled()
