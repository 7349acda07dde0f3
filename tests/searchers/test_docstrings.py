"""The examples in the searchers' docstrings."""

import doctest
import importlib
import pkgutil

import pytest

from schuss import searchers


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(searchers.__path__)])
def test_the_examples_run(name):
    assert doctest.testmod(importlib.import_module(f"schuss.searchers.{name}")).failed == 0
