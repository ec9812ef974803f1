"""Settings for where and how a job runs. None of them changes what is trained."""

from dataclasses import dataclass

from lcerank.config.settings import DIRECTORY, Config, declare_setting, require_integer, require_text


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig(Config):
    device: str = declare_setting("auto", require_text("a device name"), "auto, cpu, cuda, cuda:N or mps")
    threads: int | None = declare_setting(None, require_integer(), "CPU cores to use (default: all available)")
    tensorboard: str | None = declare_setting(None, DIRECTORY, "directory for TensorBoard training curves")


DEFAULT_RUNTIME = RuntimeConfig()
