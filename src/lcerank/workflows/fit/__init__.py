"""The main workflow: trains a reranker on a collection, and reports whether it improves on the first stage."""

from lcerank.workflows.fit.entry import fit
from lcerank.workflows.fit.report import Report

__all__ = ["Report", "fit"]
