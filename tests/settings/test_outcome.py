import itertools
import pickle
import traceback

import pytest

from tolk_mlir import outcome as o
from tolk_mlir import settings
from tolk_mlir.outcome import Classified, Fatal, Phase, Provenance, Severity

CAUSES = [
    (o.IllegalSchedule("divides", "a"), ("divides",), o.InvalidProgram),
    (o.Unsupported("f8", "a"), ("f8",), o.InvalidProgram),
    (o.ResourceExceeded(o.Resource.GRID_Y_EXTENT, 9, None, "a"), (o.Resource.GRID_Y_EXTENT,), o.UserError),
    (
        o.BackendRejected("x", "y", Severity.CONFIGURATION, "a"),
        ("x", "y", Severity.CONFIGURATION),
        o.UserError,
    ),
    (o.BackendRejected("x", "y", Severity.ENVIRONMENT, "a"), ("x", "y", Severity.ENVIRONMENT), RuntimeError),
    (o.BackendRejected("x", "y", Severity.COMPILER_BUG, "a"), ("x", "y", Severity.COMPILER_BUG), ValueError),
    (o.Unclassified(Phase.SYNC, "KeyError", "a"), (Phase.SYNC, "KeyError"), o.InvalidProgram),
    (o.SeedEvicted("tiles", "a"), ("tiles",), o.InvalidProgram),
    (o.NotDispatched("baseline", "a"), ("baseline",), o.InvalidProgram),
    (o.InvalidInput("shape", "a"), ("shape",), o.InvalidProgram),
]


@pytest.mark.parametrize(("cause", "key", "public"), CAUSES)
def test_a_cause_has_json_a_key_and_a_public_error(cause, key, public):
    assert o.cause_from_json(o.cause_to_json(cause)) == cause
    assert o.key_of_cause(cause) == (type(cause).__name__, *key)
    with pytest.raises(public, match=r"^f.py:2:3: a$") as caught, o.public_errors():
        raise o.CauseAt(Phase.LAUNCH, cause, o.Location("f.py", 2, 3))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, o.TolkError) and (error.phase, error.cause) == (Phase.LAUNCH, cause)


@pytest.mark.parametrize("text", ["", "[]", '{"kind": "Nope"}', '{"kind": "Unsupported"}'])
def test_other_json_is_no_cause(text):
    with pytest.raises(ValueError):
        o.cause_from_json(text)


def attempt(error, phase=Phase.TRANSFORM, provenance=Provenance.CANDIDATE, **options):
    def fail():
        raise error

    return o.protect(fail, phase=phase, provenance=provenance, **options)


ANSWER = Classified(Phase.IMPORT, o.Unsupported("it", "a"), o.ExecutionEffect.WRITES_MAY_HAVE_OCCURRED)


def answer(phase, error):
    return ANSWER


def test_a_typed_cause_is_contained_unless_it_would_fail_every_candidate():
    assert o.protect(lambda: 3, phase=Phase.LAUNCH, provenance=Provenance.CANDIDATE) == o.Ok(3)
    broken = o.BackendRejected("ptxas", o.STAGE_TOOLCHAIN, Severity.CONFIGURATION, "a")
    fatal = attempt(o.CauseAt(Phase.BACKEND_COMPILE, broken), candidate="c")
    assert (type(fatal.exception), fatal.phase, fatal.candidate) == (o.UserError, Phase.BACKEND_COMPILE, "c")
    assert fatal.cause == broken
    assert attempt(o.CauseAt(Phase.LAUNCH, broken)) == Classified(Phase.LAUNCH, broken)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        KeyboardInterrupt(),
        SystemExit(),
        settings.SettingError(),
        AssertionError(),
        RecursionError(),
    ],
)
def test_some_errors_are_fatal_before_anyone_is_asked(error):
    assert attempt(error, Phase.PREFLIGHT, classify_backend=answer) == Fatal(error, Phase.PREFLIGHT)


