"""Forms of HLO that the installed JAX may not print today, and ones that nobody knows yet."""

import jax
import pytest

import jaxviz as jv
from jaxviz.steps.hlo import collectives, values
from jaxviz.steps.hlo.module import Module
from jaxviz.steps.hlo.program import Program

pytestmark = pytest.mark.once

MESH = jv.Plan("a=2, b=4").device_mesh


def read(*lines, before=""):
    body = "\n".join(f"  {line}" for line in ("%p = bf16[8,2]{1,0} parameter(0)", *lines))
    text = f"HloModule m\n\n{before}\nENTRY %main (p: bf16[8,2]) -> bf16[8,2] {{\n{body}\n}}\n"
    found, unread = collectives.read_sent_arrays(Program(text, {}), MESH.size)
    axes = [tuple(collectives.axes_spanned(x.groups, MESH.sizes)) for x in found]
    return [(x.kind, a, x.array.nbytes, x.count) for x, a in zip(found, axes, strict=True)], unread


@pytest.mark.parametrize(
    ("groups", "axes", "members"),
    [
        ("{}", "ab", 8),
        ("{{0,4},{1,5},{2,6},{3,7}}", "a", 2),
        ("[2,4]<=[8]", "b", 4),
        ("[4,2]<=[2,4]T(1,0)", "a", 2),
        ("mesh['x'=2,'y'=4] {'y'}", "b", 4),
        ("mesh['x'=2,'y'=4] {'y','x'}", "ab", 8),
        ("mesh['x'=8] {'x':(1)2}", "a", 2),
        ("mesh['x'=8] {'x':(2)4}", "b", 4),
        ("mesh['x'=8] {'x':(1)2,'x':(4)2}", "ab", 4),
        ("mesh['x'=4,'y'=2], device_ids=([2,4]T(1,0)) {'y'}", "a", 2),
        ("mesh['x'=4,'y'=2], device_ids=(0,4,1,5,2,6,3,7) {'x'}", "b", 4),
        ("mesh['a, b}'=2,'it\\'s'=4] {'a, b}'}", "a", 2),
    ],
)
def test_every_way_of_writing_groups(groups, axes, members):
    line = (
        f"ROOT %g = bf16[{8 * members},2] all-gather(%p), replica_groups={groups}, dimensions={{0}}"
    )
    assert read(line) == ([("all-gather", tuple(axes), 32 * members, 1)], [])


def test_a_combined_asynchronous_gather_counts_once_by_its_outputs():
    assert read(
        "%q = s4[3]{0} parameter(1)",
        "%s = ((bf16[8,2], s4[3]), (bf16[32,2], s4[12])) all-gather-start(%p, /*index=1*/%q), "
        "replica_groups=[2,4]<=[8]",
        "ROOT %d = (bf16[32,2], s4[12]) all-gather-done(%s)",
    ) == ([("all-gather", ("b",), 128, 1), ("all-gather", ("b",), 6, 1)], [])


def test_an_element_of_a_tuple_may_be_written_in_place():
    assert read(
        "%t = (f32[2]{0}, /*index=1*/(pred[5]{0}, f32[3,3]{1,0})) parameter(1)",
        "ROOT %r = pred[5] all-reduce(%t#1#0), replica_groups={}",
    ) == ([("all-reduce", ("a", "b"), 5, 1)], [])


def test_a_wrapped_collective_counts_once():
    wrapped = """%wrapped (x: f32[8]) -> f32[2] {
  %x = f32[8] parameter(0)
  ROOT %rs = f32[2] reduce-scatter(%x), replica_groups=[2,4]<=[8]
}
"""
    assert read(
        "%s = ((f32[8]), f32[2]) async-start(%p), calls=%wrapped",
        "ROOT %d = f32[2] async-done(%s), calls=%wrapped",
        before=wrapped,
    ) == ([("reduce-scatter", ("b",), 32, 1)], [])


def test_a_users_names_are_not_taken_for_attributes():
    line = 'ROOT %n = bf16[8,2] negate(%p), metadata={op_name="channel_id=1, calls=%main"}'
    assert read(line) == ([], [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%x = f32[] all-reduce(%p), replica_groups=rings<3>", "the form of its groups"),
        ("%x = f32[] all-reduce(%p), replica_groups={{0,1},{2}}", "the form of its groups"),
        ("%x = f32[] all-reduce(%p), replica_groups={{0}}", "do not cover"),
        ("%x = f32[] all-reduce(%nowhere), replica_groups={}", "the operand nowhere"),
        ("%x = f32[<=8] all-gather(%p), replica_groups={}", "the shape"),
        ("%x = f32[] ragged-all-to-all(%p), replica_groups={}", "ragged-all-to-all"),
        ("%x = f32[] send(%p), channel_id=4", "send"),
        ("%x := all-reduce %p", "the line %x := all-reduce"),
    ],
)
def test_what_cannot_be_read_is_reported(line, words):
    found, [reason] = read(line, "ROOT %r = bf16[8,2] negate(%p)")
    assert not found
    assert words in reason


def test_a_module_that_cannot_be_read_is_not_called_silent(monkeypatch):
    monkeypatch.setattr(Module, "parse", lambda _: Module())
    run = jv.dry_run(lambda x: x, 1.0, plan=jv.Plan("2"))
    assert [f.code for f in run.findings] == ["partly-checked"]
    assert "No collective that could be read" in str(run)


@pytest.mark.parametrize(
    ("text", "spec", "manual", "unreduced"),
    [
        ("", (), (), ()),
        ("{maximal device=0}", (), (), ()),
        ("{manual}", (), ("a", "b"), ()),
        ("{unreduced}", (), (), ("a", "b")),
        ("{devices=[4,2]0,4,1,5,2,6,3,7}", ("b", "a"), (), ()),
        ("{devices=[1,2,4]<=[8] last_tile_dim_replicate}", (None, "a"), (), ()),
        ("{devices=[2,4]<=[8] last_tile_dims={manual}}", ("a",), ("b",), ()),
        ("{devices=[1,2,4]<=[8] last_tile_dims={unreduced, manual}}", (None,), ("b",), ("a",)),
        ("{mesh[], replicated}", (), (), ()),
        ("{mesh['x'=2,'y'=4], [{'y'}, {}], manual={'x'}}", ("b", None), ("a",), ()),
        ("{mesh['x'=2,'y'=4], [{'y':(1)2}], unreduced={'x'}}", ("b:0",), (), ("a",)),
        ("{mesh['x'=4,'y'=2], device_ids=([2,4]T(1,0)), [{'y'}]}", ("a",), (), ()),
    ],
)
def test_every_way_of_writing_a_sharding(text, spec, manual, unreduced):
    if text.startswith("{mesh") and jax.__version_info__ < (0, 10):
        pytest.skip("needs a jaxlib that knows named shardings")
    assert values.read_sharding(text, MESH)[1:] == (spec, manual, unreduced)
