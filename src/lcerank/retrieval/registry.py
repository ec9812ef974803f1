"""The built-in retrievers by name, and the settings that a caller passes to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from lcerank.config.settings import MODEL, Config, pop_keywords
from lcerank.errors import InputError
from lcerank.retrieval.dense.spec import DENSE_SPEC
from lcerank.retrieval.hdct.spec import HDCT_SPEC
from lcerank.retrieval.hybrid import HYBRID_SPEC
from lcerank.retrieval.lexical.specs import BM25_SPEC, QUERY_LIKELIHOOD_SPEC, TUNED_BM25_SPEC
from lcerank.retrieval.spec import BuildContext, IndexRetriever, RetrieverSpec
from lcerank.retrieval.tuned_dense.spec import TUNED_DENSE_SPEC, TUNED_HYBRID_SPEC

if TYPE_CHECKING:
    from lcerank.retrieval.inverted_index import InvertedIndex

RETRIEVER_SPECS: list[RetrieverSpec[Any, Any]] = [
    BM25_SPEC,
    TUNED_BM25_SPEC,
    QUERY_LIKELIHOOD_SPEC,
    HDCT_SPEC,
    DENSE_SPEC,
    HYBRID_SPEC,
    TUNED_DENSE_SPEC,
    TUNED_HYBRID_SPEC,
]
DEFAULT_RETRIEVER = BM25_SPEC.name


def get_spec(name: str) -> RetrieverSpec[Any, Any]:
    for spec in RETRIEVER_SPECS:
        if spec.name == name:
            return spec
    raise InputError(
        f"Unknown retriever {name!r}. Choose from {', '.join(spec.name for spec in RETRIEVER_SPECS)}, "
        "or pass a custom first stage's results with --run."
    )


def get_retrievers_by_setting() -> dict[str, list[str]]:
    """Return, for each setting, the names of the retrievers that accept it."""
    retrievers_by_setting: dict[str, list[str]] = {}
    for spec in RETRIEVER_SPECS:
        for setting in spec.config_type.get_setting_names():
            retrievers_by_setting.setdefault(setting, []).append(spec.name)
    return retrievers_by_setting


@dataclass(frozen=True)
class RetrieverConfig:
    """The retriever settings and the index `language` that a caller passed. None means that a value was not passed.

    Defaults are not filled in until `resolve`, because a saved index or another retriever has other defaults.
    """

    overrides: Mapping[str, Any] = field(default_factory=dict)
    language: str | None = None

    def __post_init__(self) -> None:
        overrides = {name: value for name, value in self.overrides.items() if value is not None}
        object.__setattr__(self, "overrides", overrides)

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> Self:
        """Remove `language` and every retriever's settings from `keywords`, and return a config with their values."""
        return cls(pop_keywords(keywords, *get_retrievers_by_setting()), keywords.pop("language", None))

    def to_dict(self) -> dict[str, Any]:
        return ({} if self.language is None else {"language": self.language}) | dict(self.overrides)

    def select(self, retriever_name: str) -> Self:
        """Return a copy without the overrides that `retriever_name` does not accept."""
        setting_names = get_spec(retriever_name).config_type.get_setting_names()
        return type(self)(
            {name: value for name, value in self.overrides.items() if name in setting_names}, self.language
        )

    def resolve(self, retriever_name: str) -> Config:
        """Return the validated config of `retriever_name`. An override that it does not accept is an error."""
        for setting in sorted(self.overrides.keys() - self.select(retriever_name).overrides.keys()):
            alternatives = " or ".join(get_retrievers_by_setting().get(setting, ()))
            remedy = f"omit it, or choose the retriever {alternatives}" if alternatives else "check its spelling"
            raise InputError(f"The retriever {retriever_name} has no setting {setting}: {remedy}.")
        return get_spec(retriever_name).config_type(**self.overrides)

    def get_model_overrides(self) -> dict[str, Any]:
        """Return the overrides whose values are model names or directories."""
        all_fields = (setting for spec in RETRIEVER_SPECS for setting in fields(spec.config_type))
        model_settings = {setting.name for setting in all_fields if setting.metadata["constraint"] is MODEL}
        return {name: value for name, value in self.overrides.items() if name in model_settings}


def build_retriever(index: InvertedIndex, name: str, config: RetrieverConfig, context: BuildContext) -> IndexRetriever:
    spec, resolved_config = get_spec(name), config.resolve(name)
    if context.labels and not spec.learns_from_labels:
        supervised_names = ", ".join(other.name for other in RETRIEVER_SPECS if other.learns_from_labels)
        raise InputError(f"The retriever {name} has no setting qrels: only {supervised_names} learn from labels.")
    return spec.build(index, resolved_config, context)
