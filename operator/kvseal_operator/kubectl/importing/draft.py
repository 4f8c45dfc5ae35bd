"""The resource that an import builds up, and what its user must be told."""

from dataclasses import dataclass, field

from kvseal_operator.api.names import Object


@dataclass
class Draft:
    """No note quotes a setting's value, which could be a secret."""

    name: str
    spec: Object = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What must be mended by hand before the resource can serve."""

    def put(self, path: str, value: object) -> None:
        """Set a field of the spec, unless the value is empty."""
        if value in (None, "", [], {}):
            return
        *sections, last = path.split(".")
        section = self.spec
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = value

    def move(self, what: str, path: str, value: object) -> None:
        self.put(path, value)
        self.notes.append(f"moved: {what} to spec.{path}")

    def leave_out(self, what: str, why: str) -> None:
        self.notes.append(f"left out: {what}: {why.removeprefix('refused: ')}")

    def ask(self, step: str) -> None:
        self.notes.append(f"to do: {step}")
