import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plotly.graph_objects as go
import pytest
from coloraide import Color
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.figures import theme
from jaxviz.figures.device_map import KEY, OUTCOMES
from jaxviz.figures.layout import draw_layout
from tests.figures.reading import alerts, fills, header, labels, row_texts, totals
from tests.helpers import any_trees, fitting, mesh_of, put, real_bytes, sharded_arrays, struct

pytestmark = pytest.mark.once


def layers(number, sharding):
    return [{name: struct(8, 8, sharding=sharding) for name in "qkv"} for _ in range(number)]


SHARDED = NamedSharding(mesh_of(), P("data", "model"))


def test_layers_fold_into_rows_with_shape_spec_and_bytes():
    figure = jv.device_map({"layers": layers(12, SHARDED)})
    assert isinstance(figure, go.Figure)
    assert isinstance(figure.data[0], go.Heatmap)
    assert labels(figure) == ["layers/*/k", "layers/*/q", "layers/*/v"]
    facts = " ".join(figure.layout.yaxis2.ticktext[0].split())
    assert facts == "384 B P('data', 'model') f32[8,8]"
    assert row_texts(figure)[0].endswith("×12")
    assert header(figure, "data") == list("0123")
    assert header(figure, "model") == list("01010101")
    assert not alerts(figure)
    assert "8 simulated CPU devices" in figure.layout.title.text


@given(st.lists(sharded_arrays(), min_size=1, max_size=3))
def test_totals_and_cells_are_jaxs(arrays):
    figure = jv.device_map(arrays, fold=False)
    ids = list(map(int, header(figure, "device")))
    assert dict(zip(ids, totals(figure), strict=True)) == real_bytes(arrays)
    for array, row, texts in zip(arrays, fills(figure), figure.data[0].text, strict=True):
        numbers = {
            id: text for id, fill, text in zip(ids, row, texts, strict=True) if fill != theme.CLEAR
        }
        assert set(numbers) == {device.id for device in array.devices()}
        for a, b in itertools.combinations(array.addressable_shards if array.size else (), 2):
            assert (numbers[a.device.id] == numbers[b.device.id]) == (a.index == b.index)


def test_cells_have_the_colours_of_the_layout():
    array = put((8, 8), "model", "data")
    layout = jv.layout(array)
    cells = zip(np.ravel(layout.data[0].text), np.ravel(fills(layout)), strict=True)
    by_device = {int(text.removeprefix("cpu:")): fill for text, fill in cells}
    assert fills(jv.device_map(array)) == [[by_device[id] for id in range(8)]]


def test_a_parameter_shares_a_row_with_its_moments_while_they_agree():
    params, mu, nu = ({"w": put((8, 8), "data")} for _ in range(3))
    state = {"params": params, "opt": optax.ScaleByAdamState(put(()), mu, nu)}
    assert "params/w +mu,nu" in row_texts(jv.device_map(state))
    state["opt"] = state["opt"]._replace(nu={"w": put((8, 8), "model")})
    figure = jv.device_map(state)
    assert "params/w +mu" in row_texts(figure)
    assert "opt/nu/w" in labels(figure)


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize(
    "stray",
    [
        lambda: jax.device_put(np.ones((8, 8), "float32"), jax.devices()[3]),
        lambda: put((8, 8)),
        lambda: put((8, 8), "data", "model", mesh=mesh_of(devices=jax.devices()[::-1])),
        lambda: np.ones((8, 8), "float32"),
    ],
)
def test_one_stray_among_3000_is_the_marked_first_row(stray, fold):
    tree = {"layers": layers(1000, SHARDED)}
    tree["layers"][617]["q"] = stray()
    figure = jv.device_map(tree, fold=fold)
    assert alerts(figure) == ["layers/617/q"]
    assert len(labels(figure)) == (4 if fold else 3000)
    assert fold or labels(figure)[0] == "layers/617/q"
    assert "Out of place: layers/617/q" in figure.layout.title.text


def test_a_stray_is_drawn_first_even_when_no_names_fold():
    names = map("".join, itertools.product("abcdefghijklmno", repeat=3))
    tree = {name: struct(8, 8, sharding=SHARDED) for name in names} | {"mmm": jnp.ones(2)}
    figure = jv.device_map(tree)
    assert labels(figure)[0] == "mmm"
    assert "3,075 smaller rows" in figure.layout.title.text


def test_a_step_counter_raises_no_alarm():
    assert not alerts(jv.device_map({"w": layers(4, SHARDED), "count": jnp.zeros(()), "step": 0}))


def test_a_large_replicated_leaf_stands_out_and_rows_sort_by_size():
    figure = jv.device_map(
        {"a": put((2,)), "b": put((1000,)), "c": put((64,), "data")}, sort="size"
    )
    assert labels(figure) == ["b", "c", "a"]
    assert [row[0] for row in fills(figure)] == [theme.AMBER, theme.TILE_COLOURS[0], theme.WHOLE]
    with pytest.raises(ValueError, match="sort='size'"):
        jv.device_map({}, sort="bytes")


