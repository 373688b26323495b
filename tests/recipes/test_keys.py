"""Each key of a recipe, and what is refused."""

import json
import tomllib
import warnings

import ml_dtypes
import numpy as np
import pytest

from tests.formats.models import assert_same, iota
from tests.refusals import refused

QKV = {"l.0.q": iota(8, 3), "l.0.k": iota(4, 3) + 100, "l.0.v": iota(4, 3) + 200}
FUSE = {"match": ["*.q", "*.k", "*.v"], "rename": "*.qkv", "from": "(HD)I", "sizes": {"D": 2}, "join": "H"}
EXPERTS = {f"moe.{index}.w": iota(2, 3) + index for index in sorted(range(12), key=str)}
STACK = {"match": "moe.{E}.w", "rename": "moe.w", "stack": "E"}


def rules(*each, **more):
    return {"rule": list(each), **more}


def names_after(client, names, recipe):
    return list(client.convert({name: iota(1) for name in names}, recipe=recipe))


def test_a_join_is_sharded_part_by_part(embedded):
    fused = embedded.convert(QKV, recipe=rules(FUSE | {"shard": "H"}), shard=(1, 2))
    assert_same(fused, {"l.0.qkv": np.concatenate([np.split(each, 2)[1] for each in QKV.values()])})


def test_ranks_share_an_index_only_with_replicate(embedded):
    q, k, v = QKV.values()
    fused = embedded.convert(QKV, recipe=rules(FUSE | {"shard": "H", "replicate": True}), shard=(2, 4))
    assert_same(fused, {"l.0.qkv": np.concatenate([q[4:6], k[2:], v[2:]])})
    with refused("UNEVEN_SHARD", "rule 1", "l.0.k", "replicate"):
        embedded.convert(QKV, recipe=rules(FUSE | {"shard": "H"}), shard=(2, 4))


def test_a_stack_counts_in_numeric_order_and_takes_what_the_preset_makes(embedded):
    expected = np.stack([EXPERTS[f"moe.{index}.w"].T for index in range(12)])
    stacked = embedded.convert(EXPERTS, recipe=rules(STACK | {"role": "dense"}, preset="flax"))
    assert_same(stacked, {"moe.w": expected})
    unstack = {"match": "moe.w", "rename": "moe.{E+1}.w", "unstack": "E", "sizes": {"E": 12}}
    assert_same(embedded.convert(stacked, recipe=rules(unstack)), {f"moe.{i + 1}.w": expected[i] for i in range(12)})


def test_an_unstack_may_leave_a_star_out_of_its_names(embedded):
    unstack = {"match": "*.experts", "rename": "expert.{E}", "unstack": "E"}
    result = embedded.convert({"moe.experts": iota(2, 3)}, recipe=rules(unstack))
    assert_same(result, {f"expert.{at}": row for at, row in enumerate(iota(2, 3))})


def test_letters_that_one_side_lacks_add_and_remove_axes(embedded):
    a, b = iota(1, 3), iota(1, 3) + 5
    join = {"match": ["a", "b"], "rename": "ab", "from": "UC", "to": "CJX", "join": "J"}
    assert_same(embedded.convert({"a": a, "b": b}, recipe=rules(join)), {"ab": np.stack([a[0], b[0]], 1)[..., None]})
    unstack = {"match": "a", "rename": "a{E}", "from": "E", "unstack": "E"}
    assert embedded.convert({"a": iota(2)}, recipe=rules(unstack)) == {"a0": 0, "a1": 1}


def test_sizes_come_from_the_config(embedded):
    config = {"text": {"hidden": 12, "heads": 3}, "head_dim": None}
    rule = {"match": "w", "from": "(HD)", "to": "HD", "sizes": {"D": ["head_dim", "2 * text.hidden / text.heads / 2"]}}
    assert embedded.convert({"w": iota(12)}, recipe=rules(rule), config=config)["w"].shape == (3, 4)
    assert embedded.convert({"w": iota(12)}, recipe=rules(rule), config=config | {"head_dim": 6})["w"].shape == (2, 6)


@pytest.mark.parametrize(
    ("match", "rename", "name", "expected"),
    [
        ("*.{n}.*", "*/{n+1}/{n-1}/*", "a.b.7.c.d", None),
        ("*.h{n}.*", "*/{n+1}/{n-1}/*", "a.b.h7.c.d", "a.b/8/6/c.d"),
        ("*.*", "*-*", "a.b.c", "a-b.c"),
        ("w?.*", "*", "w1.x", "x"),
        ("{a}.w", "{a}.v", "{b}.w", "{b}.v"),
        ("?a?.w", "kept", "{a}.w", "kept"),
    ],
)
def test_rename_takes_what_match_captured(embedded, match, rename, name, expected):
    recipe = rules({"match": match, "rename": rename})
    if expected is None:
        with refused("INVALID_RECIPE", "{n+1}", "matched b"):
            names_after(embedded, [name], recipe)
    else:
        assert names_after(embedded, [name], recipe) == [expected]


