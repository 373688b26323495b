"""Writes docs/errors.md from the comments and docstrings of `restride.Reason`."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/errors.md"
_SOURCE = ROOT / "client/restride/reasons.py"
_SUBJECT = re.compile(r"^    # (.+)\n((?:    # .+\n)*)", re.MULTILINE)
_REASON = re.compile(r'(\w+) = auto\(\)\s+"""(.+?)"""', re.DOTALL)

_OPENING = """\
<!-- scripts/errors_page.py makes this page from client/restride/reasons.py. Edit that file. -->
# Errors

Every failure has a reason, which never changes, and a message that says what was found, what was expected and what to
do. Python raises a `restride.Error`. A refused input, which would be refused again, is a `restride.InputError`, which
is also a `ValueError`.

```python
import restride

try:
    restride.load("missing.safetensors")
except restride.Error as error:
    assert (error.reason, error.status) == (restride.Reason.FILE_NOT_FOUND, "NOT_FOUND")
```

`error.status` names a gRPC status, and `error.code` is the same as a `grpc.StatusCode`. It is `INVALID_ARGUMENT` unless
the reason's row gives another.
"""


def render() -> str:
    _, *parts = _SUBJECT.split(_SOURCE.read_text())
    blocks = [_OPENING]
    for heading, introduction, members in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        rows = "".join(f"| `{name}` | {' '.join(text.split())} |\n" for name, text in _REASON.findall(members))
        table = f"| reason | what it means, and what to do |\n|---|---|\n{rows}"
        blocks += [f"## {heading}\n", introduction.replace("    # ", ""), table]
    return "\n".join(block for block in blocks if block)


if __name__ == "__main__":
    PAGE.write_text(render())
