import os

import pytest

import restride
from tests.formats.models import assert_same, iota

MODEL = {"w": iota(2, 3)}


@pytest.mark.parametrize("keyword", ["presets", "dtpye"])
@pytest.mark.parametrize("value", ["flax", None])
def test_an_unknown_keyword_is_a_type_error_that_names_it(tmp_path, keyword, value):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        client.publish("model", MODEL)
        calls = [
            (restride.convert, MODEL),
            (restride.prepare, MODEL, tmp_path / "out"),
            (client.convert, MODEL),
            (client.prepare, MODEL, tmp_path / "out"),
            (client.pack, MODEL),
            (client.fetch, "model"),
            (client.pull, "model", tmp_path / "out"),
        ]
        for call, *arguments in calls:
            with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
                call(*arguments, **{keyword: value})
    assert "out" not in os.listdir(tmp_path)


@pytest.mark.parametrize("keyword", ["alignment", "max_bucket_size", "device", "format"])
def test_convert_takes_no_keyword_of_files(keyword):
    with pytest.raises(TypeError, match=keyword):
        restride.convert(MODEL, **{keyword: 64})


def test_none_is_the_same_as_leaving_an_option_out():
    assert_same(restride.convert(MODEL, **dict.fromkeys(restride.Options.__annotations__)), MODEL)
