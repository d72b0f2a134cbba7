from onward.engine.errors import suggest
from onward.engine.text import leaves, some


def test_some_counts_what_it_leaves_out():
    assert some([]) == ""
    assert some(range(5)) == "0, 1, 2, 3, 4"
    assert some(iter("abcd"), most=2) == "a, b and 2 more"
    assert suggest("?", range(23)).endswith("18, 19 and 3 more.")


def test_leaves_have_dotted_keys_and_an_empty_dictionary_has_none():
    tree = {"a": {"b": {"c": 1}, "empty": {}, 2: None}, "list": [{"d": 1}]}
    assert leaves(tree) == {"a.b.c": 1, "a.2": None, "list": [{"d": 1}]}
