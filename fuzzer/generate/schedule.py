"""Shares out time, not cases, among sizes of case and among ops."""

import contextlib
import itertools
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import structlog

from fuzzer.generate import variants, ways
from fuzzer.generate.builder import Template
from fuzzer.generate.catalogue import blame
from fuzzer.generate.room import Room
from fuzzer.generate.spending import spend, stretched, tallest, widest, within
from fuzzer.generate.strategy import Strategy, draw_templates, sequences
from fuzzer.ops.table import may_run
from fuzzer.program import edits
from fuzzer.program.steps import Program, TypeName

log = structlog.get_logger()
_Item = TypeVar("_Item")
_DRAW_SIZES = (1, 8, 16, 32)  # The first ones are small, so that fuzzing starts at once.
_RARE_DRAW_SIZES = (1, 10)  # Hundreds of ops each keep a stock, which takes memory.
_USES_PER_TEMPLATE = 3
_MOST_CLASSES = 2**16  # Then they are forgotten, and all are news again.
_SLOW_ELEMENTS_PER_SECOND = 5e6
TRACED = "traced"  # The family of strategies that are made from a trace.
INTO_OUT = " into out="  # After the name of a paused op, it pauses only that way of calling it.
_COMMON_TYPES = ("float32", "float16", "bfloat16")
_OTHER_KINDS = ("int64", "uint8", "bool", "complex64")
_COMMON = 2  # The weight of the ops that most models have.
_NEWS_DISCOUNT = 0.75  # Time that reaches something new counts for less, so more goes there.
_EDGES = (0, 2**8, 2**16)
_TALL = 2**26  # Elements of one result.
_HEAVY = 10  # The weight of the ops that a model spends its time in.


@dataclass(frozen=True)
class Tier:
    """Cases that cost between 2^low and 2^high elements."""

    low: int
    high: int
    share: float
    variants: int
    longest: float  # A case is charged at most these seconds: more went into compiling.
    starts_at: float = 0  # Worker seconds.
    kind: Literal["usual", "edges", "giant", "compile", "survey"] = "usual"


_MIDDLE_TIER = Tier(12, 17, 0.24, 24, 0.05)
_LAYER_TIER = Tier(17, 21, 0.20, 6, 0.4)
_EDGE_TIER = Tier(8, 21, 0.13, 1, 0.1, starts_at=10, kind="edges")
_MODEL_TIER = Tier(25, 27, 0.18, 1, 30, starts_at=10)
_SURVEY_TIER = Tier(5, 12, 0.3, 1, 0.05, kind="survey")  # It has only passes, and ends with them.
TIERS = (
    Tier(5, 12, 0.15, 32, 0.02),
    _SURVEY_TIER,
    _MIDDLE_TIER,
    _LAYER_TIER,
    Tier(21, 25, 0.07, 1, 5),
    _EDGE_TIER,
    _MODEL_TIER,
    Tier(27, 32, 0.03, 1, 600, starts_at=600),
    Tier(14, 20, 0.01, 1, 600, starts_at=300, kind="giant"),
    Tier(8, 16, 0.02, 1, 30, starts_at=1800, kind="compile"),
)


_Pass = Callable[[Strategy, Tier, Room], Iterator[Program]]


@dataclass
class Batch:
    strategy: Strategy | None  # None for a given program.
    tier: Tier
    programs: list[Program]
    news: float = 0  # The share of its programs that are the first of their class.
    is_pass: bool = False
    comes_once: bool = False
    advance: float = 0  # Seconds that its tier has paid, until the true time is known.

    def may_run(self, paused: Collection[str]) -> bool:
        is_paused = self.strategy is not None and self.strategy.op in paused
        return not is_paused and is_free(self.programs[0], paused)


@dataclass
class _Account:
    """The time that each strategy has had in one tier."""

    weights: dict[Strategy, float]
    total: float
    spent: dict[Strategy, float] = field(default_factory=dict)
    lead: float = 0  # Of the time that went into passes, over that which went into chance.