@given(any_trees)
def test_row_labels_are_rules_for_their_leaves(tree):
    tree = {"x" * 60: tree, "y": tree}
    rules = dict.fromkeys(labels(jv.device_map(tree)), P("hit"))
    unescaped = {label.replace("&#36;", "$"): spec for label, spec in rules.items()}
    assert all(
        leaf.spec[0] == "hit" for leaf in jv.Plan("1", unescaped).preview(tree) if leaf.shape
    )


def test_long_labels_keep_the_part_that_tells_them_apart():
    middle = "params/FlaxLlamaForCausalLM/{}_attention/multi_head_dot_product_attention/{}/kernel"
    paths = [middle.format(kind, name) for kind in ("self", "cross") for name in ("query", "key")]
    short = labels(jv.device_map({path: struct(2) for path in paths}))
    assert len(set(short)) == 4
    assert max(map(len, short)) <= 52


def test_filtering_keeps_the_totals():
    tree = {"a": layers(2, SHARDED), "b": layers(2, SHARDED)}
    assert labels(jv.device_map(tree, filter=" b/*/q ")) == ["b/*/q"]
    assert len(labels(jv.device_map(tree, filter="b", fold=False))) == 6
    assert totals(jv.device_map(tree, filter="nothing")) == totals(jv.device_map(tree))


def test_many_devices_fold_into_few_columns():
    preview = jv.Plan("16384x8").preview({"w": struct(8)})
    figure = jv.device_map(preview)
    assert header(figure, "along axis") == ["data", "model"]
    assert header(figure, "coordinate") == ["0", "1", "⋯", "16383", "0", "1", "⋯", "7"]
    assert len(figure.to_json()) < 20_000
    assert "planned" in figure.layout.title.text
    assert len(totals(jv.device_map(jv.Plan("32").preview(preview), fold_devices=False))) == 32


