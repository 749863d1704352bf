"""Which ids are one person, given links from an anonymous id to the id under which its user logged in.

An id belongs to the person whom all its links lead to, also through other links. An id whose links lead to
several people, such as a shared device's, stays a user of its own, so that it never makes two people one.
The result depends only on the set of links, not on their order.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import polars as pl


def resolve_links(links: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each id that belongs to a person with another id, that id. A link is (anonymous id, user id)."""
    links = [(source, target) for source, target in links if source != target]
    circle = _circles(links) if {source for source, _ in links} & {target for _, target in links} else {}
    targets, sources = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for source, target in links:
        source, target = circle.get(source, source), circle.get(target, target)
        if source != target:
            targets[source].add(target)
            sources[target].add(source)

    # Work back from the ids that link to nothing. An id is ready once all its targets are resolved.
    person: dict[str, str] = {}
    waiting = {source: len(own) for source, own in targets.items()}
    ready = [target for target in sources if target not in targets]
    while ready:
        for source in sources.get(ready.pop(), ()):
            waiting[source] -= 1
            if not waiting[source]:
                people = {person.get(target, target) for target in targets[source]}
                if len(people) == 1:
                    person[source] = people.pop()
                ready.append(source)
    return person | {member: person.get(least, least) for member, least in circle.items()}


def _circles(links: list[tuple[str, str]]) -> dict[str, str]:
    """Ids that lead to each other are one person. Maps all but the least id of each such circle to that."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ids = sorted({each for link in links for each in link})
    numbers = {each: number for number, each in enumerate(ids)}
    ends = np.array([(numbers[source], numbers[target]) for source, target in links]).T
    graph = coo_array((np.ones(len(links), bool), tuple(ends)), shape=(len(ids), len(ids)))
    _, circles = connected_components(graph, connection="strong")
    least = np.unique(circles, return_index=True)[1][circles]
    return {ids[number]: ids[least[number]] for number in np.flatnonzero(least != np.arange(len(ids)))}


def people_of(links: pl.DataFrame) -> pl.DataFrame:
    """`resolve_links` for a table of distinct `anonymous_id` and `user_id`. The result has them too."""
    source, target = pl.col("anonymous_id"), pl.col("user_id")
    links = links.filter(source != target)
    is_plain = source.is_unique() & ~source.is_in(target.implode()) & ~target.is_in(source.implode())
    resolved = resolve_links(links.filter(~is_plain).iter_rows())
    return pl.concat(
        [links.filter(is_plain), pl.DataFrame(list(resolved.items()), links.schema, orient="row")]
    )


def as_people(ids: pl.Series, people: pl.DataFrame) -> pl.Series:
    """Each user id replaced by its person's id, from `people_of`. Integers stay integers if they can."""
    distinct = ids.unique().drop_nulls()
    texts = distinct.cast(pl.String)
    found = pl.DataFrame({"id": distinct, "anonymous_id": texts}).join(people, on="anonymous_id")
    if found.is_empty():
        return ids
    if ids.dtype.is_integer():
        integers = found["user_id"].cast(ids.dtype, strict=False)
        if integers.cast(pl.String).equals(found["user_id"]):
            return ids.replace(found["id"], integers)
    return ids.cast(pl.String).replace(found["anonymous_id"], found["user_id"])
