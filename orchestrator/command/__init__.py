"""Turns a config into a program's arguments, and what the program prints or writes into reports."""

from .line import Command
from .metric_file import MetricFileReader
from .output import OutputReader

__all__ = ["Command", "MetricFileReader", "OutputReader"]
