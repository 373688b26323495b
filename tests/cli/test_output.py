"""The layout of tables and messages."""

import pytest

from restride.cli.output import Row, print_table, wrapped


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")


def shown(capsys, *rows):
    print_table(["name", "shape", "kind"], rows)
    return capsys.readouterr().out.splitlines()


def test_a_long_name_runs_on_and_the_rest_of_its_row_moves_down(capsys):
    assert shown(capsys, Row(["a", "(2, 3)", "int8"]), Row([["a name that is too long"], "(4,)", "bool"])) == [
        "name              shape   kind",
        "a                 (2, 3)  int8",
        "a name that is too long",
        "                  (4,)    bool",
    ]


def test_a_name_at_the_margin_moves_left_and_one_beyond_it_stays_whole(capsys):
    rows = shown(capsys, Row(["a", "()", "int8"], [["from", "n" * 29], ["from", "n" * 40]]))
    assert rows[2:] == ["  from", " " + "n" * 29, "  from", "n" * 40]


def test_wide_characters_count_twice_and_control_characters_stay_text(capsys):
    assert shown(capsys, Row(["重み", "()", "int8"]), Row(["\x1b\n", "()", "int8"]))[1:] == [
        "重み    ()     int8",
        r"\x1b\n  ()     int8",
    ]


def test_prose_breaks_at_spaces_but_not_within_a_shape():
    assert wrapped("the tensor has the shape (64, 3, 7, 7).") == "the tensor has the shape\n  (64, 3, 7, 7)."
