"""Test every promise that an op makes."""

from ._checking import CHECKS, check
from ._report import CheckError, Failure, Report
from ._samples import Sample

__all__ = ["CHECKS", "CheckError", "Failure", "Report", "Sample", "check"]
