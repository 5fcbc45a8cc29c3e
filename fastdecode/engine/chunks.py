"""Divides a prefill's tokens among the prompts that are being read."""

from collections.abc import Mapping

from fastdecode.engine.row import Row

_LEAST_SHARE = 16  # tokens: each chunk reads and writes its row's whole recurrent state


def fair_shares(unread: Mapping[Row, int], room: int) -> dict[Row, int]:
    """How many of their `unread` tokens the rows may feed, `room` at most in all. The largest shares come first.

    The shares are equal, except that a row leaves to the others what it doesn't need. Rows are taken in their order,
    for as long as each can have `_LEAST_SHARE` tokens.
    """
    taken: list[Row] = []
    promised = 0
    for row, count in unread.items():
        promised += min(count, _LEAST_SHARE)
        if taken and promised > room:
            break
        taken.append(row)
    level = room
    left = len(taken)
    for count in sorted(unread[row] for row in taken):
        if count * left > room:
            level = room // left
            break
        room -= count
        left -= 1
    shares = {row: min(unread[row], level) for row in taken}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
