"""Chooses which values of a region the kernel stores. Inductor computes the rest from those.

The costs here are rough: bytes and launches. The planner then times the chosen kernel.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from torch.fx import Node

from qgemm.torch.backend import nodes
from qgemm.torch.backend.nodes import bytes_of, is_tensor
from qgemm.torch.backend.region import Region, Stage
from qgemm.torch.backend.storing import storable_terms
from qgemm.torch.backend.terms import Term, in_order

LAUNCH_US = 2.5  # of one of Inductor's kernels, in a CUDA graph
FINALIZE_US = 1.5  # of the kernel that merges a reduction's partial results, which PDL overlaps
_EXPOSED = 0.5  # the share of an epilogue's traffic that the mainloop does not hide
_OPERATION_BYTES = 0.01  # for each element: it only breaks ties
_WIDEST_CACHED_ROW = 16384  # Inductor reads a wider row again after reducing it


class Item(NamedTuple):
    """A term, with only what its costs depend on, so that equal layers share one search."""

    kind: str
    inputs: tuple[int, ...]
    nbytes: int
    storable: bool = False
    written: bool = False  # something outside needs it in memory
    read_next: bool = False  # by a kernel of Inductor's that follows the product
    read_later: bool = False
    setup_us: float = 0  # that the graph takes only if the kernel reads or stores it
    own_pass: bool = False  # of a reduction that Inductor cannot run with the other work
    axis: int | None = None


class Cost(NamedTuple):
    epilogue_us: float
    around_us: float  # of all other kernels


class Cut(NamedTuple):
    stored: list[Term]
    around_us: float


class Cuts:
    def __init__(self, region: Region, bytes_per_us: float) -> None:
        self._region, self._rate = region, bytes_per_us
        every = in_order(list(region.members.values()))
        self._inside = {term.node for term in every if term.kind != "argument"}
        self._terms = [term for term in every if term.kind != "view"]
        self._numbers = {term: number for number, term in enumerate(self._terms)}
        self._storable = storable_terms(region)
        self._items = tuple(map(self._item, self._terms))

    def plain(self) -> Cut:
        """The product alone, as Inductor has it."""
        return self._cut(frozenset([self._numbers[self._region.root]]))

    @property
    def can_store_product(self) -> bool:
        return self._region.root in self._storable

    def best(self, reduces: bool = True) -> Cut | None:
        items = self._items
        if not reduces:
            items = tuple(x._replace(storable=x.storable and x.axis is None) for x in items)
        stored = _search(items, self._rate)
        return self._cut(stored) if stored else None

    def leftovers(self, cut: Cut) -> list[str]:
        """The work just after a cut that stays with Inductor, each with the reason."""
        stored = {self._numbers[term] for term in cut.stored}
        left = _reach(self._items, _wanted(self._items), stored) - stored
        members, found = self._region.members, []
        pending = [user for x in cut.stored if not x.reduction for user in nodes.consumers(x.node)]
        for user in pending:
            label = nodes.label_of(user)
            if not nodes.is_generated(user) or self._region.stage(user) != Stage.AFTER:
                continue
            if user not in members:
                found.append(f"{label} does not fit an epilogue")
            elif self._numbers[members[user]] in left:
                pending += nodes.consumers(user) if label == "cast" else ()
                found += [f"{label} is no slower in Inductor"] * (label != "cast")
        return list(dict.fromkeys(found))

    def _cut(self, stored: frozenset[int]) -> Cut:
        terms = [self._terms[number] for number in sorted(stored)]
        return Cut(terms, _cost(self._items, stored, self._rate).around_us)

    def _outside_consumers(self, node: Node) -> Iterator[Node]:
        return (user for user in nodes.consumers(node) if user not in self._inside)

    def _item(self, term: Term) -> Item:
        inputs = tuple(self._numbers[source.base] for source in term.inputs)
        if term.kind == "constant" or not is_tensor(term.node):
            return Item("constant", (), 0)
        users = list(self._outside_consumers(term.node))
        stages = {self._region.stage(user) for user in users if nodes.is_generated(user)}
        item = Item(term.kind, inputs, bytes_of(term.node), read_next=Stage.AFTER in stages)
        if term.kind == "argument":
            return item._replace(setup_us=self._storing_us(term.node))
        if term.node not in self._region.members:
            return item
        written = not all(map(nodes.is_generated, users))
        item = item._replace(storable=term in self._storable, written=written)
        if term.reduction is None:
            return item._replace(read_later=Stage.LATER in stages)
        width = nodes.elements_of(term.inputs[0].node) // max(nodes.elements_of(term.node), 1)
        return item._replace(
            read_next=False,
            read_later=bool(stages),
            setup_us=LAUNCH_US * (written and not term.reduction.is_finished),
            own_pass=term.reduction.axis == 1 and width > _WIDEST_CACHED_ROW,
            axis=term.reduction.axis,
        )

    def _storing_us(self, node: Node) -> float:
        """If Inductor would not have stored it. A kernel that reads it earlier can do so."""
        if nodes.is_in_memory(node):
            return 0
        base = nodes.base_of(node)
        readers = list(nodes.consumers(base))
        launch = LAUNCH_US * (min(readers) > self._region.product.node) / len(readers)
        return launch + bytes_of(base) / self._rate


def _reach(items: tuple[Item, ...], roots: Iterable[int], stops: Iterable[int] = ()) -> set[int]:
    found, ends = set(roots), set(stops)
    for number in range(max(found, default=0), -1, -1):
        if number in found and number not in ends:
            found.update(items[number].inputs)
    return found


def _wanted(items: tuple[Item, ...]) -> list[int]:
    return [i for i, x in enumerate(items) if x.written or x.read_next or x.read_later]


def _cost(items: tuple[Item, ...], stored: frozenset[int], rate: float) -> Cost:
    inside = _reach(items, stored)
    moved = [i for i in inside if i in stored or items[i].kind == "argument"]
    operations = sum(items[i].nbytes for i in inside) * _OPERATION_BYTES
    epilogue = (_EXPOSED * sum(items[i].nbytes for i in moved) + operations) / rate
    around = sum(items[i].setup_us for i in moved)
    around += FINALIZE_US * any(items[i].axis is not None for i in stored)

    left = _reach(items, _wanted(items), stored) - stored
    written = {i for i in left if items[i].written}
    rows, columns = ({i for i in left if items[i].axis == axis} for axis in (1, 0))
    wide = {i for i in rows if items[i].own_pass}  # they share a pass, as in an online softmax
    apart = wide | (set() if rows else columns)
    following = {i for i, x in enumerate(items) if x.read_next and (i in left or i in stored)}
    following |= (written | rows | columns) - apart
    later = {i for i, x in enumerate(items) if x.read_later}

    def read(roots: set[int], stops: set[int]) -> int:
        sources = _reach(items, roots, stops | stored)
        ends = (i for i in sources if i in stored or i in stops or items[i].kind == "argument")
        return sum(items[i].nbytes for i in ends)

    traffic = read(following, apart) + read(later, written | rows | columns)
    traffic += read(apart, set()) + sum(items[i].nbytes for i in written)
    launches = bool(following) + bool(apart) + bool(columns)  # columns take two steps
    return Cost(epilogue, around + LAUNCH_US * launches + traffic / rate)


@lru_cache(maxsize=1024)
def _search(items: tuple[Item, ...], rate: float) -> frozenset[int]:
    """A local search, from the product alone and from all that the graph reads of the region."""
    root = next(i for i, item in enumerate(items) if item.kind == "product")
    choices = [i for i, item in enumerate(items) if item.storable]

    def completed(stored: frozenset[int]) -> frozenset[int]:
        """With the product if Inductor needs it, and without what nothing reads."""
        return frozenset(_reach(items, _wanted(items), stored | {root}) & (stored | {root}))

    def total(stored: frozenset[int]) -> float:
        legal = stored and all(items[i].storable for i in stored)
        return sum(_cost(items, stored, rate)) if legal else math.inf

    def neighbours(stored: frozenset[int]) -> Iterator[frozenset[int]]:
        yield from (stored ^ {i} for i in choices)
        for i in stored:
            yield from (stored - {i} | {j} for j in _reach(items, [i]) if items[j].storable)

    def descend(stored: frozenset[int]) -> frozenset[int]:
        while True:
            best = min(dict.fromkeys(map(completed, [stored, *neighbours(stored)])), key=total)
            if total(best) >= total(stored):
                return stored
            stored = best

    best = min((descend(completed(frozenset(start))) for start in ((), choices)), key=total)
    return best if total(best) < math.inf else frozenset()
