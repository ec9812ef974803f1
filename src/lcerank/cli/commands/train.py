"""Train a reranker on mined groups or a training file."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.inputs import add_columns, add_inputs
from lcerank.cli.options import add_output, add_recipe, add_settings
from lcerank.config.data import ReadOptions
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import DEFAULT_RUNTIME
from lcerank.config.settings import pop_keywords
from lcerank.errors import DivergedError, InputError
from lcerank.progress import format_duration, log_message


def add_arguments(parser: ArgumentParser) -> None:
    help = "the output of lcerank mine, query/pos/neg JSON Lines, or triples"
    parser.add_argument("groups", metavar="GROUPS", help=help)
    add_output(parser, "MODEL", "the directory for the model")
    add_inputs(parser, "dev_qrels", "dev_run", "queries", "corpus")
    add_recipe(parser)
    add_settings(parser, Recipe(), *(name for name in Recipe.get_setting_names() if name != "positives"))
    add_columns(parser)
    add_settings(parser, DEFAULT_RUNTIME)


def run_command(groups: str, output: str, recipe: str = "default", overwrite: bool = False, **arguments: Any) -> None:
    from lcerank.data.readers.summary import open_read_scope
    from lcerank.storage.artifacts import check_output

    runtime_keywords = pop_keywords(arguments, *DEFAULT_RUNTIME.get_setting_names())
    read_options = ReadOptions.pop_from(arguments)
    dev_files = pop_keywords(arguments, "dev_run", "corpus", "queries", "dev_qrels")
    if 0 < len(dev_files) < 4:
        raise InputError("Evaluating on dev requires all of --dev-qrels, --dev-run, --queries and --corpus, or none.")
    training_recipe = lcerank.Recipe.read(recipe).replace(**arguments)
    check_output(output, "model", overwrite)
    with open_read_scope():
        training_groups = lcerank.Groups.read(groups, read_options, relevance_level=training_recipe.relevance_level)
        dev = None
        if dev_files:
            dev = lcerank.Dev(
                lcerank.Run.read(dev_files["dev_run"], read_options),
                lcerank.Corpus.read(dev_files["corpus"], read_options),
                lcerank.read_queries(dev_files["queries"], read_options),
                lcerank.read_qrels(dev_files["dev_qrels"], read_options),
            )
    training = lcerank.train(training_groups, output, training_recipe, dev=dev, overwrite=overwrite, **runtime_keywords)
    if training.diverged_at:
        raise DivergedError(f"Training did not finish. {output} contains the last checkpoint before divergence.")
    log_message(
        f"Trained on {training.groups:,} groups in {format_duration(training.seconds)}. The model is in {output}."
    )
