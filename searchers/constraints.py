"""Constraints such as `batch_size * accumulation <= 1024`. They are parsed by `ast` and never run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from schuss.searchers.parameters import Array, same
from schuss.searchers.space import Space

_MAX_LENGTH, _MAX_NODES = 1000, 200
_ARITHMETIC: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "abs": abs,
    "sqrt": math.sqrt,
    "log": math.log,
    "min": min,
    "max": max,
}
_OPPOSITES = {ast.Lt: ast.GtE, ast.Gt: ast.LtE, ast.Eq: ast.NotEq, ast.In: ast.NotIn}
_OPPOSITES |= {opposite: kind for kind, opposite in _OPPOSITES.items()}
_LITERALS = {"true": True, "false": False, "null": None}  # as a study file writes them
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]+)`|\b([^\W\d]\w*(?:\.\w+)+)""")


class Constraint:
    """Evaluates comparisons of arithmetic on names, joined by `and`, `or` and `not`.

    Args:
        text: The constraint. A name may be dotted. A name with other characters goes in backticks.

    Raises:
        ValueError: If the text is not a valid constraint.

    Example:
        >>> limit = Constraint("`val/latency` <= 20")
        >>> limit.holds({"val/latency": 25}), limit.excess({"val/latency": 25})
        (False, 5.0)
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ValueError(f'a constraint must be text such as "latency_ms <= 20", not {text!r}')
        if len(text) > _MAX_LENGTH:
            raise ValueError(
                f"a constraint may have at most {_MAX_LENGTH} characters, but one has {len(text)}"
            )
        self.text = text
        self._quoted: dict[str, str] = {}
        try:
            self._tree = ast.parse(
                " ".join(_QUOTED.sub(self._alias_name, text).splitlines()).strip(), mode="eval"
            ).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self._error(f"cannot be read: {getattr(error, 'msg', error)}") from None
        if sum(isinstance(node, ast.expr) for node in ast.walk(self._tree)) > _MAX_NODES:
            raise self._error(f"has more than {_MAX_NODES} parts")
        self._check_boolean(self._tree)
        self.names = self._names(self._tree)
        if not self.names:
            raise self._error("names no parameter and no result")

    def __repr__(self) -> str:
        return f"Constraint({self.text!r})"

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"the constraint {self.text!r} {cause}")

    def _alias_name(self, match: re.Match) -> str:
        """Replace a name that Python could not parse with one that it can."""
        if match[1]:
            return match[1]
        alias = f"_name_{len(self._quoted)}_"
        self._quoted[alias] = match[2] or match[3]
        return alias

    def _unparse(self, node: ast.expr) -> str:
        return re.sub(r"_name_\d+_", lambda match: self._quoted.get(match[0], match[0]), ast.unparse(node))

    def _check_boolean(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(values=parts):
                for part in parts:
                    self._check_boolean(part)
            case ast.UnaryOp(op=ast.Not(), operand=part):
                self._check_boolean(part)
            case ast.Compare(left=left, ops=kinds, comparators=others):
                self._check_value(left)
                for kind, other in zip(kinds, others, strict=True):
                    if type(kind) not in _OPPOSITES:
                        raise self._error("uses `is`; write == or !=")
                    is_list = isinstance(other, ast.List | ast.Tuple)
                    if is_list != isinstance(kind, ast.In | ast.NotIn):
                        raise self._error(
                            "must have a list after `in`, and may not have a list anywhere else"
                        )
                    for item in getattr(other, "elts", [other]) if is_list else [other]:
                        self._check_value(item)
            case _:
                raise self._error(
                    f"must compare {self._unparse(node)} with something, using <=, >=, == or similar"
                )

    def _check_value(self, node: ast.expr) -> None:
        match node:
            case ast.Name() | ast.Constant(value=None | str() | int() | float()):
                parts = []
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                parts = [node.left, node.right]
            case ast.UnaryOp() if type(node.op) in _ARITHMETIC:
                parts = [node.operand]
            case ast.Call(func=ast.Name(id=name), args=parts, keywords=[]) if name in _FUNCTIONS:
                if not parts or (len(parts) > 1) != (name in ("min", "max")):
                    raise self._error(f"gives {name} the wrong number of arguments")
            case _:
                allowed = f"+ - * / // % ** and {', '.join(_FUNCTIONS)}"
                raise self._error(f"holds {self._unparse(node)}, but may only calculate with {allowed}")
        for part in parts:
            self._check_value(part)

    def _names(self, tree: ast.expr) -> frozenset[str]:
        called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
        found = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called)
        return frozenset(self._quoted.get(name, name) for name in found if name not in _LITERALS)

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Return whether the constraint holds. It does not if a value is missing, None or NaN."""
        return all(name in values for name in self.names) and self.excess(values) <= 0

    def excess(self, values: Mapping[str, Any], off: Collection[str] = ()) -> float:
        """Return how far the constraint is from holding: above 0 if it is broken.

        The excess is infinite if it cannot be calculated.

        Args:
            values: The parameters and results, by name.
            off: The names of inactive parameters. A comparison that reads one of them holds.
        """
        return self._excess(self._tree, values, off, negated=False)

    def _excess(self, node: Any, values: Mapping[str, Any], off: Collection[str], negated: bool) -> float:
        if isinstance(node, ast.UnaryOp):
            return self._excess(node.operand, values, off, not negated)
        if isinstance(node, ast.BoolOp):
            worst = max if isinstance(node.op, ast.And) != negated else min
            return worst(self._excess(part, values, off, negated) for part in node.values)
        if off and not self._names(node).isdisjoint(off):
            return -1.0
        try:
            sides = [self._value(side, values) for side in (node.left, *node.comparators)]
            kinds = [_OPPOSITES[type(kind)] if negated else type(kind) for kind in node.ops]
            return (min if negated else max)(map(_compare, kinds, sides, sides[1:]))
        except (ArithmeticError, KeyError, TypeError, ValueError):
            return math.inf

    def _value(self, node: Any, values: Mapping[str, Any]) -> Any:
        if isinstance(node, ast.Name):
            return _LITERALS[node.id] if node.id in _LITERALS else values[self._quoted.get(node.id, node.id)]
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.List | ast.Tuple):
            return [self._value(item, values) for item in node.elts]
        if isinstance(node, ast.Call):
            function, parts = _FUNCTIONS[self._unparse(node.func)], node.args
        else:
            function = _ARITHMETIC[type(node.op)]
            parts = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        return function(*(_number(self._value(part, values)) for part in parts))


