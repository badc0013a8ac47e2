"""A scenario's values stay values in the source that is written, and tidying changes no meaning."""

import ast
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.commands.repro.pruning import without_unused
from harness.commands.repro.source import call, in_a_docstring
from harness.commands.repro.wrapping import WIDTH, with_short_lines
from harness.report.text import one_line

WORDS = st.text() | st.text("\"'\\\n{}(),# a") | st.sampled_from(["lambda", "ﬁ", "None"])
VALUES = st.recursive(
    WORDS | st.floats(allow_nan=False) | st.integers() | st.booleans() | st.none() | st.just(math.inf),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(WORDS, inner),
    max_leaves=12,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.dictionaries(WORDS, VALUES, max_size=6))
def test_any_options_come_back_as_they_were(options):
    assert eval(with_short_lines(call("dict", **options))) == options


@settings(max_examples=150, deadline=None, derandomize=True)
@given(WORDS)
def test_any_words_stay_in_a_docstring(words):
    assert ast.literal_eval(f'"""{in_a_docstring(words)}"""') == one_line(words)


def test_a_long_line_is_broken_between_its_items():
    line = f"    x = f([(a, b) for a, b in {'c' * 60}], {'d' * 50}, g({', '.join('e' * 45)}))[0]"
    short = with_short_lines(f"if 1:\n{line}")
    assert max(map(len, short.split("\n"))) <= WIDTH
    assert ast.dump(ast.parse(short)) == ast.dump(ast.parse(f"if 1:\n{line}"))


def test_a_script_loses_the_definitions_that_nothing_uses():
    kept = "COUNT = 1\n\n\nclass Net:\n    pass\n\n\n"
    kept += "def main():\n    global COUNT\n    COUNT += 1\n    Net()\n\n\nmain()\n"
    assert without_unused(kept + "SIZE = 3\nclass Unused:\n    size = SIZE\n") == kept
