"""Finds stop strings in text that arrives in pieces."""


class StopScanner:
    """Passes text on at once, but for a tail that could still become a stop string."""

    def __init__(self, stop_strings: list[str]) -> None:
        self._stops = stop_strings
        self._initials = {stop[0] for stop in stop_strings}
        self._held = ""
        self.match: str | None = None

    @property
    def has_matched(self) -> bool:
        return self.match is not None

    def add(self, text: str, *, may_stop: bool) -> str:
        """Return what can be delivered. Only a match that ends within `text` counts."""
        if not self._stops or not text:
            return text
        window = self._held + text
        if may_stop and (found := self._earliest_match(window)):
            start, self.match = found
            self._held = ""
            return window[:start]
        start = self._earliest_partial_match(window)
        self._held = window[start:]
        return window[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _earliest_match(self, window: str) -> tuple[int, str] | None:
        first_end = len(self._held) + 1
        found = ((window.find(stop, max(0, first_end - len(stop))), stop) for stop in self._stops)
        return min((match for match in found if match[0] >= 0), default=None)

    def _earliest_partial_match(self, window: str) -> int:
        for start, character in enumerate(window):
            if character in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