def test_among_folded_devices_a_stray_gets_its_own_column(tmp_path):
    devices = [[id, "gpu", id // 16] for id in range(32)]
    layout = {"shape": [4], "dtype": "int8", "item_bits": 8, "status": "placed"}
    snapshot = {
        "format": "jaxviz-placement",
        "version": 1,
        "meshes": [
            {"axes": [{"name": "x", "size": 32, "type": "Auto"}], "devices": devices},
            {"axes": [], "devices": devices[20:21]},
        ],
        "layouts": [layout | {"mesh": 0, "spec": [None]}, layout | {"mesh": 1}],
        "leaves": [["a", 0, None], ["b", 1, None]],
    }
    (tmp_path / "s.json").write_text(json.dumps(snapshot))
    figure = jv.device_map(jv.load(tmp_path / "s.json"))
    assert header(figure, "device")[-2:] == ["31", "20"]
    assert totals(figure)[-2:] == [4, 8]
    assert "32 GPUs in 2 hosts" in figure.layout.title.text


def numbers(text):
    spans = re.findall(r"(\d+)(?:–(\d+))?", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


def spans(shard, shape):
    bounds = (part.indices(length)[:2] for part, length in zip(shard.index, shape, strict=True))
    return f"[{', '.join(f'{start}:{stop}' for start, stop in bounds)}]"


@given(sharded_arrays().filter(lambda array: array.size))
def test_layouts_of_any_rank_show_jaxs_tiles(array):
    expected = {}
    for shard in array.addressable_shards:
        expected.setdefault(spans(shard, array.shape), set()).add(shard.device.id)
    cells = (text.split("<br>") for row in jv.layout(array).data[0].customdata for text in row)
    assert {index: numbers(devices) for index, devices in cells} == expected
    panels = {note.text for note in jv.layout(array, view="devices").layout.annotations}
    shards = array.addressable_shards
    assert panels == {f"<b>cpu:{s.device.id}</b><br>{spans(s, array.shape)}" for s in shards}


def test_a_value_inside_a_step_is_drawn_like_an_array_with_its_spec():
    array = put((8, 8), "data", "model")
    [value] = jv.dry_run(lambda x: jnp.sin(x), array, compiler="cpu").values
    assert fills(jv.layout(value)) == fills(jv.layout(array))
    assert "8 shards of (2, 4)" in jv.layout(value).layout.title.text


def test_a_huge_layout_says_what_it_leaves_out():
    leaf = jv.Plan("2048x64", {"*": "data, model"}).preview(struct(4096, 64)).leaves[0]
    figure = jv.layout(leaf)
    assert np.shape(figure.data[0].z) == (32, 32)
    assert figure.data[0].text[-1][-1] == "131071"
    assert "2,048 × 64 in all" in figure.layout.title.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: put((0, 8), None, "model"),
        lambda: struct(
            5120, 5120, sharding=NamedSharding(mesh_of(kind=AxisType.Explicit), P("data"))
        ),
        lambda: jax.pmap(lambda x: x)(np.ones((8, 3))),
        lambda: jax.device_put(1.0, NamedSharding(mesh_of(), P(), memory_kind="pinned_host")),
        lambda: np.ones(3),
        lambda: len,
    ],
)
def test_awkward_leaves_draw(make):
    leaf = make()
    for figure in (
        jv.device_map(leaf),
        jv.layout(leaf),
        jv.layout(leaf, view="devices"),
        jv.diff({}, leaf),
    ):
        assert len(figure.data[0].z) >= 1


def test_an_empty_tree_draws():
    assert "0 leaves" in jv.device_map({}).layout.title.text


def test_mesh_map_shows_the_grid_and_its_types():
    figure = jv.mesh_map(mesh_of({"a": 2, "b": 2}, jax.devices()[:3:-1], AxisType.Explicit))
    assert [list(row) for row in figure.data[0].text] == [["cpu:7", "cpu:6"], ["cpu:5", "cpu:4"]]
    assert "a=2 (Explicit)" in figure.layout.title.text
    assert "planned" in jv.mesh_map(jv.Plan("2x2x2")).layout.title.text
    with pytest.raises(ValueError, match="no mesh"):
        jv.mesh_map(np.ones(2))


@given(st.data())
def test_diff_counts_the_elements_a_device_lacks(data):
    sizes = {"a": 2, "b": 2, "c": 2}
    specs = [data.draw(fitting(sizes, 2).filter(lambda pair: len(pair[0]) == 2))[1] for _ in "ab"]
    orders = [data.draw(st.permutations(jax.devices())) for _ in "ab"]
    before, after = (
        put((8, 8), *s, mesh=mesh_of(sizes, o)) for s, o in zip(specs, orders, strict=True)
    )
    old, new = (
        {shard.device.id: set(np.ravel(shard.data)) for shard in array.addressable_shards}
        for array in (before, after)
    )
    figure = jv.diff(before, after)
    assert totals(figure) == [4 * len(new[id] - old[id]) for id in range(8)]
    assert ("Nothing moved" in figure.layout.title.text) == (old == new)


def test_diff_lists_only_what_changed():
    before = {"same": put((8,), "data"), "moved": put((8,)), "gone": put((8,))}
    after = {"same": put((8,), "data"), "moved": put((8,), "data"), "new": put((8,))}
    assert labels(jv.diff(before, after)) == ["moved", "new", "gone"]


def test_names_are_escaped_in_every_figure_and_card():
    name = "<img src=x>$x$"
    plan = jv.Plan({name: 4}, {name: P(name), f"{name}!": P()})
    tree = {name: np.ones(8), "bad": {name: np.ones(3)}}
    preview = plan.preview(tree)
    figures = [jv.device_map(preview, filter=name), jv.layout(preview[name]), jv.mesh_map(plan)]
    texts = [str(figure.to_dict()) for figure in (*figures, jv.diff(tree, preview))]
    cards = [
        x._repr_mimebundle_()["text/html"] for x in (plan, plan.check(tree), plan.repair(tree))
    ]
    for text in texts + cards:
        assert "&lt;img" in text
        assert "<img" not in text
        assert "$x$" not in text


def test_plotlys_default_template_is_left_out():
    assert not jv.layout(put((8,))).layout.template.layout.to_plotly_json()


def test_exported_html_has_no_upload_button():
    assert '"showSendToCloud": false' in jv.layout(put((8,))).to_html(include_plotlyjs=False)


@pytest.mark.parametrize("vision", ["protan", "deutan", "tritan"])
@pytest.mark.parametrize(
    "palette", [{k: v for k, v in KEY.items() if v != theme.WHOLE} | {"": theme.GREY}, OUTCOMES]
)
def test_meaningful_colours_differ_for_colour_blind_readers(palette, vision):
    seen = [Color(colour).filter(vision) for colour in palette.values()]
    assert min(a.delta_e(b, method="2000") for a, b in itertools.combinations(seen, 2)) > 10


def test_text_is_legible_on_light_and_dark():
    for ink, page in itertools.product([theme.INK, theme.ALERT], ["white", "#111111"]):
        assert Color(ink).contrast(page) >= 4
    assert min(Color(theme.INK_ON_FILL).contrast(fill) for fill in theme.TILE_COLOURS) >= 7


def test_a_long_tile_label_takes_two_lines_before_it_shrinks():
    [leaf] = jv.Plan("data=64, model=4", {"*": "None, model"}).preview(struct(8, 8))
    [tiles] = draw_layout(leaf)["data"]
    assert tiles["text"][0][-1] == "planned 3, 7, 11,<br>15, 19, …, 255"
    assert tiles["textfont"]["size"] >= 10


def test_a_total_just_under_a_unit_is_not_labelled_1024():
    nearly = jax.ShapeDtypeStruct((2**30 - 8,), "int8", sharding=jnp.ones(1).sharding)
    figure = jv.device_map({"a": nearly, "b": put((1,), dtype="int8")})
    assert header(figure, "GiB held")[0] == "1.0"
    assert "1024" not in figure.layout.title.text + "".join(figure.layout.yaxis2.ticktext)
