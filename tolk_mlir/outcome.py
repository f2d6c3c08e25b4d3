"""Where an attempt failed, why, and whether a search may go on.

Inside the compiler an expected refusal is `raise CauseAt(phase, cause, location)`. Every public entry point
wraps its work in `public_errors()`, so that users see a `TolkError` instead. A search wraps each candidate in
`protect`, which returns failures as values.
"""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

from tolk_mlir import settings
from tolk_mlir.support.location import Location as Location

T = TypeVar("T")


class Phase(Enum):
    IMPORT = "import"
    TRANSFORM = "transform"
    HARDWARE_LIMITS = "hardware_limits"
    BACKEND_CODEGEN = "backend_codegen"
    BACKEND_COMPILE = "backend_compile"
    BACKEND_LINK = "backend_link"
    PREFLIGHT = "preflight"
    LAUNCH = "launch"
    SYNC = "sync"

    @property
    def is_compile_side(self) -> bool:
        return self not in (Phase.IMPORT, Phase.PREFLIGHT, Phase.LAUNCH, Phase.SYNC)


class Resource(Enum):
    """Each launch dimension is a resource of its own, because a different knob shrinks it."""

    WORKGROUP_THREADS = "workgroup_threads"
    WORKGROUP_MEMORY = "workgroup_memory"
    THREAD_SCRATCH = "thread_scratch"
    WORKGROUP_X_EXTENT = "workgroup_x_extent"
    WORKGROUP_Y_EXTENT = "workgroup_y_extent"
    WORKGROUP_Z_EXTENT = "workgroup_z_extent"
    GRID_Y_EXTENT = "grid_y_extent"
    GRID_Z_EXTENT = "grid_z_extent"
    DEVICE_MEMORY = "device_memory"


class Severity(Enum):
    EXPECTED = "expected"
    COMPILER_BUG = "compiler_bug"
    CONFIGURATION = "configuration"
    """The user's toolchain rejects any code."""
    ENVIRONMENT = "environment"
    """The host refused a good artifact; a rerun may work."""


class ExecutionEffect(Enum):
    NO_DEVICE_WRITES = "no_device_writes"
    WRITES_MAY_HAVE_OCCURRED = "writes_may_have_occurred"


class Provenance(Enum):
    CANDIDATE = "candidate"
    CACHE_REPLAY = "cache_replay"
    ADVISORY = "advisory"
    """A heuristic's pick, which has a fallback."""
    USER_SCHEDULE = "user_schedule"


STAGE_TOOLCHAIN = "toolchain"
STAGE_DLOPEN = "dlopen"
STAGE_ARTIFACT_MISSING = "artifact_missing"
STAGE_CODESIGN = "codesign"
_UNCONTAINABLE = {
    (Phase.BACKEND_COMPILE, STAGE_TOOLCHAIN),
    (Phase.BACKEND_LINK, STAGE_DLOPEN),
    (Phase.BACKEND_LINK, STAGE_ARTIFACT_MISSING),
    (Phase.BACKEND_LINK, STAGE_CODESIGN),
}


class Cause:
    """Why something failed. Its `detail` is a whole message for the user."""

    key_fields: ClassVar[int] = 1
    """How many leading fields say what kind of failure it is."""
    detail: str

    def __str__(self) -> str:
        return self.detail or repr(self)


@dataclass(frozen=True)
class IllegalSchedule(Cause):
    check: str
    detail: str


@dataclass(frozen=True)
class Unsupported(Cause):
    feature: str
    detail: str


@dataclass(frozen=True)
class ResourceExceeded(Cause):
    resource: Resource
    requested: int
    limit: int | None
    detail: str


@dataclass(frozen=True)
class BackendRejected(Cause):
    key_fields = 3
    backend: str
    stage: str
    severity: Severity
    detail: str


@dataclass(frozen=True)
class Unclassified(Cause):
    key_fields = 2
    phase: Phase
    exception_type: str
    detail: str


@dataclass(frozen=True)
class SeedEvicted(Cause):
    family: str
    detail: str


@dataclass(frozen=True)
class NotDispatched(Cause):
    origin: str
    detail: str


@dataclass(frozen=True)
class InvalidInput(Cause):
    check: str
    detail: str


_CAUSES = {kind.__name__: kind for kind in Cause.__subclasses__()}
_ENUM_FIELDS: dict[str, type[Enum]] = {"resource": Resource, "severity": Severity, "phase": Phase}


def key_of_cause(cause: Cause) -> tuple[Any, ...]:
    """The cause without what varies from one candidate to the next."""
    return (type(cause).__name__, *tuple(vars(cause).values())[: cause.key_fields])


def cause_to_json(cause: Cause) -> str:
    return json.dumps({"kind": type(cause).__name__, **vars(cause)}, default=lambda member: member.name)


def cause_from_json(text: str) -> Cause:
    """Raises `ValueError` for text that `cause_to_json` would not write."""
    try:
        fields = json.loads(text)
        kind = _CAUSES[fields.pop("kind")]
        return kind(
            **fields | {name: _ENUM_FIELDS[name][fields[name]] for name in fields.keys() & _ENUM_FIELDS}
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not a cause: {text}") from error


def uncontainable(phase: Phase, cause: Cause) -> bool:
    """Whether this would fail every candidate alike, and so must not look like one candidate's fault."""
    return isinstance(cause, BackendRejected) and (phase, cause.stage) in _UNCONTAINABLE


class _CarriesCause(Exception):
    execution_effect = ExecutionEffect.NO_DEVICE_WRITES
    """A device sets this on the error for a fault inside a kernel."""

    def __init__(self, phase: Phase, cause: Cause, location: Location | None = None) -> None:
        super().__init__(phase, cause, location)
        self.phase, self.cause, self.location = phase, cause, location

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}" if self.location else str(self.cause)


