"""Shares out the threads of the GPU among runs, agents and the elements of tensors.

One Triton program keeps its runs for a whole block of steps. Its threads form *lanes*, which take
independent turns side by side: either several runs, or else the turns of each outermost `each`.
"""

from dataclasses import dataclass

from fedsgd.engines.ir import Graph, Node, Region, is_repeated

WARP = 32
# Elements of one tensor for each thread: what is aimed at, and the most that stay in registers.
_SHARE, _MOST_HELD = 8, 32
_MOST_THREADS = 512
# Four threads that read neighbouring doubles use all of the 32 bytes that the cache fetches.
_SECTOR_THREADS = 4
# So many threads keep one multiprocessor busy.
_BUSY_THREADS = 1024


def padded(size: int) -> int:
    """Each axis of a Triton block has a power of two as its length."""
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Team:
    """`lanes` turns side by side, with `threads` threads for each."""

    lanes: int
    threads: int

    @property
    def size(self) -> int:
        return self.lanes * self.threads

    @property
    def capacity(self) -> int:
        """The most elements that one turn handles at a time."""
        return self.threads * (_MOST_HELD if self.size < _MOST_THREADS else _MOST_HELD // 2)


def _width(region: Region) -> int:
    """The padded size of the largest tensor that the region's own turn works on."""
    sizes = [1]
    for node in region.nodes:
        if node.op == "loop":
            sizes.append(_width(node.detail))
        elif node.op in ("pointwise", "gather", "read", "carry"):
            sizes.append(node.size)
    return padded(max(sizes))


def _writes_own_rows(each: Node) -> bool:
    """Turns that all write to one row have to keep their order."""
    varying: set[Node] = set()
    for node in each.detail.walk():
        if node.op == "write" and node.args[0] not in varying:
            return False
        is_own_index = node.op == "index" and node.region is each.detail
        if is_own_index or not varying.isdisjoint(node.args):
            varying.add(node)
    return True


def _repeated_eaches(region: Region) -> list[Node]:
    """The outermost ones."""
    found = []
    for node in region.nodes:
        if node.op == "each" and is_repeated(node):
            found.append(node)
        elif node.op == "loop":
            found += _repeated_eaches(node.detail)
    return found


def _within(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def team_of_runs(graph: Graph, runs: int, processors: int) -> Team:
    """All threads of one program, on a GPU with so many multiprocessors."""
    # With few runs, more threads shorten a step. With many, they would only repeat its scalar work.
    affordable = padded(max(1, processors * _BUSY_THREADS // runs) + 1) // 2
    width = _width(graph.root)
    bodies = [(padded(each.args[0].detail), _width(each.detail)) for each in _repeated_eaches(graph.root)]
    if not bodies and affordable < WARP and width <= WARP // 2 * _SHARE:
        threads = max(1, affordable, width // _MOST_HELD * 2)
        return Team(WARP // threads, threads)
    # A reduction within one warp needs no barrier, so a run's own tensors are spread more thinly.
    wanted = max(
        [width // (2 * _SHARE), *(count * _within(size // _SHARE, 1, WARP) for count, size in bodies)]
    )
    needed = max([width // _MOST_HELD, WARP])
    return Team(1, min(max(min(wanted, affordable), needed), _MOST_THREADS))


def team_of_each(each: Node, outer: Team) -> Team | None:
    """How the outer team's threads share the turns of an `each`. None if the turns follow each other."""
    width = _width(each.detail)
    least = _within(max(width // _MOST_HELD, min(width // _SHARE, _SECTOR_THREADS)), 1, outer.threads)
    lanes = min(padded(each.args[0].detail), outer.threads // least)
    if outer.lanes > 1 or lanes == 1 or not _writes_own_rows(each):
        return None
    return Team(lanes, outer.threads // lanes)
