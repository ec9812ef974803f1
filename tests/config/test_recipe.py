from dataclasses import asdict
from pathlib import Path

import pytest

from lcerank.config.recipe import Recipe
from lcerank.errors import InputError


def test_the_paper_preset_is_the_papers_recipe():
    expected = {
        "model": "google-bert/bert-base-uncased",
        "loss": "lce",
        "max_length": 512,
        "fields": ("url", "title", "text"),
        "separator": "token",
        "group_size": 8,
        "depth": 100,
        "positives": "all",
        "sampling": "uniform",
        "pointwise_weight": 0,
        "word_rate": 1,
        "dropout": "on",
        "groups_per_step": 4,
        "learning_rate": 1e-5,
        "warmup": 0.1,
        "weight_decay": 0.01,
        "epochs": 2,
    }

    assert expected.items() <= asdict(Recipe.read("paper")).items()


def test_a_file_saved_on_windows_changes_only_what_it_names(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_bytes('preset = "paper"\r\ngroup_size = 16\r\nfields = ["text"]\r\n'.encode("utf-8-sig"))

    recipe = Recipe.read(path)

    assert (recipe.group_size, recipe.fields, recipe.learning_rate) == (16, ("text",), 1e-5)


def test_one_length_of_training_displaces_the_other():
    short = Recipe.preset("paper").replace(max_groups=40, epochs=None)

    assert (short.epochs, short.max_groups) == (None, 40)
    assert short.replace(epochs=0.5).max_groups is None
    with pytest.raises(InputError, match="mutually exclusive"):
        short.replace(epochs=1, max_groups=10)


def test_a_model_may_be_a_path():
    assert Recipe(model=Path("out/model")).model == str(Path("out/model"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("group-size = 4", "did you mean group_size"),
        ("group_size = 1", "`group_size` must be an integer, 2 or more; got 1"),
        ("max_groups = 2.5", "an integer"),
        ("seed = true", "an integer"),
        ('learning_rate = "1e-5"', "must be a number above 0"),
        ("learning_rate = inf", "must be a number above 0"),
        ("warmup = 100", "from 0 to 1"),
        ('loss = "hinge"', "lce or pointwise"),
        ('precision = "int8"', "auto or fp32"),
        ('fields = "text"', "a list of field names"),
        ('model = ""', "model directory"),
        ('preset = "fast"', "default or paper"),
        ("loss = lce", "line 1"),
        pytest.param("fields = " + "[" * 5000 + "]" * 5000, "flat TOML", id="nested arrays"),
        pytest.param("fields = " + "{a = " * 5000 + "1" + "}" * 5000, "flat TOML", id="nested tables"),
        pytest.param("seed = " + "9" * 5000, "flat TOML", id="long integer"),
        pytest.param("warmup = " + "9" * 400, "from 0 to 1", id="integer beyond float range"),
        pytest.param("# " + "x" * 2**20, "at most 64 kB", id="large file"),
    ],
)
def test_a_bad_setting_is_refused_with_the_file_and_the_remedy(tmp_path, line, message):
    path = tmp_path / "recipe.toml"
    path.write_text(line + "\n")

    with pytest.raises(InputError, match=rf"recipe\.toml.*{message}"):
        Recipe.read(path)


def test_a_mistyped_preset_lists_the_presets():
    with pytest.raises(InputError, match="default or paper"):
        Recipe.read("papre")
