"""Several launches, with their constants packed once, that one call into C makes."""

from typing import Any

from cubin_loader._launcher import Steps
from cubin_loader.runtime.binding import Binding, positions, steps_of
from cubin_loader.runtime.tracing import TracedLaunch, record


class BoundSequence(Steps):
    """Launches from `Kernel.bind`, in order. It takes as many inputs as they name, or `inputs`.

    A tensor that is bound is kept, and is read again at each call.
    """

    def __init__(self, *bindings: Binding, inputs: int | None = None) -> None:
        if not all(isinstance(binding, Binding) for binding in bindings):
            raise TypeError("a BoundSequence takes launches that Kernel.bind has made")
        named = set(positions([(each.arguments, each.options) for each in bindings]))
        count = max(named, default=-1) + 1 if inputs is None else inputs
        if named and not 0 <= min(named) <= max(named) < count:
            raise ValueError(f"each Input must be from 0 to {count - 1}, not {sorted(named)}")
        super().__init__("the sequence", steps_of(bindings), count)
        self._bindings, self._inputs = bindings, count

    launch = TracedLaunch(lambda self: self._trace)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebind, (self._bindings, self._inputs)

    def _trace(self, *inputs: object, stream: object = None, pdl: bool | None = None) -> None:
        if len(inputs) != self._inputs:
            raise TypeError(f"the sequence takes {self._inputs} inputs, and got {len(inputs)}")
        changes = {} if pdl is None or pdl else {"pdl": False}
        bindings = [Binding(*each[:-1], each.options | changes) for each in self._bindings]
        record(bindings, inputs, stream)


def _rebind(bindings: tuple[Binding, ...], inputs: int) -> BoundSequence:
    return BoundSequence(*bindings, inputs=inputs)
