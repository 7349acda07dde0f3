"""The examples in the trainables' docstrings."""

import doctest
import importlib
import pkgutil

import pytest

from schuss import trainables


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(trainables.__path__)])
@pytest.mark.usefixtures("artifacts")
def test_the_examples_run(name):
    list(trainables.train({"data": "digits", "epochs": 1}))  # leaves the folder that some examples read
    assert doctest.testmod(importlib.import_module(f"schuss.trainables.{name}")).failed == 0
