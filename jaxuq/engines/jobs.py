"""What may be asked of an ODE model on many rows under a transformation, and both engines' answers.

A job's operands are the model's arrays and x, then anything that its kind adds. An operand that is
`per_row` has a first axis of rows, as all results do. P is how many numbers of a row's operands are
`varied`, and they are ordered as `Signature.varied` is.

    kind       adds                                     gives
    values                                              u[n, q], status[n]
    jacobian                                            u, status, ∂u/∂p[n, P, q]
    forward    K changes of each varied operand         the K changes of u, [n, K, q]
    reverse    a weight for each output, [n, q]         the gradient of their weighted sum, [n, P]
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxuq.engines import diffrax, fused
from jaxuq.engines.batches import Backend, Results
from jaxuq.engines.retry import Attempt


@dataclass(frozen=True)
class RowJob:
    signature: fused.Signature
    attempts: tuple[Attempt, ...]
    backend: Backend | None = None
    kind: Literal["values", "jacobian", "forward", "reverse"] = "values"

    def __repr__(self) -> str:
        return f"RowJob({self.kind})"

    @property
    def count(self) -> int:
        """How many of the operands are the model's."""
        return len(self.signature.operands)

    @property
    def sizes(self) -> list[int]:
        return [self.signature.operands[number].size for number in self.signature.varied]

    @property
    def per_row(self) -> list[bool]:
        own = [operand.per_row for operand in self.signature.operands]
        added = {"forward": [own[number] for number in self.signature.varied], "reverse": [True]}
        return own + added.get(self.kind, [])

    def becoming(self, kind: Any, changes: int = 0) -> "RowJob":
        """The kernel of a "forward" job carries the probe as one more direction."""
        directions = {"jacobian": sum(self.sizes), "forward": changes + 1}.get(kind, 0)
        signature = self.signature._replace(directions=directions)
        return dataclasses.replace(self, signature=signature, kind=kind)

    def marked(self, **marks: Sequence[Any]) -> "RowJob":
        return dataclasses.replace(self, signature=self.signature.marked(**marks))

    def results(self, n: int) -> list[tuple[tuple[int, ...], Any]]:
        q, dtype, numbers = self.signature.outputs, self.signature.dtype, sum(self.sizes)
        values = [((n, q), dtype), ((n,), np.dtype(np.int32))]
        return {
            "values": values,
            "jacobian": [*values, ((n, numbers, q), dtype)],
            "forward": [((n, self.signature.directions - 1, q), dtype)],
            "reverse": [((n, numbers), dtype)],
        }[self.kind]

    def split(self, flat: Array) -> list[Array]:
        """The last axis of P numbers as the varied operands' shapes."""
        parts = jnp.split(flat, list(itertools.accumulate(self.sizes))[:-1], -1)
        like = [self.signature.operands[number] for number in self.signature.varied]
        pairs = zip(parts, like, strict=True)
        return [part.reshape(flat.shape[:-1] + a.shape).astype(a.dtype) for part, a in pairs]

    def is_fused(self, platform: str) -> bool:
        """Whether the kernel does this job. If it is required and cannot, that is an error."""
        if self.backend == "diffrax":
            return False
        try:
            for attempt in self.attempts:
                fused.find(self.signature, attempt.scheme, platform)
        except fused.Unsupported as reason:
            if self.backend == "fused":
                raise fused.refusal(reason) from None
            return False
        return True

    def run(self, platform: str, *operands: Array) -> list[Array]:
        if not len(operands[self.count - 1]):
            return [jnp.zeros(*result) for result in self.results(0)]
        operands = tuple(map(jnp.asarray, operands))
        if not self.is_fused(platform):
            return self.by_diffrax(*operands)
        found, status = fused.run_traced(self.signature, self.attempts, platform, *operands)
        n, q = len(found), self.signature.outputs
        if self.kind == "values":
            return [found, status]
        if self.kind == "reverse":
            return [jnp.where(jnp.isfinite(operands[-1]).all(1)[:, None], found[:, q:], jnp.nan)]
        found = found.reshape(n, -1, q)
        return [found[:, 2:]] if self.kind == "forward" else [found[:, 0], status, found[:, 1:]]

    def by_diffrax(self, *operands: Array) -> list[Array]:
        """The same results in plain JAX, which has derivatives of any order."""
        own, given, varied = (
            list(operands[: self.count]),
            operands[self.count :],
            self.signature.varied,
        )
        per_row, n = self.per_row[: self.count], len(own[-1])

        def values(*moved: Array) -> Results:
            *arrays, x = (dict(enumerate(own)) | dict(zip(varied, moved, strict=True))).values()
            return self._values(arrays, x, per_row)

        def forward(*changes: Array) -> Any:
            return jax.jvp(values, [own[number] for number in varied], list(changes), has_aux=True)

        if self.kind == "values":
            return list(values())
        if self.kind == "reverse":
            for number in (number for number in varied if not per_row[number]):
                own[number], per_row[number] = (
                    jnp.broadcast_to(own[number], (n, *np.shape(own[number]))),
                    True,
                )
            _, pull, _ = jax.vjp(values, *(own[number] for number in varied), has_aux=True)
            return [
                jnp.hstack([part.reshape(n, -1) for part in pull(*given)], self.signature.dtype)
            ]
        axes = tuple(int(per_row[number]) for number in varied)
        along = jax.vmap(forward, axes, (None, 1, None))
        if self.kind == "forward":
            return [along(*given)[1]]
        units = zip(self.split(jnp.eye(sum(self.sizes))), axes, strict=True)
        u, slopes, status = along(
            *(jnp.broadcast_to(a, (n,) * axis + a.shape) for a, axis in units)
        )
        return [u, status, slopes]

    def _values(self, arrays: list[Array], x: Array, per_row: Sequence[bool]) -> Results:
        system = self.signature.system
        if not any(per_row[:-1]):
            return diffrax.run_traced(system, arrays, self.attempts, x)
        row = partial(diffrax.row, system, attempts=self.attempts)
        axes = [0 if flag else None for flag in per_row[:-1]]
        return jax.vmap(lambda arrays, x: row(arrays)(x), (axes, 0))(arrays, x)