class CauseAt(_CarriesCause):
    """An expected refusal, inside the compiler."""


class TolkError(_CarriesCause):
    """A refusal as users see it, with `.phase`, `.cause` and `.location`."""


class UserError(TolkError):
    """The program needs more than the device has, or the toolchain is set up wrongly."""


class EnvironmentFailure(TolkError, RuntimeError):
    """The host refused good code; a rerun may work."""


class InvalidProgram(TolkError, ValueError):
    """The program, its schedule or its arguments cannot be accepted."""


class DeviceMemoryExhausted(UserError, RuntimeError):
    """What every allocator raises, with a `ResourceExceeded` cause. `free` is read after the refusal."""

    def __init__(self, backend: str, requested: int, free: int | None, detail: str) -> None:
        room = "" if free is None else f" ({free} are free)"
        message = f"{backend} cannot allocate {requested} bytes{room}: {detail}"
        super().__init__(Phase.LAUNCH, ResourceExceeded(Resource.DEVICE_MEMORY, requested, free, message))
        self.args = backend, requested, free, detail
        self.backend, self.requested, self.free, self.detail = backend, requested, free, detail


@dataclass(frozen=True)
class Ok(Generic[T]):
    value: T


@dataclass(frozen=True)
class Classified:
    phase: Phase
    cause: Cause
    execution_effect: ExecutionEffect = ExecutionEffect.NO_DEVICE_WRITES


@dataclass(frozen=True)
class Fatal:
    exception: BaseException
    phase: Phase
    candidate: object = None
    cause: Cause | None = None


Failure = Classified | Fatal


def exception_of_cause(phase: Phase, cause: Cause, location: Location | None = None) -> TolkError:
    match cause:
        case ResourceExceeded() | BackendRejected(severity=Severity.CONFIGURATION):
            return UserError(phase, cause, location)
        case BackendRejected(severity=Severity.ENVIRONMENT):
            return EnvironmentFailure(phase, cause, location)
    return InvalidProgram(phase, cause, location)


def raise_cause(phase: Phase, cause: Cause, location: Location | None = None) -> NoReturn:
    raise exception_of_cause(phase, cause, location)


def raise_failure(failure: Failure) -> NoReturn:
    if isinstance(failure, Fatal):
        raise failure.exception
    raise_cause(failure.phase, failure.cause)


def public_error(error: CauseAt) -> TolkError:
    public = exception_of_cause(error.phase, error.cause, error.location)
    public.execution_effect = error.execution_effect
    return public.with_traceback(error.__traceback__)


@contextmanager
def public_errors() -> Iterator[None]:
    """Turns a `CauseAt` into the error that users see. It also serves as a decorator."""
    try:
        yield
    except CauseAt as error:
        raise public_error(error) from error.__cause__


@contextmanager
def located(location: Location | None) -> Iterator[None]:
    """Gives `location` to a refusal that has none."""
    try:
        yield
    except CauseAt as error:
        error.location = error.location or location
        raise


@contextmanager
def tag(phase: Phase) -> Iterator[None]:
    """Marks an exception that carries no cause with its phase. The innermost tag wins."""
    try:
        yield
    except BaseException as error:
        vars(error).setdefault("_tolk_phase", phase)
        raise


def fatal_of_classified(failure: Classified, candidate: object = None) -> Fatal:
    """Escalates what cannot be contained after all, such as a launch that may have written."""
    try:
        raise_cause(failure.phase, failure.cause)
    except TolkError as error:
        return Fatal(error, failure.phase, candidate, failure.cause)


_WARNED: set[tuple[Any, ...]] = set()
_NEVER_CONTAINED = (MemoryError, KeyboardInterrupt, SystemExit, settings.SettingError)


def protect(
    thunk: Callable[[], T],
    *,
    phase: Phase,
    provenance: Provenance,
    classify_backend: Callable[[Phase, BaseException], Classified | None] | None = None,
    candidate: object = None,
    strict: bool | None = None,
) -> Ok[T] | Failure:
    """Runs `thunk`. A failure is one candidate's (`Classified`), or ends the search (`Fatal`)."""
    try:
        return Ok(thunk())
    except DeviceMemoryExhausted as error:
        return Classified(vars(error).get("_tolk_phase", phase), error.cause)
    except (CauseAt, TolkError) as error:
        if uncontainable(error.phase, error.cause):
            public = public_error(error) if isinstance(error, CauseAt) else error
            return Fatal(public, error.phase, candidate, error.cause)
        return Classified(error.phase, error.cause, error.execution_effect)
    except BaseException as error:
        phase = vars(error).get("_tolk_phase", phase)
        fatal = Fatal(error, phase, candidate)
        unclassified = Classified(phase, Unclassified(phase, type(error).__name__, str(error)))
        broken_invariant = isinstance(error, AssertionError | RecursionError)
        if isinstance(error, _NEVER_CONTAINED):
            return fatal
        if broken_invariant and provenance is not Provenance.CACHE_REPLAY:
            return fatal
        if phase is Phase.PREFLIGHT:
            return unclassified
        if classify_backend and (answer := classify_backend(phase, error)):
            return dataclasses.replace(answer, phase=phase)
        if broken_invariant:
            return unclassified
        strict = settings.BEAM_STRICT_MODE.value if strict is None else strict
        if strict or not phase.is_compile_side or provenance is Provenance.USER_SCHEDULE:
            return fatal
        if (key := key_of_cause(unclassified.cause)) not in _WARNED:
            _WARNED.add(key)
            warnings.warn(f"contained an unrecognised failure in {phase.name}: {error!r}", RuntimeWarning, 2)
        return unclassified
