import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxviz.placement.specs import format_spec
from jaxviz.planning.parsing import format_mesh, parse_count, parse_mesh, parse_spec

pytestmark = pytest.mark.once

names = st.text(min_size=1, max_size=8)


@pytest.mark.parametrize(
    "text",
    [
        "P('data', None)",
        "data, None",
        ' jax.sharding.PartitionSpec( "data",none, )\r\n',
        "jax.P(‘data’, NONE)",
        "p(“data”,\u00a0None)",
        "('data', None)",
        '["data", null]',
        "(data,), ()",
        "P('data', None),",
    ],
)
def test_specs_as_people_type_them(text):
    assert parse_spec(text) == ("data", None)


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("", ()),
        ("P()", ()),
        ("P(('a', 'b'))", (("a", "b"),)),
        ("(a, b), None", (("a", "b"), None)),
        ("(a, b)", ("a", "b")),
        ("(a), (b)", ("a", "b")),
        ("a'b, my-axis, 'None', p", ("a'b", "my-axis", "None", "p")),
    ],
)
def test_grouping_and_odd_names(text, spec):
    assert parse_spec(text) == spec


@pytest.mark.slow
@given(st.lists(st.none() | names | st.tuples(names, names), max_size=4).map(tuple))
def test_a_shown_spec_reads_back(spec):
    assert parse_spec(format_spec(spec)) == spec


@given(st.dictionaries(names, st.integers(1, 99), min_size=1, max_size=3))
def test_a_shown_mesh_reads_back(mesh):
    assert parse_mesh(format_mesh(mesh.items())) == mesh


@given(
    st.text("Pab()[],'\"\\ x=4None‘’{}:", max_size=12), st.sampled_from([parse_spec, parse_mesh])
)
def test_any_text_is_read_or_refused_with_a_value_error(text, parse):
    try:
        assert isinstance(parse(text), tuple | dict)
    except ValueError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    "text",
    [
        *("4x2", " 4 X 2 ", "4×2", "4*2", "(4, 2)", "4 2", "data=4, model=2", "data = 4 model = 2"),
        *('{"data": 4, "model": 2,}', "Mesh('data': 4, 'model': 2)", "data:4;model:2\n"),
    ],
)
def test_meshes_as_people_type_them(text):
    assert list(parse_mesh(text).items()) == [("data", 4), ("model", 2)]


def test_bare_sizes_keep_the_present_names():
    assert parse_mesh("2x2x2", ["model", "x"]) == {"model": 2, "x": 2, "data": 2}
    assert parse_count(" 16,384 ") == parse_count("16384") == 16384


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_spec, "data model", "comma is missing"),
        (parse_spec, "'a' 'b'", "comma is missing"),
        (parse_spec, "P('data', None", "brackets"),
        (parse_spec, "a], [b", "brackets"),
        (parse_spec, "P('data)", "quote"),
        (parse_spec, "__import__('os').system('true')", "Cannot read"),
        (parse_spec, "(" * 3000, "limit"),
        (parse_mesh, "4x", "as a mesh"),
        (parse_mesh, "4.5", "as a mesh"),
        (parse_mesh, "16,384", "16384 or 16x384"),
        (parse_mesh, "data=1,024", "no separators"),
        (parse_mesh, "a=2, a=2", "twice"),
        (parse_count, "1.024", "whole number"),
    ],
)
def test_what_cannot_be_read_names_its_cause(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_a_printed_mesh_shape_is_a_mesh():
    assert parse_mesh("OrderedDict({'dp': 4, 'tp': 2})") == {"dp": 4, "tp": 2}
