"""What one comparison is made of, and how it ended. Both are plain data, which can be sent to a worker and printed."""

from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True)
class Case:
    """The defaults are the simplest choices, and shrinking moves towards them."""

    seed: int = 0  # picks the values of the tensors
    device: str = "cpu"
    kind: str = "reference"
    uses: tuple[str, ...] = ()  # the outermost first: ("jvp", "vmap:x") is jvp(vmap(op, in_dims=(0, None)))
    body: str = "product"
    dtype: str = "float64"
    view: str = "plain"
    sharing: str = "distinct"
    results: str = "all"
    entry: str = "apply"
    path: str = "direct"
    warm_up: int = 0  # how many training steps the op has made before

    def differences(self, other):
        """The fields in which this case differs from the other, as the command line takes them."""
        mine, theirs = asdict(self), asdict(other)
        changed = {name: value for name, value in mine.items() if value != theirs[name]}
        return [f"{name}={','.join(value) if name == 'uses' else value}" for name, value in changed.items()]

    def changed(self, settings):
        """The inverse of `differences`."""
        parsers = {"uses": lambda text: tuple(filter(None, text.split(","))), "seed": int, "warm_up": int}
        pairs = (setting.split("=", 1) for setting in settings)
        return replace(self, **{name: parsers.get(name, str)(text) for name, text in pairs})

    def __str__(self):
        return " ".join(self.differences(Case(self.seed, self.device, kind="")))


STATUSES = ("compared", "refused", "discarded", "failed")


@dataclass(frozen=True)
class Outcome:
    status: str
    reason: str = ""  # free of names and numbers that vary, so that equal reasons suggest one cause
    detail: str = ""
