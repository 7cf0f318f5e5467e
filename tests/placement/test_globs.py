import fnmatch
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxviz as jv
import jaxviz.placement.patterns as globs
from tests.helpers import struct

pytestmark = pytest.mark.once

texts = st.lists(st.text("ab/*?[]!", min_size=1, max_size=5), max_size=8).map(tuple)


@given(texts, texts, st.sampled_from([0, 1, 32]))
def test_the_index_finds_what_trying_every_pattern_finds(patterns, paths, crowded):
    with mock.patch.object(globs, "_CROWDED", crowded):
        found = globs.first_matches.__wrapped__(patterns, paths)
    for path, winner in zip(paths, found, strict=True):
        hits = (n for n, p in enumerate(patterns) if fnmatch.fnmatchcase(f"/{path}", f"*/{p}"))
        assert winner == next(hits, None)


@pytest.mark.parametrize("form", ["{}/*", "{}/*/kernel", "*{}/?/*", "{}/[01]/k*"])
def test_ten_times_the_rules_and_leaves_take_at_most_twelve_times_the_matches(form):
    def matches(size):
        names = ["".join(chr(97 + int(digit)) for digit in f"{n:03}") for n in range(size)]
        tree = {name: [{"kernel": struct(8, 8)}] * 2 for name in names}
        specs = [P("data"), P("model"), P(None, "data")]
        plan = jv.Plan("4x2", {form.format(name): specs[n % 3] for n, name in enumerate(names)})
        globs.first_matches.cache_clear()
        with mock.patch.object(fnmatch, "fnmatchcase", wraps=fnmatch.fnmatchcase) as match:
            preview = plan.preview(tree)
            assert jv.Plan.from_tree(preview).preview(tree) == preview
        return match.call_count

    assert matches(600) <= 12 * matches(60)
