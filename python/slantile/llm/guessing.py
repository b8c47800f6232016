"""Guesses that a sequence goes on as it did the last time that it ended in the same tokens."""

from collections.abc import Sequence

_MOST_GUESSES = 15
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 16
# How often a guess is right at first, by the length of the match that it continues.
_PRIOR = (0.0, 0.0, 0.2, 0.35, 0.45, 0.5, 0.55, 0.6, *[0.7] * 8, 0.9)
# Lengths that share one estimate, since a reply has too few tokens to learn one for each.
_CLASS = (0, 0, 2, 3, 4, 4, 6, 6, *[8] * 8, 16)
_LEARNING_RATE = 0.15


def _letter(token: int) -> str:
    return chr(token % 0x110000)


class Guesser:
    """Follows one sequence's tokens. It scores its guess at every token, which is free, and offers
    only guesses that are likely to repay their rows. No clock steers it, so all ranks guess alike.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        # With a letter for each token, str.rfind is the n-gram index.
        self._text = "".join(map(_letter, tokens))
        self._chance = list(_PRIOR)
        self._source = self._match = 0

    def _search(self) -> None:
        """Finds the latest of the longest matches. `_source` is the position after it."""
        text, end, self._match = self._text, len(self._text) - 1, 0
        while (length := max(self._match + 1, _SHORTEST_MATCH)) <= min(_LONGEST_MATCH, end):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._match = length
            self._source = end = start + length

    def push(self, token: int) -> None:
        letter = _letter(token)
        right = self._match > 0 and self._text[self._source] == letter
        if kind := _CLASS[self._match]:
            self._chance[kind] += _LEARNING_RATE * (right - self._chance[kind])
        self._text += letter
        if right:
            self._source += 1
            self._match = min(self._match + 1, _LONGEST_MATCH)
        else:
            self._search()

    def guess(self, most: int, row_cost: float) -> list[int]:
        """At most `most` tokens. `row_cost` is a guess's time, over that of a token without any."""
        guesses: list[int] = []
        if not self._match:
            return guesses
        period = len(self._text) - self._source
        chance = tokens = time = 1.0
        for index in range(min(most, _MOST_GUESSES)):
            chance *= self._chance[_CLASS[min(self._match + index, _LONGEST_MATCH)]]
            if chance * time <= tokens * row_cost:
                break
            tokens += chance
            time += row_cost
            guesses.append(ord(self._text[self._source + index % period]))
        return guesses