def test_names_replace_whole_parts_once_and_the_longest_key_wins(embedded):
    names = {"model": "", "a": "b", "b": "c", "a.b": "long", "norm": "ln"}
    assert names_after(embedded, ["model.a.x", "a.b.a", "b.norm.final_norm"], {"names": names}) == [
        "b.x",
        "long.b",
        "c.ln.final_norm",
    ]


def test_keys_of_names_that_do_nothing_are_warned_of(embedded):
    recipe = rules({"match": "*", "rename": "x.*"}, names={"absent": "b", "x": "x"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert names_after(embedded, ["w"], recipe) == ["x.w"]
    unused, idle = (str(each.message) for each in caught)
    assert "absent" in unused and "key x" in idle


def test_keep_makes_two_outputs_of_one_source(embedded):
    head = {"match": "embed", "rename": "head", "from": "VE", "to": "EV", "keep": True}
    assert_same(
        embedded.convert({"embed": iota(3, 2)}, recipe=rules(head)), {"head": iota(3, 2).T, "embed": iota(3, 2)}
    )
    assert names_after(
        embedded, ["w"], rules({"match": "w", "rename": "a", "keep": True}, {"match": "w", "rename": "b"})
    ) == ["a", "b"]


def test_a_role_beside_keep_holds_only_for_that_rules_result(embedded):
    model = {"embed_tokens.weight": iota(3, 2)}
    head = {"match": "embed_tokens.weight", "rename": "head", "role": "dense", "keep": True}
    for later in ([], [{"match": "*", "role": "other"}], [{"match": "*", "dtype": "keep"}]):
        results = embedded.convert(model, recipe=rules(head, *later, preset="flax"))
        assert_same(results, {"head": iota(3, 2).T, **model})


def test_from_alone_keeps_a_layout_that_the_preset_would_change(embedded):
    model = {"a.q_proj.weight": iota(3, 2), "b.q_proj.weight": iota(3, 2)}
    results = embedded.convert(model, recipe=rules({"match": "a.*", "from": "OI"}, preset="flax"))
    assert_same(results, model | {"b.q_proj.weight": iota(3, 2).T})


def test_the_groups_beside_a_role_may_come_from_the_config(embedded):
    rule = {"match": "w", "role": "conv", "sizes": {"G": "groups"}}
    results = embedded.convert({"w": iota(16, 8, 3, 3)}, recipe=rules(rule, preset="onednn-8"), config={"groups": 2})
    assert_same(results, {"w": iota(16, 8, 3, 3).reshape(2, 1, 8, 1, 8, 3, 3).transpose(0, 1, 3, 5, 6, 4, 2)})


def test_parts_divide_a_join_whose_own_parts_are_fused(embedded):
    rule = {"match": ["q", "kv"], "rename": "qkv", "from": "O", "join": "O", "shard": "O", "parts": [4, 2, 2]}
    results = embedded.convert({"q": iota(4), "kv": iota(4) + 4}, recipe=rules(rule), shard=(1, 2))
    assert_same(results, {"qkv": iota(8)[[2, 3, 5, 7]]})


def test_a_rules_dtype_beats_the_models_which_leaves_integers_and_quantized_layers_alone(embedded):
    model = {name: iota(4, 4) / 3 for name in ("a", "norm", "wide")} | {"steps": np.arange(3)}
    model |= {"q.weight": np.ones((4, 4), ml_dtypes.float8_e4m3fn), "q.weight_scale": iota(4, 1) / 3}
    recipe = rules({"match": "norm", "dtype": "keep"}, {"match": "wide", "dtype": "float64"}, dtype="float16")
    expected = model | {"a": model["a"].astype(ml_dtypes.bfloat16), "wide": model["wide"].astype(np.float64)}
    assert_same(embedded.convert(model, recipe=recipe, dtype="bfloat16"), expected)
    with refused("UNSUPPORTED_CAST", "q.weight", "scales"):
        embedded.convert(model, recipe=rules({"match": "q.weight", "dtype": "float32"}))


def test_braces_in_match_are_a_placeholder_even_if_a_name_has_them(embedded):
    assert names_after(embedded, ["{a}.w", "b.w"], rules({"match": "{a}.w", "rename": "{a}.v"})) == ["{a}.v", "b.v"]


def test_keys_that_move_nothing_leave_a_plain_change_of_layout_in_version_2(embedded):
    idle = {
        "match": "w",
        "rename": "x",
        "from": "OI",
        "to": "IO",
        "resize": {"O": 2},
        "order": {"O": [0, 1]},
        "shard": "O",
    }
    for recipe, has_steps in ((rules(idle, dtype="float32"), False), (rules(idle | {"resize": {"I": 4}}), True)):
        manifest = embedded.convert({"w": iota(2, 3)}, recipe=recipe, dry_run=True)
        [entry] = manifest.tensors
        assert (manifest.format_version, entry.transform.target_layout, bool(entry.steps)) == (2, "IO", has_steps)


def test_config_makes_the_folders_config(embedded, tmp_path):
    config = {"layers": 4, "eps": 1e-5, "rope": {"base": 1, "kind": "a"}, "torch_dtype": "float32"}
    table = {"n": "{layers * 2}", "deep": [{"eps": "{eps}"}], "text": "a {layers}", "rope": {"base": 2}}
    own = {"n": 8, "deep": [{"eps": 1e-5}], "text": "a {layers}", "rope": {"base": 2}}
    table, own = table | {"set": "{layers?}", "unset": "{pad?}"}, own | {"set": 4, "unset": None}
    laid_over = config | own | {"rope": {"base": 2, "kind": "a"}, "torch_dtype": "float16"}
    for keep, expected in ((False, own), (True, laid_over)):
        recipe = {"config": table, "keep_config": keep, "file_stem": "weights", "dtype": "float16"}
        embedded.prepare({"w": iota(2)}, tmp_path / "out", format="folder", recipe=recipe, config=config)
        assert json.loads((tmp_path / "out/config.json").read_text()) == expected
        assert (tmp_path / "out/weights.safetensors").is_file()


SPLIT = {"match": "l.0.q", "rename": ["a", "b", "c"], "from": "OI", "split": "O"}
BLOCKED = {"p.weight": np.ones((256, 128), ml_dtypes.float8_e4m3fn), "p.weight_scale_inv": iota(2, 1)}
BY_ROWS = {"match": "p.*", "from": "OI", "shard": "O"}


def test_a_quantized_layer_is_sharded_along_its_blocks(embedded):
    half = embedded.convert(BLOCKED, recipe=rules(BY_ROWS), shard=(1, 2))
    assert_same(half, {name: np.split(array, 2)[1] for name, array in BLOCKED.items()})


@pytest.mark.parametrize(
    ("model", "recipe", "options", "reason", "words"),
    [
        (QKV | {"l.1.q": iota(8, 3)}, rules(FUSE), {}, "MISSING_PART", ["rule 1", "l.1.q", "l.1.k"]),
        (QKV | {"l.0.k": iota(4, 5)}, rules(FUSE), {}, "SHAPE_MISMATCH", ["rule 1", "l.0.k has I = 5"]),
        (QKV | {"l.0.k": np.ones((4, 3), "f2")}, rules(FUSE), {}, "DTYPE_MISMATCH", ["rule 1", "l.0.k"]),
        (EXPERTS | {"moe.13.w": iota(2, 3)}, rules(STACK), {}, "MISSING_PART", ["rule 1", "moe.12.w"]),
        (EXPERTS | {"moe.3.w": iota(3, 2)}, rules(STACK), {}, "SHAPE_MISMATCH", ["moe.3.w", "(3, 2)"]),
        (EXPERTS, rules(STACK | {"sizes": {"E": 16}}), {}, "SHAPE_MISMATCH", ["rule 1", "16", "12"]),
        (QKV, rules(SPLIT), {}, "SHAPE_MISMATCH", ["rule 1", "l.0.q", "parts"]),
        (QKV, rules(SPLIT | {"parts": [4, 2, 1]}), {}, "SHAPE_MISMATCH", ["l.0.q", "4 + 2 + 1"]),
        (QKV, rules(FUSE | {"shard": "I"}), {"shard": (0, 2)}, "UNEVEN_SHARD", ["rule 1", "l.0.q", "resize"]),
        (QKV, rules(FUSE), {"shard": (0, 2)}, "INVALID_RECIPE", ["no rule"]),
        (QKV, rules(FUSE | {"shard": "H"}), {"shard": (2, 2)}, "INVALID_ARGUMENT", ["rank 2 of 2"]),
        (QKV, rules({"match": "l.{layer}.q", "rename": "{layr}"}), {}, "UNKNOWN_PLACEHOLDER", ["mean {layer}?"]),
        (QKV, rules({"match": "l.0.q", "rename": "layers.{n}.q"}), {}, "UNKNOWN_PLACEHOLDER", ["rule 1", "{n}"]),
        (QKV, rules({"match": "l.0.q", "rename": "*.q"}), {}, "UNKNOWN_PLACEHOLDER", ["rule 1", "*"]),
        (QKV, rules({"match": "l.0.q", "from": "OI", "sizes": {"O": 5}}), {}, "SHAPE_MISMATCH", ["rule 1", "l.0.q"]),
        (
            QKV,
            rules(FUSE | {"sizes": {"D": "head_dmi"}}),
            {"config": {"head_dim": 2}},
            "UNKNOWN_CONFIG_KEY",
            ["mean head_dim?"],
        ),
        (QKV, rules(FUSE | {"sizes": {"D": "head_dim"}}), {}, "UNKNOWN_CONFIG_KEY", ["rule 1", "config="]),
        (QKV, rules(FUSE | {"sizes": {"D": "5 / 2"}}), {}, "INVALID_RECIPE", ["exactly"]),
        (QKV, rules({"match": "l.{n}.q", "rename": "{n/2}"}), {}, "UNKNOWN_PLACEHOLDER", ["rule 1", "{n/2}"]),
        (QKV, rules({"match": "*.q", "rename": r"\1.query"}), {}, "INVALID_RECIPE", ["rule 1", r"\1", '"h.{n}.*"']),
        (QKV, rules({"match": "*.q", "rename": "\1.query"}), {}, "INVALID_RECIPE", ["regular expressions"]),
        (QKV, rules({"match": "*.q", "rename": "$1.query"}), {}, "INVALID_RECIPE", ["$1", "regular expressions"]),
        (QKV, rules(SPLIT | {"rename": ["a", "b", r"\g<n>"]}), {}, "INVALID_RECIPE", [r"\g<n>"]),
        (QKV, rules({"match": "*", "transpose": True}), {}, "UNKNOWN_RECIPE_KEY", ['from = "OI" and to = "IO"']),
        (QKV, rules({"match": "*", "permute": [1, 0]}), {}, "UNKNOWN_RECIPE_KEY", ['from = "OI" and to = "IO"']),
        (QKV | {"norm": iota(3)}, rules({"match": "*", "from": "OI", "to": "IO"}), {}, "RANK_MISMATCH", ["narrow"]),
        (QKV, rules({"match": "l.0.q*", "rename": "*"}), {}, "INVALID_RECIPE", ["rule 1", "l.0.q"]),
        (QKV, rules({"match": "*", "from": "(HD)I", "sizes": {"H": 3}, "shard": "H"}), {}, "SHAPE_MISMATCH", ["l.0.q"]),
        (QKV, {"names": {"q": "k"}}, {}, "DUPLICATE_NAME", ["l.0.k", "l.0.q"]),
        (QKV, tomllib.loads('[names]\nl.0 = "x"'), {}, "INVALID_RECIPE", ['"l.0"']),
        (QKV, rules(FUSE | {"order": {"I": [0, 0, 1]}}), {}, "INVALID_RECIPE", ["order.I"]),
        (QKV, rules(FUSE | {"order": {"I": [1, 0]}}), {}, "SHAPE_MISMATCH", ["l.0.q", "order.I"]),
        (QKV, rules({"match": "*", "shard": "O"}), {}, "INVALID_RECIPE", ["shard needs from"]),
        (QKV, rules({"match": ["*.q", "*.k"], "rename": "*"}), {}, "INVALID_RECIPE", ["join"]),
        (QKV, rules({"match": "*", "drop": True, "rename": "a"}), {}, "INVALID_RECIPE", ["drops"]),
        (QKV, rules({"match": "x", "drop": True}), {}, "RULE_MATCHES_NOTHING", ["optional"]),
        (QKV, {"dtype": "int8"}, {}, "UNSUPPORTED_CAST", ["int8"]),
        (QKV, "llama-fusd", {}, "FILE_NOT_FOUND", ["llama-fused"]),
        (BLOCKED, rules(BY_ROWS), {"shard": (0, 4)}, "QUANTIZED_LAYER_CUT", ["rule 1", "p.weight", "128"]),
        (
            BLOCKED,
            rules(BY_ROWS | {"match": "p.weight"}),
            {"shard": (0, 2)},
            "QUANTIZED_LAYER_CUT",
            ["p.weight_scale_inv"],
        ),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_with_what_to_change(embedded, model, recipe, options, reason, words):
    with refused(reason, *words):
        embedded.convert(model, recipe=recipe, dry_run=True, **options)
