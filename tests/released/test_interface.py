import inspect
import re

from released.interface import REFERENCE, current, pinned


def test_nothing_that_was_promised_is_gone():
    assert sorted(pinned() - current()) == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(current() - pinned()) == [], "To promise these for good, run: python tests/released/interface.py"


def test_every_listed_member_exists():
    """Attributes that only instances have are looked for in the source of their class."""
    for name, members in (pair for names in REFERENCE["PUBLIC"].values() for pair in names.items()):
        own = REFERENCE["named"](name)
        for member in (each for each in members.split() if not hasattr(own, each)):
            bases = [base for base in own.__mro__ if base.__module__.startswith("offline_rl")]
            declared = any(member in inspect.get_annotations(base) for base in bases)
            assigned = any(re.search(rf"self\.{member}\b[^=(\n]* = ", inspect.getsource(base)) for base in bases)
            assert declared or assigned, f"{name}.{member}"
