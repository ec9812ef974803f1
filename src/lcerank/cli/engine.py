"""Flags that configure OpenSearch or Elasticsearch as the first stage."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.options import add_settings
from lcerank.config.engine import EngineConfig
from lcerank.config.settings import format_flag
from lcerank.errors import InputError


def add_engine(parser: ArgumentParser, add_index_flag: bool = True) -> None:
    """Add the engine flags. A command with its own index argument passes `add_index_flag=False`."""
    group = parser.add_argument_group(
        "OpenSearch or Elasticsearch as the first stage",
        "Credentials come from LCERANK_ENGINE_USER and LCERANK_ENGINE_PASSWORD, or LCERANK_ENGINE_API_KEY.",
    )
    setting_names = [name for name in EngineConfig.get_setting_names() if add_index_flag or name != "engine_index"]
    add_settings(group, EngineConfig(), *setting_names)


def pop_engine(arguments: dict[str, Any], index: str | None = None) -> lcerank.Engine | None:
    """Remove the engine settings from `arguments`, and return the engine that they describe, if any."""
    setting_names = [name for name in EngineConfig.get_setting_names() if name in arguments]
    if not setting_names:
        return None
    config = EngineConfig.pop_from(arguments)
    if config.engine is None:
        raise InputError(f"{format_flag(setting_names[0])} requires --engine URL.")
    if conflict := next((name for name in ("retriever", "run") if name in arguments), None):
        raise InputError(f"--engine and {format_flag(conflict)} are mutually exclusive. Pass one of them.")
    if (index := config.engine_index or index) is None:
        raise InputError("--engine requires --engine-index NAME, the index or alias to search.")
    return lcerank.Engine(
        config.engine, index, config.engine_template, id_field=config.engine_id_field, ca_file=config.engine_ca
    )
