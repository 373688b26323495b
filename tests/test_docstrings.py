"""Every public call says what it takes, returns and raises, with an example that runs."""

import ast
import doctest
import inspect
import pydoc
import re
from itertools import pairwise

import pytest

import restride

# The other public classes are results, enums or messages, which a user does not construct.
CONSTRUCTED = (restride.Device, restride.Error, restride.Pack, restride.Quantization, restride.Tensor, restride.Tls)


def public_calls():
    for name in restride.__all__:
        value = getattr(restride, name)
        if inspect.isfunction(value) or value in CONSTRUCTED:
            yield name, value
        if inspect.isclass(value):
            members = inspect.getmembers(value, inspect.isfunction)
            yield from ((f"{name}.{member}", each) for member, each in members if not member.startswith("_"))


# The two clients and the calls that need none share most docstrings.
CALLS = dict({call.__doc__ or name: (name, call) for name, call in reversed(list(public_calls()))}.values())


def sections(call):
    _, *parts = re.split(r"^(Args|Returns|Yields|Raises|Example):$", inspect.getdoc(call) or "", flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def documented_options():
    """The keys of `Options` that a docstring follows."""
    [definition] = ast.parse(inspect.getsource(restride.Options)).body
    return [
        key.target.id
        for key, after in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(after, ast.Expr) and after.value.value.strip()
    ]


def documented_parameters(args):
    """Those with an entry of their own, and those that the entry of `**options` names and `Options` explains."""
    shared = "".join(re.findall(r"^    \*\*options:(.*(?:\n {8}.*)*)", args, re.MULTILINE))
    assert not shared or "`Options`" in shared
    return re.findall(r"^    (\w+):", args, re.MULTILINE) + [
        key for key in documented_options() if f"`{key}`" in shared
    ]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_documents_its_arguments_result_and_errors(call):
    found, signature = sections(call), inspect.signature(call)
    parameters = [name for name in signature.parameters if name != "self" and not name.startswith("_")]
    assert sorted(documented_parameters(found.get("Args", ""))) == sorted(parameters)
    if inspect.isfunction(call):
        assert "Returns" in found or "Yields" in found or signature.return_annotation is None
        assert "Raises" in found or call.__name__ == "close"


@pytest.mark.parametrize("name", CALLS)
def test_a_calls_example_runs(name, embedded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(sections(CALLS[name])["Example"], {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed


def test_help_shows_the_parameters_that_a_caller_gives(client):
    for owner in (restride.Client, restride.AsyncClient, client):
        for name in (name for name in dir(owner) if not name.startswith("_")):
            text = pydoc.render_doc(getattr(owner, name), renderer=pydoc.plaintext)
            assert not re.search("session|partial", text.partition("Args:")[0], re.IGNORECASE), text
    assert "session" not in pydoc.render_doc(restride.convert) + pydoc.render_doc(restride.prepare)
    assert "relayout(view: " in pydoc.render_doc(client.relayout, renderer=pydoc.plaintext)
