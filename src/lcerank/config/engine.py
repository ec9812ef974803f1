"""Command-line settings that make OpenSearch or Elasticsearch the first stage."""

from dataclasses import dataclass

from lcerank.config.settings import Config, declare_setting, require_text


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Config):
    engine: str | None = declare_setting(
        None, require_text("a URL", "URL"), "the engine's URL, such as http://localhost:9200"
    )
    engine_index: str | None = declare_setting(None, require_text("an index name"), "the index or alias to search")
    engine_template: str | None = declare_setting(
        None,
        require_text("a path", "FILE"),
        "the search request as JSON, with {{query}} for the text (default: match all fields)",
    )
    engine_id_field: str = declare_setting("_id", require_text("a field name"), "the field with the corpus's ids")
    engine_ca: str | None = declare_setting(
        None, require_text("a path", "FILE"), "a private certificate authority (PEM)"
    )
