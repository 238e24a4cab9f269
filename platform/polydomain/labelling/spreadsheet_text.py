"""Find the original of a text that a spreadsheet may have rewritten."""

import re
from collections.abc import Collection
from decimal import Decimal
from functools import cached_property

_NUMBER = re.compile(r"[-+]?[0-9]{1,64}([.,][0-9]{1,64})?([eE][-+]?[0-9]{1,3})?")
_SIGNIFICANT_DIGITS = 15


class OriginalTexts:
    def __init__(self, texts: Collection[str]) -> None:
        self._texts = texts

    def find_originals(self, text: str) -> list[str]:
        """Return every original that `text` may stand for.

        >>> texts = OriginalTexts({"007", "=a", "123456789012345678"})
        >>> [texts.find_originals(text) for text in ("7", "'=a", "1.23457E+17", "8")]
        [['007'], ['=a'], ['123456789012345678'], []]
        """
        for candidate in (text, text.removeprefix("'")):
            if candidate in self._texts:
                return [candidate]
        if not _NUMBER.fullmatch(text):
            return []
        number = _parse_number(text)
        tolerance = Decimal(0)
        if "e" in text.lower():  # It is rounded to the digits that it shows.
            tolerance = Decimal("0.5").scaleb(int(number.as_tuple().exponent))
        if number.adjusted() >= _SIGNIFICANT_DIGITS:
            tolerance = max(
                tolerance, Decimal(1).scaleb(number.adjusted() + 1 - _SIGNIFICANT_DIGITS)
            )
        return [name for name, value in self._numbers.items() if abs(value - number) <= tolerance]

    @cached_property
    def _numbers(self) -> dict[str, Decimal]:
        return {text: _parse_number(text) for text in self._texts if _NUMBER.fullmatch(text)}


def _parse_number(text: str) -> Decimal:
    return Decimal(text.replace(",", "."))
