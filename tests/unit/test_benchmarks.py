"""CI runs no benchmark, so this keeps their scripted engine in step with what a replica reads."""

from benchmarks.scripted import Pretence
from rollserve.replica.group_runner import Backend


def test_the_scripted_engine_has_every_field_of_a_backend():
    assert Backend.__annotations__.keys() - set(dir(Pretence)) == set()
