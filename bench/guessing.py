"""Times writing replies with guessed tokens and without. docs/decoder.md has the figures."""

import argparse
import statistics
import time
from typing import Any

from slantile import llm

PASSAGE = (
    "The harbour lay under a thin fog when the first boats came back. Their crews unloaded crates"
    " of herring onto the quay, where a clerk weighed each one and wrote a number in a green "
    "book. By seven the market had opened, and buyers from the inland towns were arguing about "
    "the price of ice. An old crane, which nobody had oiled since spring, groaned whenever the "
    "wind turned west. Children ran between the carts on their way to school, and a cat slept "
    "through all of it."
)
TASKS: dict[str, tuple[str, float]] = {
    "repeat a passage": (f"Repeat this text exactly, word for word:\n\n{PASSAGE}", 0),
    "summarise it": (f"Summarise this text:\n\n{PASSAGE}", 0),
    "write code": ("Write a Python class for a stack, with tests.", 0),
    "explain": ("Why is the sky blue?", 0),
    "tell a story, sampled": ("Tell me a long story about a lighthouse.", 1),
}


def write(
    model: llm.Model, guess: bool, prompt: str, temperature: float
) -> tuple[list[int], float]:
    """The tokens after the first, and the seconds that they took."""
    options: dict[str, Any] = {"max_tokens": 110, "temperature": temperature, "seed": 0}
    stream = llm.Session(model, guess=guess).stream(
        [{"role": "user", "content": prompt}], **options
    )
    next(stream)
    start = time.perf_counter()
    return [token for piece in stream for token in piece.tokens], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a chat model: a folder, or OWNER/NAME on the hub")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = llm.load(args.model)
    for name, task in TASKS.items():
        rates, ratios = [], []
        for _ in range(args.rounds):
            (tokens, plain), (same, guessed) = (write(model, on, *task) for on in (False, True))
            if same != tokens:
                raise SystemExit(f"{name}: guessing changed the reply")
            rates.append(len(tokens) / plain)
            ratios.append(plain / guessed)
        rate, ratio = statistics.median(rates), statistics.median(ratios)
        print(f"{name}: {len(tokens)} tokens at {rate:.0f} a second; with guesses, {ratio:.2f} x")


if __name__ == "__main__":
    main()