def test_the_order_of_the_remaining_rules():
    cause = attempt(o.DeviceMemoryExhausted("cpu", 10, 4, "a"), Phase.LAUNCH, strict=True).cause
    assert (cause.resource, cause.requested, cause.limit) == (o.Resource.DEVICE_MEMORY, 10, 4)
    assert attempt(KeyError(), Phase.PREFLIGHT, classify_backend=answer).cause.exception_type == "KeyError"
    pinned = attempt(AssertionError(), Phase.SYNC, Provenance.CACHE_REPLAY, classify_backend=answer)
    assert pinned == Classified(Phase.SYNC, ANSWER.cause, ANSWER.execution_effect)
    assert isinstance(attempt(AssertionError(), Phase.SYNC, Provenance.CACHE_REPLAY, strict=True), Classified)
    assert isinstance(attempt(KeyError(), Phase.LAUNCH), Fatal)
    assert isinstance(attempt(KeyError(), provenance=Provenance.USER_SCHEDULE), Fatal)


COMPILE_SIDE = list(Phase)[1:6]
BROKEN_LOADER = o.BackendRejected("orc", o.STAGE_DLOPEN, Severity.COMPILER_BUG, "a")
RAISED = [
    o.CauseAt(Phase.BACKEND_LINK, BROKEN_LOADER),
    o.CauseAt(Phase.TRANSFORM, ANSWER.cause),
    *(MemoryError(), KeyboardInterrupt(), SystemExit(), settings.SettingError()),
    o.DeviceMemoryExhausted("cpu", 10, 4, "a"),
    *(AssertionError(), RecursionError(), KeyError()),
]


def deciding_row(error, phase, provenance, strict, answered):
    """The first rule that matches, and what it gives: its kind, its phase and its cause's type."""
    invariant = isinstance(error, AssertionError | RecursionError)
    lenient = not strict and phase in COMPILE_SIDE and provenance is not Provenance.USER_SCHEDULE
    fatal, unclassified = (Fatal, phase, type(None)), (Classified, phase, o.Unclassified)
    rules = [
        (error is RAISED[0], (Fatal, Phase.BACKEND_LINK, o.BackendRejected)),
        (error is RAISED[1], (Classified, Phase.TRANSFORM, o.Unsupported)),
        (error in RAISED[2:6], fatal),
        (error is RAISED[6], (Classified, phase, o.ResourceExceeded)),
        (invariant and provenance is not Provenance.CACHE_REPLAY, fatal),
        (phase is Phase.PREFLIGHT, unclassified),
        (answered, (Classified, phase, o.Unsupported)),
        (invariant, unclassified),
        (lenient, unclassified),
        (True, fatal),
    ]
    return next((row, result) for row, (matches, result) in enumerate(rules) if matches)


@pytest.mark.filterwarnings("ignore:contained an unrecognised")
def test_every_rule_over_every_provenance_strictness_and_phase():
    rows = set()
    for case in itertools.product(RAISED, Phase, Provenance, (False, True), (False, True)):
        error, phase, provenance, strict, answered = case
        row, expected = deciding_row(*case)
        found = attempt(
            error, phase, provenance, strict=strict, classify_backend=answer if answered else None
        )
        assert (type(found), found.phase, type(found.cause)) == expected, case
        if isinstance(found, Classified):
            assert (found.execution_effect is ANSWER.execution_effect) == (row == 6)
        rows.add(row)
    assert len(rows) == 10


def test_an_unknown_compile_error_is_contained_with_one_warning():
    class Novel(Exception):
        pass

    with pytest.warns(RuntimeWarning) as warned:
        results = [attempt(Novel("a")) for _ in range(2)]
    assert len(warned) == 1 and results[1].cause == o.Unclassified(Phase.TRANSFORM, "Novel", "a")


def test_the_innermost_tag_wins_and_the_traceback_is_kept():
    def deep_inside():
        with o.tag(Phase.LAUNCH), o.tag(Phase.SYNC):
            raise KeyError

    fatal = o.protect(deep_inside, phase=Phase.TRANSFORM, provenance=Provenance.CANDIDATE)
    with pytest.raises(KeyError) as caught:
        o.raise_failure(fatal)
    assert fatal.phase is Phase.SYNC and "deep_inside" in "".join(traceback.format_tb(caught.tb))


def test_escalation_keeps_the_phase_and_cause():
    fatal = o.fatal_of_classified(ANSWER, "c")
    assert (fatal.phase, fatal.cause, fatal.candidate) == (ANSWER.phase, ANSWER.cause, "c")
    assert isinstance(fatal.exception, o.InvalidProgram) and fatal.exception.__traceback__
