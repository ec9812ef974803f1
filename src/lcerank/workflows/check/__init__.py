"""Dataset diagnostics that run in seconds, before any training."""

from lcerank.workflows.check.checks import DataCheckResult, check, check_data
from lcerank.workflows.check.diagnostic import DataDiagnostic

__all__ = ["DataCheckResult", "DataDiagnostic", "check", "check_data"]
