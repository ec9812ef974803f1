"""Entry points that run all data checks, on input files or on the dataset and run that `fit` has loaded."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lcerank.config.data import DataConfig
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset, Run, Source, sample_queries
from lcerank.data.readers.summary import ReadSummary
from lcerank.data.splits import SPLITS
from lcerank.retrieval import Retriever
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.retrieval.retriever import SearchFunction
from lcerank.storage.artifacts import StrPath
from lcerank.workflows import first_stage
from lcerank.workflows.check import documents, labels, splits, unlabelled
from lcerank.workflows.check.diagnostic import DataDiagnostic

if TYPE_CHECKING:
    from lcerank.nn.checkpoint import ModelMetadata

VERSION = 1

_QUERY_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class DataCheckResult:
    """`inputs` reports what was read from each file, and `notes` how the data was then filtered and split."""

    first_stage: str
    counts: dict[str, int]
    notes: list[str]
    findings: list[DataDiagnostic]
    inputs: ReadSummary

    @property
    def warnings(self) -> list[DataDiagnostic]:
        return [finding for finding in self.findings if finding.warning]

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def __str__(self) -> str:
        warning_count = len(self.warnings)
        sizes = "{documents:,} documents; {train:,} training, {dev:,} dev and {test:,} test queries"
        summary = f"{warning_count or 'No'} warning{'s' * (warning_count != 1)}. {sizes.format(**self.counts)}"
        header = "\n".join([f"{summary}. First stage: {self.first_stage}.", *self.notes])
        return "\n\n".join(filter(None, [header, self.inputs.format_text(), *map(str, self.findings)]))


def check(
    data: Source | None = None,
    *,
    retriever: str | Retriever | SearchFunction | None = None,
    run: first_stage.StoredRun | Sequence[first_stage.StoredRun] | None = None,
    recipe: StrPath | Recipe = "default",
    device: str = "auto",
    threads: int | None = None,
    **settings: Any,
) -> DataCheckResult:
    """Check the data that `fit` would train on. `settings` are `fit`'s data, retriever and recipe keywords."""
    data_config, retriever_config = DataConfig.pop_from(settings), RetrieverConfig.pop_from(settings)
    recipe = Recipe.read(recipe).replace(**settings)
    dataset = Dataset.read(data, **data_config.to_dict(), seed=recipe.seed, relevance_level=recipe.relevance_level)
    recipe.check_fields(dataset.corpus.fields)
    retrieval = first_stage.FirstStage(
        dataset, retriever, run, retriever_config, recipe.seed, RuntimeConfig(device=device, threads=threads)
    )
    sampled_ids = sample_queries(dataset.train | dataset.dev, _QUERY_SAMPLE_SIZE, recipe.seed)
    findings = check_data(dataset, retrieval.search(sampled_ids, recipe.depth), recipe)
    counts = {"documents": len(dataset.corpus)} | {split: len(getattr(dataset, split)) for split in SPLITS}
    return DataCheckResult(retrieval.display_name, counts, dataset.notes + retrieval.notes, findings, dataset.summary)


def check_data(dataset: Dataset, run: Run, recipe: Recipe, model: ModelMetadata | None = None) -> list[DataDiagnostic]:
    """Return the findings, warnings first. `run` has first-stage results for any subset of the train and dev queries.

    `model` is the metadata of `recipe.model`, if already loaded. The test qrels are never read, so that changes made
    in response to a finding cannot overfit them.
    """
    from lcerank.workflows.check import tokens  # Deferred, so that input errors are raised before torch loads.

    qrels = dataset.train | dataset.dev
    sampled_ids = sample_queries(qrels.keys() & run.query_ids, _QUERY_SAMPLE_SIZE, recipe.seed)
    run = run.select(sampled_ids).take_top(recipe.depth).bind(dataset.corpus)
    findings = [
        *tokens.check_tokenization(dataset, recipe, model),
        *labels.check_first_stage(dataset, {query: qrels[query] for query in sampled_ids}, run, recipe),
        *labels.find_queries_without_positives(dataset, qrels, recipe),
        *labels.find_queries_in_corpus(dataset, qrels, run, recipe),
        *unlabelled.find_unlabelled_positives(dataset, qrels, run, recipe),
        *documents.find_empty_and_duplicate_documents(dataset.corpus),
        *splits.find_leaked_queries(dataset),
        *splits.check_split_sizes(dataset, recipe),
    ]
    return sorted(findings, key=lambda finding: not finding.warning)
