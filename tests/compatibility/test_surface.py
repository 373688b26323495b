from pathlib import Path

import pytest

from tests.compatibility.surface import python_facts, surface

SNAPSHOT = Path(__file__).with_name("surface.txt")


def test_everything_released_is_still_there():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - set(surface())) == []


def test_the_snapshot_is_current():
    assert sorted(set(surface()) - set(SNAPSHOT.read_text().splitlines())) == [], "run `make snapshot`"


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        pytest.param(lambda a, b, *, c=1, d=2: None, True, id="new option"),
        pytest.param(lambda a, b, *, d, c=1: None, False, id="new required argument"),
        pytest.param(lambda b, a, *, c=1: None, False, id="new order"),
        pytest.param(lambda a, *, b, c=1: None, False, id="by keyword only"),
        pytest.param(lambda a, b, *, c=2: None, False, id="new default"),
        pytest.param(lambda a, b, *, d=1: None, False, id="new name"),
    ],
)
def test_only_a_compatible_change_keeps_every_line(changed, compatible):
    released = set(python_facts("f", lambda a, b, *, c=1: None))
    assert (released <= set(python_facts("f", changed))) == compatible
