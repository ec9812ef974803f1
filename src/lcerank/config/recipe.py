"""The settings of a training run, from a preset, a TOML file or keywords."""

import dataclasses
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from lcerank.config.settings import (
    FRACTION,
    MODEL,
    NON_NEGATIVE,
    POSITIVE,
    Config,
    Constraint,
    declare_setting,
    require_choice,
    require_integer,
    require_number,
)
from lcerank.errors import InputError

Loss = Literal["lce", "pointwise"]
Positives = Literal["retrieved", "all"]
Sampling = Literal["ranked", "uniform"]
Dropout = Literal["on", "off"]
Separator = Literal["space", "token"]
Windows = Literal["first", "max"]
TrainingPrecision = Literal["auto", "fp32", "bf16", "fp16"]

_MAX_RECIPE_BYTES = 64_000
_TEACHERS = Constraint(
    lambda models: all(map(MODEL.accepts, models or ())),
    MODEL.expected,
    {"action": "append", "metavar": "MODEL"},
    lambda models: tuple(map(MODEL.normalize, models if isinstance(models, list | tuple) else [models])) or None,
)
_FIELD_NAMES = Constraint(
    lambda names: isinstance(names, tuple) and bool(names) and all(isinstance(name, str) and name for name in names),
    'a list of field names, such as ["title", "text"]',
    {"type": lambda text: [name.strip() for name in text.split(",")], "metavar": "NAME,NAME"},
    lambda names: tuple(names) if isinstance(names, list) else names,
)


class OptionalFields(tuple[str, ...]):
    """Field names from a preset or a saved model, not from the user. Those that the corpus lacks are skipped."""

    __slots__ = ()


# The settings of version 0.1.0. Stored job keys include them all, so this set never changes.
_ALWAYS_IN_JOB_KEY = (  # noqa: SIM905
    "model loss pointwise_weight teacher label_weight group_size groups_per_step sampling max_length learning_rate "
    "word_rate dropout warmup weight_decay start_weight epochs max_groups depth positives relevance_level fields "
    "separator windows max_eval_queries precision save_every seed"
).split()
# The published method, without the default recipe's changes.
PLAIN_LCE: dict[str, Any] = {"pointwise_weight": 0.0, "word_rate": 1.0, "dropout": "on", "sampling": "uniform"}
_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        **PLAIN_LCE,
        "model": "google-bert/bert-base-uncased",
        "max_length": 512,
        "learning_rate": 1e-5,
        "epochs": 2,
        "positives": "all",
        "fields": OptionalFields(("url", "title", "text")),
        "separator": "token",
    },
}


