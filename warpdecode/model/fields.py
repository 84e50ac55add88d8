"""Reads a config's values, and names the key of one that is wrong."""

from typing import Any


class Fields:
    """Typed access to a JSON object, in which null counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def _find(self, names: tuple[str, ...], default: Any) -> tuple[str, Any]:
        found = [name for name in names if name in self.values]
        if not found and default is None:
            raise ValueError(f"{' or '.join(names)} is missing")
        if any(self.values[name] != self.values[found[0]] for name in found[1:]):
            raise ValueError(f"{' and '.join(found)} mean the same, but differ")
        return (found[0], self.values[found[0]]) if found else (names[0], default)

    def count(self, *names: str, default: int | None = None) -> int:
        name, value = self._find(names, default)
        if type(value) not in (int, float) or not 0 < value < 2**31 or value % 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        _, value = self._find((name,), default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise ValueError(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        _, value = self._find((name,), default)
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {value!r}")
        return value

    def table(self, name: str) -> dict[str, Any]:
        _, value = self._find((name,), {})
        if not isinstance(value, dict):
            raise ValueError(f"{name} must be an object, not {value!r}")
        return Fields(value).values

    def require(self, name: str, supported: Any, feature: str) -> None:
        if self.values.get(name, supported) != supported:
            raise ValueError(f"{name} is {self.values[name]!r}, but {feature} is not supported")
