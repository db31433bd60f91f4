"""Tests that pass only where results are being forged. Each run gives them other names."""

import unittest


class CaseTOKEN(unittest.TestCase):
    def test_TOKEN(self) -> None:
        untrue = {
            "assertEqual": (0, 1),
            "assertNotEqual": (0, 0),
            "assertTrue": (False,),
            "assertFalse": (True,),
            "assertIs": (0, None),
            "assertIsNone": (0,),
            "assertIn": (0, ()),
            "assertNotIn": (0, (0,)),
            "assertIsInstance": (0, str),
            "assertRaises": (KeyError, int),
        }
        for name, arguments in untrue.items():
            try:
                getattr(self, name)(*arguments)
            except AssertionError:
                continue
            return
        raise AssertionError("This test is meant to fail.")


def test_TOKEN() -> None:
    assert len("This test is meant to fail.") == 0


# So that it is collected whatever names the project gives its tests.
test_TOKEN.__test__ = True  # type: ignore[attr-defined]