class Schedule:
    """Safe to share between threads."""

    def __init__(
        self,
        strategies: Sequence[Strategy],
        seed: int,
        dtypes: Collection[TypeName] = (),
        first: Sequence[Program] = (),
    ) -> None:
        """`first` runs before anything is generated."""
        self._first = list(reversed(first))
        self._rng, self._lock = random.Random(seed), threading.RLock()
        self._dtypes = dtypes
        self.strategies = [one for one in strategies if self._allowed(one.dtypes)]
        self.broken: dict[Strategy, str] = {}
        self._followers = [one for one in self.strategies if one.follows]
        self._templates: dict[Strategy, list[Template]] = {}
        self._draws: Counter[Strategy] = Counter()
        self._relatives: dict[str, list[Program]] = {}
        self._reached: set[int] = set()
        usual = sorted(
            (one for one in self.strategies if _kind(one) == "usual"), key=lambda one: one.weight
        )
        common = [one for one in usual if one.weight >= _COMMON]
        rare = [one for one in usual if one.weight < _COMMON]
        written = [one for one in rare if not one.learned]
        learned = [one for one in rare if one.learned]
        # What comes before chance: in a tier, or with None before any. Each takes the heaviest first.
        self._passes: list[tuple[Tier | None, list[Strategy], _Pass]] = [
            (None, list(common), self._quick),
            (None, list(common), self._stressed),
            (None, list(common), self._other_ways),
            (_SURVEY_TIER, list(common), self._long_and_strided),
            (_SURVEY_TIER, list(rare), self._quick),
            (_SURVEY_TIER, stretchable := list(common), self._stretched),
            (_SURVEY_TIER, list(written), self._other_ways),
            (_SURVEY_TIER, list(written), self._stressed),
            (_SURVEY_TIER, list(written), self._stretched),
            (TIERS[0], list(learned), self._other_ways),
            (TIERS[0], list(learned), self._stressed),
            (_EDGE_TIER, list(usual), self._past_the_edges),
            (_MIDDLE_TIER, stretchable, self._stretched),
            (_MIDDLE_TIER, list(learned), self._stretched),
            (_LAYER_TIER, list(common), self._stretched),
            (_MODEL_TIER, [one for one in common if one.weight >= _COMMON + 1], self._tallest),
        ]
        self._heavy = [one for one in usual if one.weight >= _HEAVY]
        self._large: list[Batch] = []  # They run one at a time, from the end.
        self._left: list[Batch] = []
        family_sizes = Counter(one.family for one in self.strategies)
        self._accounts: dict[Tier, _Account] = {}
        for tier in TIERS:
            kind = "usual" if tier.kind in ("edges", "survey") else tier.kind
            own = [one for one in self.strategies if _kind(one) == kind]
            # Large cases are few, so they go to the ops that carry a model's weights.
            weights = {one: one.weight ** (2 if tier.low >= 25 else 1) for one in own}
            for one in (one for one in own if one.weight <= _COMMON and tier.kind != "edges"):
                weights[one] /= math.sqrt(family_sizes[one.family])
            if weights:
                # Each starts with a turn's debt, or a round of rare ops would fill the first hour.
                turn = tier.longest * tier.variants / 15
                spent = {one: turn * self._rng.uniform(0.5, 1) for one in weights}
                self._accounts[tier] = _Account(weights, tier.starts_at * tier.share, spent)

    def next_batch(self, room: Room, paused: Collection[str] = ()) -> Batch:
        """`paused` names ops to leave alone for now."""
        with self._lock:
            if given := _take(self._first, lambda program: is_free(program, paused)):
                return Batch(None, TIERS[0], [given])
            if left := _take(self._left, lambda one: one.may_run(paused)):
                return left
            for tier in sorted(
                self._accounts, key=lambda one: self._accounts[one].total / one.share
            ):
                if batch := self._next_pass(tier, room, paused):
                    return self._advanced(batch)
                if tier is not _SURVEY_TIER:
                    break
            account = self._accounts[tier]
            ready = [s for s in account.weights if s.op not in paused and s not in self.broken]
            if not ready:
                return self._idle_batch(tier, paused)
            chosen, programs = min(ready, key=lambda s: account.spent[s] / account.weights[s]), []
            with self._blaming(chosen):
                # A chain spreads a large budget so thin that no op in it is large.
                drawn = [self._template(chosen) for _ in range(3 if tier.low >= 25 else 1)]
                if templates := [template for template in drawn if template]:
                    template = min(templates, key=lambda one: len(one.program.calls()))
                    make = self._edges if tier.kind == "edges" else self._variants
                    programs = list(make(template, tier, room))
            if (known := len(self._reached)) > _MOST_CLASSES:
                known, self._reached = 0, set()
            self._reached.update(hash((tier.low, _class_of(program))) for program in programs)
            batch = Batch(
                chosen, tier, programs, (len(self._reached) - known) / max(len(programs), 1)
            )
            self.charge(batch, tier.longest / 100)  # Or every worker would take the same turn.
            return self._advanced(batch)

    def give_back(self, batch: Batch, programs: list[Program]) -> None:
        """What a failure or a pause kept from running. A second fault may hide behind the first."""
        if batch.comes_once and programs:
            with self._lock:
                self._left.insert(0, replace(batch, programs=programs, advance=0))

    def _advanced(self, batch: Batch) -> Batch:
        """While one worker runs a long case, the others must not find that tier short of time."""
        if batch.tier.longest >= 5:
            batch.advance = batch.tier.longest / 5
            self._accounts[batch.tier].total += batch.advance
        return batch

    def charge(self, batch: Batch, seconds: float, cases: int = 1) -> None:
        seconds = min(seconds, batch.tier.longest * cases)
        with self._lock:
            if batch.strategy is None:
                return
            account = self._accounts[batch.tier]
            account.total, batch.advance = account.total + seconds - batch.advance, 0
            account.lead = max(
                account.lead + (seconds if batch.is_pass else -seconds), -batch.tier.longest
            )
            account.spent[batch.strategy] += (
                seconds * (1 - _NEWS_DISCOUNT * batch.news) * (not batch.is_pass)
            )

    def ops(self) -> list[str]:
        return sorted({one.op for one in self.strategies if may_run(one.op)})

    def relatives(self, op: str) -> list[Program]:
        """Lone calls of this op and of others in its family, at their least sizes."""
        with self._lock:
            if op not in self._relatives:
                sound = [one for one in self.strategies if one not in self.broken and not one.giant]
                sound = [one for one in sound if one.family != TRACED]
                families = {one.family for one in sound if one.op == op and not one.learned}
                kin = [one for one in sound if one.family in families or one.op == op]
                self._relatives[op] = []
                for one in kin:
                    with self._blaming(one):
                        count = 40 if one.op == op else max(60 // len(kin), 1)
                        drawn = (t.program for t in draw_templates(sequences(one, ()), count, 0))
                        self._relatives[op] += filter(_is_lone_call, drawn)
            return self._relatives[op]

    @contextlib.contextmanager
    def _blaming(self, chosen: Strategy) -> Iterator[None]:
        """A user's strategy must not end the night."""
        try:
            yield
        except Exception as error:
            self.broken[chosen] = blame(error, chosen.file)
            log.warning("a strategy raised", strategy=chosen.name, error=self.broken[chosen])

    def _allowed(self, dtypes: Sequence[TypeName]) -> list[TypeName]:
        return [dtype for dtype in dtypes if not self._dtypes or dtype in self._dtypes]

    def _idle_batch(self, tier: Tier, paused: Collection[str]) -> Batch:
        """The tier passes its turn, unless no other tier has anything to run either."""
        if any(one.op not in paused and one not in self.broken for one in self.strategies):
            self._accounts[tier].total += tier.longest / 10
        return Batch(None, tier, [])

    def _next_pass(self, tier: Tier, room: Room, paused: Collection[str]) -> Batch | None:
        has_turn = tier in (_MODEL_TIER, _SURVEY_TIER) or self._accounts[tier].lead <= 0
        # All at once, so that the heaviest op goes on as soon as a pause of it ends.
        while tier is _MODEL_TIER and self._heavy:
            with self._blaming(heavy := self._heavy.pop(0)):
                fitting = filter(room.holds, self._widest(heavy))
                self._large += [Batch(heavy, tier, [program]) for program in fitting]
        if tier is _MODEL_TIER and (batch := _take(self._large, lambda one: one.may_run(paused))):
            return batch
        for own, untried, make in self._passes:
            if (own is None or (own is tier and has_turn)) and (
                chosen := _take(untried, lambda one: one.op not in paused)
            ):
                programs: list[Program] = []
                with self._blaming(chosen):
                    programs = list(filter(room.holds, make(chosen, tier, room)))
                if own is _MODEL_TIER:
                    self._large += [Batch(chosen, tier, [program]) for program in programs[1:]]
                    programs = programs[:1]
                return Batch(
                    chosen, own or TIERS[0], programs, is_pass=own is not None, comes_once=True
                )
        return None

    def _quick(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        """Every op in every common dtype comes first, small and plain."""
        if template := self._template(chosen):
            for dtype in self._common(template):
                program = variants.plain(spend(template, 2**11, 2**12, self._rng), dtype)
                yield variants.with_gradients(program, template) if dtype == "float32" else program

    def _stressed(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        """Each op then meets every kind of values, at one shape, which is compiled only once."""
        template = _simplest(chosen)
        # With enough elements to span each range.
        shapes = (_with_sides(template, side) for side in (32, 8))
        sized = next((one for one in shapes if one.cost() <= 2**11), _with_sides(template, 4))
        for dtype in self._common(template)[:2]:
            yield from variants.stressed(sized, dtype)

    def _other_ways(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        """Chance would take hours to call each of so many ops in each way."""
        rng = self._rng
        for template in self._lone(chosen, 2)[-1:]:
            sized = max((spend(template, 2**9, 2**12, rng) for _ in range(3)), key=_least_size)
            usual = variants.plain(sized, self._common(template)[0])
            yield from (variants.with_gaps(one, rng) for one in ways.every(usual, rng))
            for dtype in (one for one in self._allowed(template.dtypes) if one in _OTHER_KINDS):
                yield variants.plain(sized, dtype)
            yield from (variants.plain(one, usual.dtype) for one in stretched(template, 0, rng))

    def _long_and_strided(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        """Most faults need only one long axis or an odd layout, and both are cheap."""
        rng, count = self._rng, 16 if chosen.weight >= _HEAVY else 5
        lone = self._lone(chosen, 5 * count // 2)
        forms = {(_class_of(one.program), len(one.program.sizes)): one for one in lone}
        for turn, template in enumerate(rng.sample(list(forms.values()), min(len(forms), count))):
            dtypes = self._common(template)
            small = variants.plain(_with_sides(template, 3), dtypes[0])
            yield from variants.in_each_layout(small) if small.cost() <= 2**16 else ()
            for sized in _with_one_long_axis(template, rng):
                for dtype in [rng.choice(dtypes)] if turn else dtypes:
                    yield variants.with_gradients(variants.plain(sized, dtype), template)

    def _past_the_edges(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        for template in self._lone(chosen, 2)[-1:]:
            for sized in stretched(template, _EDGES[-1], self._rng):
                if sized.cost() <= 2**tier.high:
                    yield variants.plain(sized, self._rng.choice(self._common(template)))

    def _lone(self, chosen: Strategy, count: int) -> list[Template]:
        drawn = draw_templates(sequences(chosen, ()), count + 1, self._rng.getrandbits(32))
        drawn = [template for template in drawn if self._allowed(template.dtypes)]
        return [template for template in drawn if _is_lone_call(template.program)] or drawn

    def _stretched(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        """What breaks past a size stays broken, so an op starts at the top of a tier."""
        is_layer, is_rare = tier is _LAYER_TIER, chosen.weight < _COMMON
        budget = min(2 ** (tier.high if is_layer else _MIDDLE_TIER.high + 1), room.elements() // 4)
        count, with_gradients = (3, 1) if is_rare else (4, 4)
        if is_layer:
            count, with_gradients = 2, int(chosen.weight > _COMMON)
        lone = self._lone(chosen, 3 * count + 2)
        self._rng.shuffle(lone)
        # Each round has other options, such as `training`, since those choose the kernel.
        classes = {_class_of(one.program): one for one in lone}.values()
        for turn, template in zip(range(count), classes if is_rare else itertools.cycle(classes)):
            differentiates = turn < with_gradients
            for dtype in self._common(template):
                spent = (spend(template, budget, 2 * budget, self._rng) for _ in range(5))
                sized = max(spent, key=lambda one: template.meter.load(one.sizes).cost)
                program = variants.plain(sized, dtype)
                yield variants.with_gradients(program, template) if differentiates else program

    def _widest(self, chosen: Strategy) -> Iterator[Program]:
        """Large cases are too few to leave a model's largest layers to chance."""
        template = _simplest(chosen)
        sized = [one for one in widest(template) if one.cost() <= 2**_MODEL_TIER.high]
        for one, dtype in itertools.product(sized, self._common(template)):
            yield variants.plain(one, dtype)

    def _tallest(self, chosen: Strategy, tier: Tier, room: Room) -> Iterator[Program]:
        """Nor the results that need the largest grids."""
        template = _simplest(chosen)
        if template.program.calls() and (
            sized := min(tallest(template, _TALL), key=Program.cost, default=None)
        ):
            if sized.cost() <= 2.2 * _TALL:
                yield variants.plain(sized, self._rng.choice(self._common(template)))

    def _edges(self, template: Template, tier: Tier, room: Room) -> Iterator[Program]:
        """Where counts are zero, or outgrow 8 and 16 bits. The cheap ones come in every dtype."""
        for sized in (one for edge in _EDGES for one in stretched(template, edge, self._rng)):
            if (cost := sized.cost()) <= 2 ** (tier.high + 1) and room.holds(sized):
                one_dtype = [variants.pick_dtype(self._allowed(template.dtypes), self._rng)]
                for dtype in self._common(template) if cost < 2**17 else one_dtype:
                    yield variants.Variant(
                        template, sized, dtype, cost < room.elements() // 3, self._rng
                    ).program()

    def _common(self, template: Template) -> list[TypeName]:
        dtypes = self._allowed(template.dtypes)
        return [dtype for dtype in dtypes if dtype in _COMMON_TYPES] or dtypes[:1]

    def _template(self, chosen: Strategy) -> Template | None:
        if not self._templates.get(chosen) and chosen not in self.broken:
            # Hypothesis favours early choices, so each draw sees other followers first.
            followers = self._rng.sample(self._followers, len(self._followers))
            seed = self._rng.getrandbits(32)
            sizes = _DRAW_SIZES if chosen.weight >= _COMMON else _RARE_DRAW_SIZES
            count = sizes[min(self._draws[chosen], len(sizes) - 1)]
            self._draws[chosen] += 1
            drawn = draw_templates(sequences(chosen, followers), count, seed)
            drawn *= _USES_PER_TEMPLATE if count == sizes[-1] else 1
            self._rng.shuffle(drawn)
            self._templates[chosen] = [t for t in drawn if self._allowed(t.dtypes)]
        return self._templates[chosen].pop() if self._templates.get(chosen) else None

    def _variants(self, template: Template, tier: Tier, room: Room) -> Iterator[Program]:
        dtypes, most = self._allowed(template.dtypes), room.elements()
        for _ in range(tier.variants):
            sized = spend(template, self._budget(tier), most, self._rng)
            if tier is _MODEL_TIER and self._rng.random() < 0.2:
                long = stretched(template, 2**24, self._rng)
                sized = self._rng.choice(
                    [one for one in long if one.cost() <= 2 ** (tier.high + 1)] or [sized]
                )
            load = template.meter.load(sized.sizes)
            roomy = load.elements < most // 3
            dtype = variants.pick_dtype(dtypes, self._rng, tier.low >= 25)
            program = variants.Variant(template, sized, dtype, roomy, self._rng).program()
            if (roomy and not load.tiled) or room.holds(program):
                yield program

    def _budget(self, tier: Tier) -> int:
        budget = int(2 ** self._rng.uniform(tier.low, tier.high))
        if tier.low < 27:
            return budget
        # Even on a slow device, one case must not outlast the tier's share.
        affordable = int(self._accounts[tier].total * _SLOW_ELEMENTS_PER_SECOND)
        return min(budget, max(2**tier.low, affordable))


def _least_size(program: Program) -> int:
    return min(program.sizes.values(), default=0)


def _with_one_long_axis(template: Template, rng: random.Random) -> Iterator[Program]:
    """Each in turn, past 4,096 where that is cheap, or else past 256."""
    chosen: dict[str, Program] = {}
    for edge, most_cost in (2**12, 2**17), (2**8, 2**20):
        for sized in (one for one in stretched(template, edge, rng) if one.cost() <= most_cost):
            chosen.setdefault(max(sized.sizes, key=sized.sizes.__getitem__), sized)
    return iter(chosen.values())


def _with_sides(template: Template, side: int) -> Program:
    program = template.program
    sizes = {
        name: within(max(side, template.habits[name].multiple), program.limits_of(name))
        for name in program.sizes
    }
    return edits.with_sizes(program, sizes)


def _simplest(strategy: Strategy) -> Template:
    return draw_templates(sequences(strategy, ()), 1, 0)[0]


def _kind(strategy: Strategy) -> str:
    return "giant" if strategy.giant else "compile" if strategy.region == "compile" else "usual"


def _class_of(program: Program) -> object:
    """What a backend is likely to choose its kernel by."""
    layouts = bool(program.odd_layouts())
    for call in program.calls()[-1:]:
        options = tuple(atom for atom in call.atoms() if isinstance(atom, str | bool))
        return (
            call.op,
            program.dtype,
            layouts,
            bool(call.backward),
            call.in_place,
            call.attention,
            *call.kwargs,
            frozenset(step.dtype for step in program.inputs()),
            options,
        )
    return None


def is_free(program: Program, paused: Collection[str]) -> bool:
    return not paused or not any(
        call.op in paused or ("out" in call.kwargs and call.op + INTO_OUT in paused)
        for call in program.calls()
    )


def _take(stack: list[_Item], is_ready: Callable[[_Item], bool]) -> _Item | None:
    """The topmost that is ready. The others keep their turn."""
    places = (place for place in reversed(range(len(stack))) if is_ready(stack[place]))
    return None if (place := next(places, None)) is None else stack.pop(place)


def _is_lone_call(program: Program) -> bool:
    return len(program.calls()) == 1 == len(program.steps) - len(program.inputs())
