"""Cutting an update into each process's micro-batches."""

import itertools


def process_share(start: int, size: int, rank: int, processes: int) -> range:
    """Return the indices that one process takes of the `size` samples from `start` on.

    Lower ranks take the remainder, so rank 0's share is never empty.
    """
    even, extra = divmod(size, processes)
    first = start + rank * even + min(rank, extra)
    return range(first, first + even + (rank < extra))


def micro_batches(share: range, limit: int) -> list[range]:
    """Split a process's share of an update into micro-batches of at most `limit` samples.

    If the last would be under half full, the last two are evened out, so that BatchNorm sees no tiny batch.
    """
    full, remainder = divmod(len(share), limit)
    sizes = [limit] * full
    if full and 0 < 2 * remainder < limit:
        shared = limit + remainder
        sizes[-1:] = [shared - shared // 2, shared // 2]
    elif remainder:
        sizes.append(remainder)
    edges = itertools.accumulate(sizes, initial=share.start)
    return [range(first, end) for first, end in itertools.pairwise(edges)]
