import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from onward.config.checking import checked
from onward.config.compose import compose
from onward.config.request import Request
from onward.config.schema import FIXED, HARMLESS, PATH
from onward.config.settings import Settings
from onward.engine.errors import UserError

CONFIG = Settings.parse(compose(Request("train", ("experiment=tabular",))))
KEYS = [key for key, _, _ in Settings.walk()]


def from_experiment(tmp_path, text, *words):
    (tmp_path / "experiment").mkdir(exist_ok=True)
    head = "# @package _global_\ndefaults: [tabular, _self_]\n"
    (tmp_path / "experiment/mine.yaml").write_text(head + text)
    request = Request("train", ("experiment=mine", *words), config_dirs=(tmp_path,))
    return checked(compose(request), request)


def test_settings_are_frozen_and_a_changed_copy_is_checked():
    with pytest.raises(ValidationError, match="frozen"):
        CONFIG.trainer.max_epochs = 3
    assert CONFIG.updated({"trainer.max_epochs": 3}).trainer.max_epochs == 3
    assert CONFIG.trainer.max_epochs == "auto"
    with pytest.raises(UserError, match=r"trainer\.max_epochs=0 is not possible"):
        CONFIG.updated({"trainer.max_epochs": 0})


def test_only_what_is_open_is_resolved():
    config = CONFIG.resolve({"threads": 3, "seed": 9, "data.absent": 1})
    assert (config.threads, config.seed, config.resolved) == (3, 0, ["threads"])
    assert "absent" not in config.data.to_dict()
    assert config.reopen("threads").threads == "auto" and config.reopen("seed").seed == 0


def test_values_come_back_as_they_were_typed():
    tree = compose(Request("train", ("experiment=tabular", "optimizer.weight_decay=0")))
    before, after = tree.flat(), Settings.parse(tree).to_tree().flat()
    assert {key: repr(after[key]) for key in before} == {k: repr(v) for k, v in before.items()}
    assert after.keys() - before.keys() == {
        "format_version",
        "id",
        "program",
        "resolved",
        "interpolated",
        "run_paths",
        "secrets_from",
    }


def test_a_field_says_what_it_is():
    assert "checkpoint.mirror" in Settings.marked(PATH)
    assert "model._target_" in Settings.marked(FIXED)
    assert "checkpoint" in Settings.marked(HARMLESS) and "seed" not in Settings.marked(HARMLESS)


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("seed", True, "a whole number from 0 up"),
        ("seed", "3", "a whole number from 0 up"),
        ("optimizer.lr", float("nan"), "a number above 0 or auto or null"),
        ("amp.backoff_factor", 1, "a number above 0 and below 1"),
        ("scheduler.warmup", 2, "a number from 0 up to 1 or auto"),
        ("trainer.max_time", {"fortnights": 1}, "DD:HH:MM:SS"),
        ("guard", 3, "a group of settings"),
    ],
)
def test_a_refusal_says_what_the_key_takes(key, value, said):
    with pytest.raises(UserError, match=f"(?s){key}=.*It takes {said}"):
        CONFIG.updated({key: value})


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.sampled_from(KEYS),
    scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.sampled_from("ab"), scalars),
)
def test_any_value_is_kept_or_refused_by_its_name(key, value):
    try:
        config = CONFIG.updated({key: value})
    except UserError as error:
        assert key.partition(".")[0] in error.cause and error.fix
    else:
        assert isinstance(value, dict) or repr(config.to_tree()[key]) == repr(value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("checkpoint: {keep_lst: 3}", "Did you mean checkpoint.keep_last?"),
        ("trainer: {max_epoch: 3}", "Did you mean trainer.max_epochs?"),
        ("sede: 3", "Did you mean seed?"),
        ("width: 3\nwidht: 4\nmodel: {hidden: '${width}'}", "widht is not a setting"),
    ],
)
def test_an_unknown_key_in_a_config_file_is_refused(tmp_path, text, said):
    with pytest.raises(UserError) as caught:
        from_experiment(tmp_path, text)
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("width: 8\nmodel: {hidden: '${width}'}", []),
        ("mine: {width: 8, note: x}\nmodel: {hidden: '${mine.width}'}", []),
        ("sizes: [8]\nmodel: {hidden: '${sizes[0]}'}", []),
        ("width: 8\nmodel: {hidden: '${oc.select:width,4}'}", []),
        ("amp: {n: 8, growth_interval: '${.n}'}\nmodel: {hidden: 8}", []),
        ("width: 4\nmodel: {hidden: '${width}'}", ["model.hidden=8"]),
        ("", ["+width=8", "model.hidden=${width}"]),
    ],
)
def test_a_key_of_ones_own_is_allowed_if_an_interpolation_reads_it(tmp_path, text, words):
    assert from_experiment(tmp_path, text, *words).model.hidden == 8