@dataclass(frozen=True, kw_only=True)
class Recipe(Config):
    """What to train and how. A setting left at None is derived from the model and the data."""

    model: str = declare_setting("cross-encoder/ms-marco-MiniLM-L6-v2", MODEL, "starting reranker or plain encoder")
    loss: Loss = declare_setting("lce", require_choice(Loss), "training loss")
    pointwise_weight: float = declare_setting(0.2, NON_NEGATIVE, "weight of the pointwise loss added to the LCE loss")
    teacher: tuple[str, ...] | None = declare_setting(None, _TEACHERS, "reranker to distil; repeat for an ensemble")
    label_weight: float = declare_setting(0.5, FRACTION, "weight of the label loss when there is a teacher")
    group_size: int = declare_setting(8, require_integer(2), "documents per group: one positive and its negatives")
    groups_per_step: int = declare_setting(4, require_integer(), "groups per step, summed over all processes")
    sampling: Sampling = declare_setting("ranked", require_choice(Sampling), "ranked favours high-ranked negatives")
    max_length: int | None = declare_setting(None, require_integer(8), "tokens per pair (default: the model's)")
    learning_rate: float | None = declare_setting(None, POSITIVE, "peak learning rate (default: by model and data)")
    word_rate: float = declare_setting(3.0, POSITIVE, "learning rate multiplier for the word embeddings")
    dropout: Dropout = declare_setting("off", require_choice(Dropout), "apply the dropout in the model's config")
    warmup: float = declare_setting(0.1, FRACTION, "fraction of the steps used for learning rate warm-up")
    weight_decay: float = declare_setting(0.01, NON_NEGATIVE, "AdamW weight decay")
    start_weight: float | None = declare_setting(
        None,
        require_number(lambda value: 0 <= value < 1, "from 0 to below 1"),
        "weight of the starting reranker when it is averaged with the trained weights",
    )
    epochs: float | None = declare_setting(None, POSITIVE, "passes over the queries (default: by query count)")
    max_groups: int | None = declare_setting(None, require_integer(), "groups to train on, instead of --epochs")
    depth: int = declare_setting(100, require_integer(2), "first-stage results per query to mine and rerank")
    positives: Positives = declare_setting(
        "retrieved", require_choice(Positives), "sample positives from the retrieved results, or from all labels"
    )
    relevance_level: int = declare_setting(1, require_integer(), "lowest grade that counts as relevant")
    fields: tuple[str, ...] | None = declare_setting(None, _FIELD_NAMES, "corpus fields in the model's input")
    separator: Separator | None = declare_setting(None, require_choice(Separator), "separator between fields")
    windows: Windows | None = declare_setting(
        None, require_choice(Windows), "score a long document by its first or best window (default: the model's)"
    )
    max_eval_queries: int | None = declare_setting(
        None, require_integer(), "maximum dev queries and test queries (default: by their cost)"
    )
    precision: str = declare_setting("auto", require_choice(TrainingPrecision), "numeric precision of the model")
    save_every: int | None = declare_setting(None, require_integer(), "steps between saved states (default: by time)")
    seed: int = declare_setting(0, require_integer(0), "random seed for splits, sampling and training")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs is not None and self.max_groups is not None:
            raise InputError("`epochs` and `max_groups` are mutually exclusive. Pass one of them.")

    def to_job_key(self) -> dict[str, Any]:
        """Return the settings for a stored key. A newer setting is omitted at its default, so old keys stay valid."""
        defaults, settings = type(self)().to_dict(), self.to_dict() | {"save_every": None}
        return {
            name: settings[name] for name in settings if name in _ALWAYS_IN_JOB_KEY or settings[name] != defaults[name]
        }

    @classmethod
    def preset(cls, name: str) -> Self:
        """Return the preset `name`: `default`, or `paper` for the recipe of Gao, Dai and Callan (ECIR 2021)."""
        if not isinstance(name, str) or name not in _PRESETS:
            raise InputError(f"Unknown preset {name!r}. Use {' or '.join(_PRESETS)}.")
        return cls(**_PRESETS[name])

    @classmethod
    def read(cls, source: str | os.PathLike[str] | Self) -> Self:
        """Return the recipe for a preset name, a TOML file or a recipe. A file's `preset` key selects its defaults."""
        if not isinstance(source, str | os.PathLike):
            return source
        if isinstance(source, str) and source in _PRESETS:
            return cls.preset(source)
        path = Path(source)
        if not path.is_file() or path.stat().st_size > _MAX_RECIPE_BYTES:
            raise InputError(f"{path}: `recipe` must be a TOML file of at most 64 kB, {' or '.join(_PRESETS)}.")
        try:
            settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            return cls.preset(settings.pop("preset", "default")).replace(**settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f'{path} is not flat TOML in UTF-8: {error}. Write lines such as loss = "lce".') from None

    def check_fields(self, corpus_fields: tuple[str, ...]) -> None:
        """Raise an `InputError` if `fields` names a field that is not in `corpus_fields`."""
        missing_fields = [name for name in self.fields or () if name not in corpus_fields]
        if missing_fields and not isinstance(self.fields, OptionalFields):
            raise InputError(
                f"The corpus lacks {', '.join(map(repr, missing_fields))} from --fields; "
                f"available fields: {', '.join(corpus_fields)}."
            )

    def replace(self, /, **overrides: Any) -> Self:
        """Return a copy with `overrides` applied. Overriding `epochs` or `max_groups` clears the other."""
        overrides_length = overrides.get("epochs") is not None or overrides.get("max_groups") is not None
        recipe = dataclasses.replace(self, epochs=None, max_groups=None) if overrides_length else self
        return Config.replace(recipe, **overrides)
