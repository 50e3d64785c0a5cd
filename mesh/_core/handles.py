"""Handles to actors, and their methods."""

from collections import deque
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from mesh._core import options as rules
from mesh._core import planning, state
from mesh._core.descriptions import described, signature_for
from mesh._core.identifiers import ActorID
from mesh._core.older import CallsWithOptions
from mesh._core.refs import ObjectRef
from mesh._core.streams import ObjectRefGenerator
from mesh._core.submitter import Template
from mesh._serialization import make_error
from mesh._wire.tasks import CALL, Options

if TYPE_CHECKING:
    from mesh._core.session import Session

T = TypeVar("T")


class _Route:
    """One method with one set of options. It does not hold the actor, so a handle can cache it."""

    __slots__ = ("name", "options", "session", "signature", "template")

    def __init__(self, name: str, parameters: Any, options: dict[str, Any]) -> None:
        self.name, self.options, self.signature = name, options, signature_for(parameters)
        self.session: Session | None = None
        self.template: Template


class ActorMethod(CallsWithOptions):
    """A method of one actor. Call it with `.remote()`."""

    __slots__ = ("_actor", "_route")
    __module__ = "mesh.actor"

    def __init__(self, actor: "ActorHandle[Any]", route: _Route) -> None:
        self._actor, self._route = actor, route

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        route, session = self._route, state.session or state.require()
        if route.session is not session:
            route.template, route.session = self._plan(session), session
        if kwargs or not route.signature.fewest <= len(args) <= route.signature.most:
            route.signature.check(route.template.name, args, kwargs)
        if self._actor._mesh_pending is not None:
            return self._submit_counted(session, args, kwargs)
        return session.submitter.submit(route.template, args, kwargs)

    def options(self, **options: Any) -> "ActorMethod":
        route, given = self._route, rules.checked(options, rules.METHOD)
        if given.get("retry_exceptions") is not None:
            given["retry_exceptions"] = planning.private_of(given["retry_exceptions"], False)
        merged = route.options | {name: value for name, value in given.items() if value is not None}
        parameters = self._actor._mesh_class.methods[route.name].parameters
        return ActorMethod(self._actor, _Route(route.name, parameters, merged))

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        from mesh.dag import ClassMethodNode

        node, count = ClassMethodNode(self, args, kwargs), self._route.options.get("num_returns")
        return node._outputs(count) if isinstance(count, int) and count > 1 else node

    def _plan(self, session: "Session") -> Template:
        route, actor = self._route, self._actor._mesh_class
        title, group = (
            f"{actor.class_name}.{route.name}",
            route.options.get("concurrency_group") or "",
        )
        if group and group not in actor.groups:
            raise ValueError(
                f"{actor.class_name} has no concurrency group {group!r}: {sorted(actor.groups)}."
            )
        options = Options(
            kind=CALL,
            job=session.context.job,
            target=route.name,
            actor=self._actor._mesh_ref._id,
            retries=planning.given(route.options, "max_task_retries", actor.max_task_retries),
            group=group,
            concurrency=actor.groups[group] if group else actor.concurrency,
            private=route.options.get("retry_exceptions") or b"",
            **planning.running_fields(route.options, actor.methods[route.name].is_generator, title),
        )
        return Template(options, route.signature.names)

    def _submit_counted(self, session: "Session", args: Any, kwargs: dict[str, Any]) -> Any:
        pending, limit = self._actor._mesh_pending, self._actor._mesh_class.max_pending_calls
        results = session.results
        assert pending is not None
        if len(pending) >= limit:
            results.wait([ref._id for ref in pending], len(pending), 0.0, fetch=False)
            for ref in list(pending):
                if ref._id in results.values or ref._id in results.elsewhere:
                    pending.remove(ref)
        if len(pending) >= limit:
            text = f"{self._actor!r} has {limit} calls pending, which is its max_pending_calls."
            raise make_error("PendingCallsLimitExceeded", text)
        result = session.submitter.submit(self._route.template, args, kwargs)
        if isinstance(result, ObjectRefGenerator):
            pending.append(result.completed())
        elif result is not None:
            pending.append(result[0] if isinstance(result, list) else result)
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._route.name
        raise TypeError(
            f"Actor methods cannot be called directly. Instead of 'actor.{name}()', use "
            f"'actor.{name}.remote()'."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_method, (self._actor, self._route.name, self._route.options)

    def __repr__(self) -> str:
        return f"<method {self._route.name} of {self._actor!r}>"


class ActorHandle(Generic[T]):
    """An actor's address. Unless it is detached, the actor ends when its last handle is dropped."""

    __module__ = "mesh.actor"

    def __init__(self, ref: ObjectRef[Any], description: bytes) -> None:
        self._mesh_ref, self._mesh_description = ref, description
        self._mesh_class = described(description)
        self._mesh_routes: dict[str, _Route] = {}
        limited = self._mesh_class.max_pending_calls > 0
        self._mesh_pending: deque[ObjectRef[Any]] | None = deque() if limited else None

    def __getattr__(self, name: str) -> ActorMethod:
        if name.startswith("_mesh_"):
            raise AttributeError(name)
        if (route := self._mesh_routes.get(name)) is None:
            method = self._mesh_class.methods.get(name)
            if method is None or name in _PROTOCOL:
                raise AttributeError(self._mesh_lacks(name), name=name, obj=self)
            route = self._mesh_routes[name] = _Route(name, method.parameters, method.options)
        return ActorMethod(self, route)

    def _mesh_lacks(self, name: str) -> str:
        text = f"Actor {self._mesh_class.class_name} has no method {name!r}."
        if name.startswith("_"):
            return text
        return f"{text} A handle reaches only methods that the class defines, not attributes."

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._mesh_ref._id)

    _ray_actor_id = _actor_id

    def __dir__(self) -> list[str]:
        return [*self._mesh_class.methods]

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._mesh_ref, self._mesh_description)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._mesh_ref == other._mesh_ref

    def __hash__(self) -> int:
        return hash(self._mesh_ref)

    def __repr__(self) -> str:
        return f"Actor({self._mesh_class.class_name}, {self._mesh_ref.hex()})"


# An actor's class may define these for its own instances, but they say nothing of a handle.
_PROTOCOL = frozenset({"__getattr__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"})


def _rebuild_method(actor: ActorHandle[Any], name: str, options: dict[str, Any]) -> ActorMethod:
    return ActorMethod(actor, _Route(name, actor._mesh_class.methods[name].parameters, options))
