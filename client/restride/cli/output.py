"""How commands print. Nothing here reads its text as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from restride.errors import printable


def print_text(text: str) -> None:
    print(text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns that are never cut or wrapped, so that a name can be copied."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size_bytes} B"


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """On a terminal, a function that shows the bytes that are done of the bytes in all."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (title, progress.BarColumn(), progress.DownloadColumn(True), progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
    task = bar.add_task(title, total=None)

    def report(done_bytes: int, total_bytes: int) -> None:
        # Not before there is something to show: a download has a bar of its own.
        bar.start()
        bar.update(task, completed=done_bytes, total=total_bytes)

    try:
        yield report
    finally:
        bar.stop()
