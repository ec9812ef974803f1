"""Settings of label generation."""

from dataclasses import dataclass

from lcerank.config.settings import Config, declare_setting, require_text


@dataclass(frozen=True, kw_only=True)
class QueryGeneratorConfig(Config):
    writer: str | None = declare_setting(
        None,
        require_text("a URL", "URL"),
        "an OpenAI-compatible endpoint, which is sent excerpts of the documents (default: a local model)",
    )
    writer_model: str | None = declare_setting(None, require_text("a model name"), "the model that generates queries")
