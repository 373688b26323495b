"""How commands print. Text fits the terminal, or 80 columns in a pipe, and no name is ever broken or cut."""

import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from restride.errors import printable

Text = str | Sequence[str]
"""A string is prose, which may break at any space outside a shape. Of a list, each item stays whole."""

_WORD = re.compile(r"(?:\([0-9*, ]*\)|[^ ])+")
_GAP = 2


class Row(NamedTuple):
    cells: Sequence[Text]
    notes: Sequence[Text] = ()
    """Lines that stand below the cells."""
    stands_for: int = 1
    """How many alike things it shows."""


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_text(text: Text) -> None:
    print(wrapped(text))


def print_message(*lines: str) -> None:
    """For a warning or an error. In a log or a pipe, its lines are not wrapped, so that they can be searched."""
    wraps = sys.stderr.isatty()
    for line in lines:
        if line.startswith("["):  # The rest is TOML, which must stay valid when it is pasted into a recipe.
            wraps = False
        indent = len(line) - len(line.lstrip(" "))
        print(wrapped(line, indent) if wraps else printable(line), file=sys.stderr)


def wrapped(text: Text, indent: int = 0) -> str:
    """Further lines are indented a little more than the first."""
    lines = [""]
    _place(lines, _words(text), indent, indent + _GAP, shutil.get_terminal_size().columns)
    return "\n".join(lines)


def print_table(header: Sequence[str], rows: Iterable[Row], *, with_counts: bool = False) -> None:
    """A cell that is wider than its column runs on, and the rest of its row moves to the next line."""
    table = [([[f"{row.stands_for:,}"], *row.cells] if with_counts else row.cells, row.notes) for row in rows]
    table.insert(0, (["count", *header] if with_counts else header, ()))
    cells = [list(map(_words, own)) for own, _ in table]
    width = shutil.get_terminal_size().columns
    starts = _column_starts(cells, width)
    note_start = starts[1 if with_counts else 0] + _GAP
    for row, (_, notes) in zip(cells, table, strict=True):
        lines = [""]
        for words, start in zip(row, starts, strict=True):
            _place(lines, words, start, start, width)
        for note in notes:
            lines.append("")
            _place(lines, _words(note), note_start, note_start + _GAP, width)
        print("\n".join(lines))


def _column_starts(cells: Sequence[Sequence[Sequence[str]]], width: int) -> list[int]:
    """The widest column gives way until all fit, though none gets narrower than its heading."""
    columns = [[_width(" ".join(words)) for words in column] for column in zip(*cells, strict=True)]
    widths = [min(max(column), width) for column in columns]
    while sum(widths) + _GAP * (len(widths) - 1) > width:
        if not (shrinkable := [at for at, column in enumerate(columns) if widths[at] > column[0]]):
            break
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return [sum(widths[:at]) + _GAP * at for at in range(len(widths))]


def _place(lines: list[str], words: Sequence[str], start: int, next_start: int, width: int) -> None:
    """Continues the last line at the column `start`. A word that would pass the margin on a new line moves left."""
    for at, word in enumerate(words):
        used, size = _width(lines[-1]), _width(word)
        column = used + 1 if at else start
        if used and (column + size > width or (not at and used + _GAP > start)):
            lines.append("")
            used, column = 0, next_start if at else start
        if not used:
            column = max(min(column, width - size), 0)
        lines[-1] += " " * (column - used) + word


def _words(text: Text) -> list[str]:
    return [printable(word) for word in (_WORD.findall(text) if isinstance(text, str) else text) if word]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def listed(items: Sequence[str], end: str = "") -> list[str]:
    """With commas between them, and each whole."""
    return [*(f"{item}," for item in items[:-1]), *(item + end for item in items[-1:])]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size_bytes} B"


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """On a terminal, shows that work goes on, and gives a function that takes the bytes done and the bytes in all.

    The bar pulses while no amount is known: before the first report, and after the last.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    from restride.formats.locate import around_download

    columns = title, progress.BarColumn(24), "{task.fields[amount]}", progress.TimeElapsedColumn()
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=None, amount="")

    def report(done_bytes: int, total_bytes: int) -> None:
        bar.tasks[0].total = total_bytes if 0 < done_bytes < total_bytes else None
        bar.update(task, completed=done_bytes, amount=f"{format_bytes(done_bytes)} of {format_bytes(total_bytes)}")

    @contextmanager
    def hidden() -> Iterator[None]:
        bar.stop()
        yield
        bar.start()

    token = around_download.set(hidden)
    try:
        with bar:
            yield report
    finally:
        around_download.reset(token)
