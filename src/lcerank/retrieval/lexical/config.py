"""Settings of the lexical retrievers."""

from dataclasses import dataclass

from lcerank.config.settings import FRACTION, Config, declare_setting, require_number

# These ranges exceed any practical value, and still keep every matching term's score above 0 in float32.
_K1_RANGE = require_number(lambda value: 0 <= value <= 1e6, "from 0 to 1,000,000")
_MU_RANGE = require_number(lambda value: 0.001 <= value <= 1e9, "from 0.001 to 1,000,000,000")


@dataclass(frozen=True, kw_only=True)
class BM25Config(Config):
    k1: float = declare_setting(0.9, _K1_RANGE, "term frequency saturation; higher values saturate later")
    b: float = declare_setting(0.4, FRACTION, "strength of document length normalisation")


@dataclass(frozen=True, kw_only=True)
class QueryLikelihoodConfig(Config):
    mu: float = declare_setting(2500, _MU_RANGE, "Dirichlet smoothing parameter")
