"""Showing things in Jupyter, where evaluating one must never fail or hang."""

from __future__ import annotations

from collections.abc import Callable


def show(text: str, nodes: int, limit: int, svg: Callable[[], str]) -> dict[str, str]:
    """A MIME bundle with the picture, or with the reason why there is none."""
    if nodes > limit:
        return {"text/plain": f"{text}\nNot drawn: over the limit of {limit:,} for a notebook."}
    try:
        return {"text/plain": text, "image/svg+xml": svg()}
    except Exception as error:
        return {"text/plain": f"{text}\nNot drawn: {error}"}
