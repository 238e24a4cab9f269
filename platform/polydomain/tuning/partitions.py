"""Recognize trials whose partitions into domains are nearly the same."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

_SAMPLE_COUNT = 1000
_MIN_AGREEMENT = 0.95


def encode_signature(settings_hash: str, domain_ids: Iterable[int]) -> str:
    """`settings_hash` covers all else that must be equal. Samples are in pseudorandom order."""
    return " ".join([settings_hash, *map(str, islice(domain_ids, _SAMPLE_COUNT))])


def are_signatures_similar(first: str, second: str) -> bool:
    """Whether nearly all samples agree under a one-to-one matching of the domains."""
    (first_hash, *first_ids), (second_hash, *second_ids) = first.split(), second.split()
    if first_hash != second_hash:
        return False
    matches: dict[str, str] = {}
    agreeing_count = 0
    for (first_id, second_id), count in Counter(
        zip(first_ids, second_ids, strict=True)
    ).most_common():
        if first_id not in matches and second_id not in matches.values():
            matches[first_id] = second_id
            agreeing_count += count
    return agreeing_count >= _MIN_AGREEMENT * len(first_ids)
