import functools
import re

import pytest

import ortlab


@pytest.fixture
def domain(request):
    """Ops stay registered for the life of the process, so each test has its own domain."""
    return "test." + re.sub(r"\W", "_", request.node.name)


@pytest.fixture
def op(domain):
    return functools.partial(ortlab.op, domain=domain)