def _number(value: Any) -> float:
    """Convert to a float, so that neither 9 ** 9 ** 9 nor "x" * 10 ** 9 can take time or memory."""
    if isinstance(value, str) or math.isnan(value):
        raise ValueError(f"{value!r} is not a number")
    return float(value)


def _compare(kind: type, left: Any, right: Any) -> float:
    if kind in (ast.In, ast.NotIn, ast.Eq, ast.NotEq):
        found = any(same(left, item) for item in (right if kind in (ast.In, ast.NotIn) else [right]))
        return -1.0 if found == (kind in (ast.In, ast.Eq)) else 1.0
    gap = _number((_number(left) - _number(right)) * (1 if kind in (ast.Lt, ast.LtE) else -1))
    return math.ulp(0) if gap == 0 and kind in (ast.Lt, ast.Gt) else gap


class Region:
    """Represents the part of a space in which some constraints on its parameters hold.

    Args:
        space: The search space.
        constraints: Constraints that name only parameters and constants.

    Raises:
        ValueError: If a search finds no point at which they all hold.

    Example:
        >>> from schuss.searchers.space import Int
        >>> space = Space({"depth": Int(1, 9)})
        >>> Region(space, [Constraint("depth < 5")]).allows(space.encode({"depth": 7})[0])
        False
    """

    def __init__(self, space: Space, constraints: Iterable[Constraint] = ()) -> None:
        self.space, self.constraints = space, list(constraints)
        named = {name for constraint in self.constraints for name in constraint.names}
        self._columns = {name: column for name, column in space.columns.items() if name in named}
        self._feasible_points = (
            self._find_feasible_points() if self.constraints else space.draw(np.random.default_rng(0), 0)
        )

    def _excesses(self, point: Array, exact: Mapping[str, Any]) -> Iterable[float]:
        values, off = dict(self.space.constants), []
        for name, column in self._columns.items():
            if math.isnan(point[column]):
                off.append(name)
            else:
                values[name] = (
                    exact[name] if name in exact else self.space.parameters[name].to_value(point.item(column))
                )
        return (constraint.excess(values, off) for constraint in self.constraints)

    def allows(self, point: Array) -> bool:
        """Return whether all constraints hold at a point."""
        return not self.constraints or all(excess <= 0 for excess in self._excesses(point, {}))

    def broken_by(self, point: Array, config: Mapping[str, Any]) -> list[Constraint]:
        """Return the constraints that a config breaks, judged by its exact values."""
        excesses = self._excesses(point, self.space.flatten(config))
        return [
            constraint for constraint, excess in zip(self.constraints, excesses, strict=True) if excess > 0
        ]

    def first(self, points: Array, count: int) -> Array:
        """Return the first `count` of these points that lie in the region."""
        if not self.constraints:
            return points[:count]
        return points[list(islice((row for row, point in enumerate(points) if self.allows(point)), count))]

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Draw up to `count` points. They are uniform, unless the region is too small to hit by chance."""
        if not self.constraints:
            return self.space.draw(rng, count)
        found = self.first(self.space.draw(rng, 256), count)
        return found if len(found) else self.first(self._sample_near(self._feasible_points, rng), count)

    def _sample_near(self, points: Array, rng: np.random.Generator) -> Array:
        """Draw points at various distances from these in the constrained parameters.

        The other parameters get random values.
        """
        units, named = rng.random((256, points.shape[1])), list(self._columns.values())
        near = points[rng.integers(len(points), size=len(units))]
        near = near + (units - 0.5) * 2 * 1e-3 ** (rng.random((len(units), 1)) ** 2) * (
            rng.random(units.shape) < 0.6
        )
        units[:, named] = np.where(np.isnan(near), units, np.clip(near, 0, 1))[:, named]
        return self.space.snap(units)

    def _find_feasible_points(self) -> Array:
        """Find points in the region by minimizing the total excess, or else by scanning a grid."""
        rng = np.random.default_rng(0)
        points = self.space.draw(rng, 512)
        for _ in range(40):
            totals = np.array([sum(max(e, 0) for e in self._excesses(point, {})) for point in points])
            if not totals.all():
                return points[totals == 0]
            best = points[np.argsort(totals, kind="stable")[:16]]
            points = np.vstack([best, self._sample_near(best, rng), self.space.draw(rng, 128)])
        for point in islice(self.space.grid(2), 20_000):
            if self.allows(point):
                return point[None]
        texts = " and ".join(repr(constraint.text) for constraint in self.constraints)
        raise ValueError(f"no config of the space was found that satisfies {texts}")


def split_constraints(space: Space, texts: Iterable[str]) -> tuple[list[Constraint], list[Constraint]]:
    """Parse constraints, and return those on parameters and those on results.

    Args:
        space: The search space. A constraint that names anything outside it is on results.
        texts: The constraints.

    Raises:
        ValueError: If a text cannot be parsed, or if no config satisfies the constraints on parameters.

    Example:
        >>> from schuss.searchers.space import Int
        >>> split_constraints(Space({"depth": Int(1, 9)}), ["depth < 5", "ms < 20"])
        ([Constraint('depth < 5')], [Constraint('ms < 20')])
    """
    if isinstance(texts, str):
        raise ValueError("constraints must be a list of strings, not a single string")
    constraints, known = [Constraint(text) for text in texts], {*space.parameters, *space.constants}
    on_parameters = [constraint for constraint in constraints if constraint.names <= known]
    Region(space, on_parameters)
    return on_parameters, [constraint for constraint in constraints if not constraint.names <= known]
