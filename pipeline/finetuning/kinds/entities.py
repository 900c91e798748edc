"""Tags -> entities, by the rules of seqeval's default mode, which are those of conlleval."""

import re
from collections.abc import Iterable, Sequence

OUTSIDE = "O"
# B begins an entity, I is inside one, E ends one and S is one by itself. BILOU and BMES have other letters for those.
ROLES = {"B": "B", "I": "I", "E": "E", "S": "S", "M": "I", "L": "E", "U": "S"}
_ENTITY_TAG = re.compile(r"[BIESMLU]-.+|[BIESM]")


def is_entity_tag(tag: str) -> bool:
    return tag == OUTSIDE or bool(_ENTITY_TAG.fullmatch(tag))


def marks_entities(tags: Iterable[str]) -> bool:
    """Tell whether most of these distinct tags are like B-PER, rather than like NOUN."""
    votes = [is_entity_tag(tag) for tag in tags]
    return 2 * sum(votes) > len(votes)


def role(tag: str) -> str:
    return ROLES.get(tag[0], OUTSIDE) if is_entity_tag(tag) else OUTSIDE


def entities(tags: Sequence[str]) -> dict[tuple[int, int], str]:
    """Map (first word, last word) to the type. A tag that cannot go on with the entity before it begins one."""
    found = {}
    start = 0
    for index, tag in enumerate(tags):
        if role(tag) == OUTSIDE:
            continue
        if not (index and _goes_on(tags[index - 1], tag)):
            start = index
        if index + 1 == len(tags) or not _goes_on(tag, tags[index + 1]):
            found[start, index] = tag[2:] or "entity"
    return found


def _goes_on(before: str, tag: str) -> bool:
    return role(before) in "BI" and role(tag) in "IE" and before[2:] == tag[2:]
