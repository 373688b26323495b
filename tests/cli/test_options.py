import pytest
import typer

from restride.cli.options import parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("512MiB", 2**29), ("2Gi", 2**31), ("1.5 GB", 1_500_000_000), ("1kib", 1024)]
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GB", "12 parsecs"])
def test_other_text_is_no_size(text):
    with pytest.raises(typer.BadParameter):
        parse_size(text)
