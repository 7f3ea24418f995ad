"""Listing all that some code can reach: its globals, closures and imports, and what those hold.

The user's code is *followed*: its bytecode says which names it reads. A library's code is not, but
the walk passes through its closures and objects, which may hold the user's functions and settings.
"""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import importlib
import importlib.util
import inspect
import itertools
import operator
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxtrain._sameness._library_state import state_of

MOST_ITEMS = 256  # A longer container is taken to be data.
INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, range, slice)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# Where an object keeps the function that it decorates, binds or partly applies, or its derivatives.
_WRAPPED = (
    *("__wrapped__", "__func__", "func", "args", "keywords", "fget", "dispatcher"),
    *("fun", "fwd", "bwd", "jvp", "jvps"),
)
# Code that mentions one of these may read any attribute.
_REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"}
IMPORTERS = {"import_module", "__import__", "resolve_name"}
FRAMEWORKS = ("jaxtrain", "jax", "flax", "optax")
_BY_KEY = "{name}[{key!r}]"
_ADDED_BY_LIBRARIES = ("__", "_abc_", "_pytree_", "_object_")


class Holder(NamedTuple):
    """Some parts of one object, such as a dict's values or the globals that a function reads.

    An array is a holder without parts.
    """

    name: str  # How the user's code would write the object.
    value: Any
    keys: Sequence[Any]  # One for each of the first parts. Any others tell of the object's layout.
    label: str  # Makes a part's name from `name` and its `key`.
    read: Callable[[], Iterable[Any]]  # Returns the parts as they are now.
    write: Callable[[Any, Any], None] | None  # Takes a key and a new part.
    parts: Sequence[Any] = ()  # As they were found.
    is_own: bool = False  # The user's code holds it, and not a library's.
    is_data: bool = False  # It is a long container, or is in one.

    def part_now(self, index: int) -> Any:
        """Return what is now under the key of this index, or `NotImplemented` if that is gone."""
        if self.label == _BY_KEY:
            return self.value.get(self.keys[index], NotImplemented)
        parts = tuple(self.read())
        return parts[index] if index < len(parts) else NotImplemented

    def name_of(self, index: int) -> str:
        if index >= len(self.keys):
            return self.name
        return self.label.format(name=self.name, key=self.keys[index])


class _Found(NamedTuple):
    name: str
    value: Any
    is_own: bool = True
    is_data: bool = False
    names: frozenset[str] | None = None  # Those of the function that names it, if it is a module.


def walk(
    roots: Iterable[tuple[str, Any]],
    follows: Callable[[str], bool],
    *,
    live: Collection[Any] = (),
    stop_at: tuple[type, ...] = (),
    before_running: bool = False,
    with_data: bool = True,
) -> list[Holder]:
    """Return all that can be reached from `roots`, in an order that depends only on the code.

    Args:
        roots: Pairs of a name and a value.
        follows: Says whether the module of this name is the user's.
        live: Flax variables whose values are left out.
        stop_at: Types that are not looked into.
        before_running: Also import what functions would, and take all of the user's attributes,
            and not only those that the code mentions. Leave out what may be a library's state.
        with_data: Whether to look into long containers.
    """
    walker = _Walker(follows, set(map(id, live)), stop_at, before_running, with_data)
    return walker.run(roots)


def is_plain(value: Any) -> bool:
    """Say whether a value is a number, a text or the like, which its `repr` describes."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN)


def is_variable(value: Any) -> bool:
    return _is_instance(value, "flax.nnx", "Variable")


def is_array(value: Any) -> bool:
    """Say whether a value holds numbers that can be edited in place."""
    is_table = any(_is_instance(value, "pandas", kind) for kind in ("Series", "DataFrame"))
    return is_table or isinstance(value, np.ndarray | bytearray)


def is_jax_array(value: Any) -> bool:
    return _is_instance(value, "jax", "Array") and not _is_instance(value, "jax.core", "Tracer")


def has_attribute(value: Any, name: str) -> bool:
    """`hasattr` would run a `__getattr__`, which may fail, or make up attributes for ever."""
    return inspect.getattr_static(value, name, None) is not None


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@dataclasses.dataclass
class _Walker:
    follows: Callable[[str], bool]
    live: set[int]
    stop_at: tuple[type, ...]
    before_running: bool
    with_data: bool

    def __post_init__(self) -> None:
        self._holders: list[Holder] = []
        self._waiting: collections.deque[_Found] = collections.deque()
        self._mentioned: set[str] = set()  # By any followed function.
        self._reflects = False  # Any of the user's functions does.
        # The objects of which only the mentioned attributes count, each with the rest of them.
        self._unmentioned: list[tuple[_Found, set[str]]] = []
        self._modules: dict[str, _Found] = {}  # The user's, until they count whole.

    def run(self, roots: Iterable[tuple[str, Any]]) -> list[Holder]:
        self._waiting.extend(_Found(name, value) for name, value in roots)
        seen = {}  # Keeping the objects keeps their ids apart.
        while self._waiting:
            found = self._waiting.popleft()
            if (id(found.value), found.names) not in seen:
                seen[id(found.value), found.names] = found.value
                self._visit(found)
            if not self._waiting:
                self._add_mentioned()
        return self._holders

    def _visit(self, found: _Found) -> None:
        value = found.value
        if is_plain(value) or isinstance(value, (types.CodeType, *self.stop_at)):
            return
        if is_array(value):
            self._add(found, (), "", tuple)
        elif isinstance(value, types.FunctionType):
            self._visit_function(found)
        elif isinstance(value, types.MethodType):
            self._add(found, ("__func__", "__self__"), "{name}", partial(_method_parts, value))
        elif isinstance(value, types.ModuleType):
            self._visit_module(found)
        elif isinstance(value, type):
            self._visit_class(found)
        elif is_variable(value):
            self._visit_variable(found)
        elif type(value) in (dict, *_SEQUENCES):
            self._visit_items(found)
        elif not _is_instance(value, "jax", "Array"):
            self._visit_items(found)
            self._visit_object(found)

    def _visit_items(self, found: _Found) -> None:
        value = found.value
        if not isinstance(value, (dict, types.MappingProxyType, *_SEQUENCES)):
            return
        if len(value) > MOST_ITEMS:
            if not self.with_data:
                return
            found = found._replace(is_data=True)
        if isinstance(value, tuple) and package_of(type(value).__module__) == "optax":
            found = found._replace(is_own=False)  # An optimiser is a pair of Optax's functions.
        write = getattr(value, "__setitem__", None)
        if isinstance(value, Mapping):
            read = partial(itertools.chain, value.values(), value)
            self._add(found, list(value), _BY_KEY, read, write)
        else:
            self._add(found, range(len(value)), "{name}[{key}]", partial(tuple, value), write)

    def _visit_function(self, found: _Found) -> None:
        function = found.value
        # A decorator gives its wrapper the `__module__` of what it wraps, but not its globals.
        module = str(function.__globals__.get("__name__"))
        is_followed = self.follows(module)
        may_hold_state = self.before_running and (
            not is_followed or package_of(module) == "jaxtrain"
        )
        found = found._replace(name=function.__name__, is_own=is_followed)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if is_followed:
            uses = _uses_of(function.__code__)
            self._mentioned |= uses.names | uses.texts
            is_ours = self.before_running and package_of(module) == "jaxtrain"
            if not (function.__code__.co_filename.startswith(INSTALLED) or is_ours):
                self._reflects |= bool(uses.names & _REFLECTION)
            found = found._replace(names=uses.names)
            self._add_attributes(found, ("__code__", "__defaults__", "__kwdefaults__"))
            own = function.__globals__
            keys = [x for x in uses.globals if not (may_hold_state and _is_mutable(own.get(x)))]
            if self.before_running and not is_ours and _reads_any_global(uses):
                keys = sorted({*keys, *_definitions(own)})
            self._add(found, keys, "{key}", partial(map, own.get, keys), own.__setitem__)
            modules = self._imported(uses.imports, own.get("__package__"))
            if uses.names & IMPORTERS:
                modules += self._imported(sorted(uses.texts), None)
            self._add(found, modules, "{key}", partial(map, sys.modules.get, modules))
        elif may_hold_state and package_of(module) == "optax":
            # Its closures hold only settings, and all its optimisers' functions have two names.
            self._add_attributes(found, ["__qualname__"])
        elif may_hold_state:
            cells = {key: x for key, x in cells.items() if _is_setting(_content(x))}
        if cells:
            read = partial(_contents, list(cells.values()))
            self._add(found, list(cells), "{key}", read, partial(_set_cell, cells))
        if hasattr(function, "__wrapped__"):
            self._add_attributes(found, ["__wrapped__"])
        if module == "functools" and hasattr(function, "registry"):  # Of `singledispatch`.
            self._add_attributes(found._replace(is_own=True), ["registry"])
        if is_followed and vars(function):
            self._unmentioned.append((found._replace(names=None), _written(vars(function))))

    def _imported(self, imports: Iterable[str], package: str | None) -> list[str]:
        """Return the followed modules that these imports inside a function give."""
        modules = []
        for relative in imports:
            # A name after `from x import` may be no module, and an optional import may fail.
            with contextlib.suppress(Exception):
                name = importlib.util.resolve_name(relative, package)
                if self.follows(name):
                    if self.before_running:
                        importlib.import_module(name)
                    if name in sys.modules:
                        modules.append(name)
        return modules

    def _visit_module(self, found: _Found) -> None:
        module = found.value
        if self.follows(module.__name__):
            found = found._replace(is_own=True)
            if self.before_running and package_of(module.__name__) != "jaxtrain":
                self._modules.setdefault(module.__name__, found._replace(names=None))
            if found.names is None:
                self._unmentioned.append((found, _written(vars(module))))
            else:
                self._add_attributes(found, sorted(found.names & _written(vars(module))))
        elif module.__name__ == "jaxtrain" and found.names:  # It loads its packages on first use.
            keys = [x for x in sorted(found.names) if self.follows(f"jaxtrain.{x}")]
            self._add_attributes(found, keys)

    def _visit_class(self, found: _Found) -> None:
        kind = found.value
        if not self.follows(str(kind.__module__)):
            return
        found = found._replace(name=kind.__name__, is_own=True)
        self._add_attributes(found, ["__bases__"])
        methods = [key for key, x in vars(kind).items() if _is_special_method(key, x)]
        if not self.before_running:  # An object is built by then.
            methods = [key for key in methods if key not in ("__init__", "__post_init__")]
        # A library may call any method of its subclass, as Linen calls `setup`.
        has_library_base = any(package_of(x.__module__) == "flax" for x in kind.__mro__)
        keys = _written(vars(kind))
        if self.before_running:
            methods, keys = [*methods, *keys], set()
        elif has_library_base:
            methods, keys = [*methods, *keys & {"setup"}], keys - {"setup"}
        self._add_attributes(found, sorted(methods))
        self._unmentioned.append((found, keys))

    def _visit_variable(self, found: _Found) -> None:
        variable = found.value
        self._add(found._replace(is_own=False), (), "", partial(_metadata, variable))
        if id(variable) not in self.live:
            read, write = partial(_raw_value, variable), partial(_set_raw_value, variable)
            self._add(found, ["value"], "{name}", read, write)

    def _visit_object(self, found: _Found) -> None:
        value, package = found.value, package_of(type(found.value).__module__)
        is_followed = self.follows(str(type(value).__module__))
        is_namespace = isinstance(value, _NAMESPACES)
        self._waiting.append(_Found(found.name, type(value), is_data=found.is_data))
        if not is_followed and (callable(value) or package in ("builtins", "functools")):
            wrapper = found._replace(is_own=found.is_own and package in ("builtins", "functools"))
            self._add_attributes(wrapper, [key for key in _WRAPPED if has_attribute(value, key)])
        is_mapping = isinstance(value, Mapping) and package != "os"
        if self.before_running and found.is_own and not is_followed and _may_be_data(package):
            self._add(found._replace(is_data=True), (), "", partial(state_of, value, self.follows))
        if package in sys.stdlib_module_names and not (is_followed or is_namespace or is_mapping):
            return  # It is state, such as a logger, a lock or a file.

        found = found._replace(is_own=is_followed or (found.is_own and is_namespace))
        keys, taken = _attributes_of(value), set()
        if _is_instance(value, "flax.linen", "Module"):
            keys = taken = {field.name for field in dataclasses.fields(value)}
        elif _is_instance(value, "flax.nnx", "Pytree") or is_mapping or package == "optax":
            taken = keys  # A library's code reads these, so any of them may matter.
        elif self.before_running and (is_followed or is_namespace):
            taken = keys
        elif dataclasses.is_dataclass(value) and (self.before_running or _is_frozen(value)):
            taken = {field.name for field in dataclasses.fields(value)}
        self._add_attributes(found, sorted(taken))
        if hasattr(value, "__dict__") and not self.before_running:
            # A new attribute may hide its class's, or the default of a `getattr`.
            self._add(found._replace(is_own=False), (), "", partial(_size, vars(value)))
        if not self.before_running:
            self._unmentioned.append((found, keys - taken))

    def _add_mentioned(self) -> None:
        """A function that was found later may lead to more attributes of an earlier object."""
        while self._reflects and self._modules:
            _, found = self._modules.popitem()
            self._add_attributes(found, sorted(_definitions(vars(found.value))))
        for found, keys in self._unmentioned:
            taken = keys & self._mentioned
            if self._reflects and found.is_own and not isinstance(found.value, types.ModuleType):
                taken = set(keys)
            keys -= taken
            self._add_attributes(found, sorted(taken))

    def _add_attributes(self, found: _Found, keys: Sequence[str]) -> None:
        if not keys:
            return
        value = found.value
        own = getattr(value, "__dict__", {})
        read: Callable[[], Iterable[Any]]
        if all(key in own for key in keys):  # As they are stored, and not as descriptors give them.
            read = partial(map, own.get, keys)
        else:
            read = partial(_attributes_at, value, keys)
        self._add(found, keys, "{name}.{key}", read, partial(setattr, value))

    def _add(
        self,
        found: _Found,
        keys: Sequence[Any],
        label: str,
        read: Callable[[], Iterable[Any]],
        write: Callable[[Any, Any], None] | None = None,
    ) -> None:
        name, value, is_own, is_data, names = found
        holder = Holder(name, value, keys, label, read, write, tuple(read()), is_own, is_data)
        self._holders.append(holder)
        places: Iterable[tuple[int, Any]] = enumerate(holder.parts)
        if isinstance(value, set | frozenset):  # Their order depends on the process.
            places = sorted(places, key=lambda place: repr(place[1]))
        for index, part in places:
            if not is_plain(part):
                used = names if isinstance(part, types.ModuleType) else None
                self._waiting.append(_Found(holder.name_of(index), part, is_own, is_data, used))


class _Uses(NamedTuple):
    """What a function's bytecode names, with that of the functions inside it."""

    names: frozenset[str]  # Of every kind.
    texts: frozenset[str]  # The constants that could be names, as for `getattr`.
    globals: list[str]
    imports: list[str]  # A relative one starts with dots.


@functools.lru_cache(maxsize=4096)
def _uses_of(code: types.CodeType) -> _Uses:
    names, read, imports = set(code.co_names), set(), set()
    texts = {x for x in code.co_consts if isinstance(x, str) and x.replace(".", "").isidentifier()}
    arguments: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            read.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = arguments[-2:]
            module = "." * level + instruction.argval
            start = module if module.endswith(".") else f"{module}."
            imports |= {module, package_of(module) or module}
            imports |= {start + member for member in members or ()}
        if instruction.opname != "EXTENDED_ARG":
            arguments.append(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            uses = _uses_of(inner)
            names.update(uses.names)
            texts.update(uses.texts)
            read.update(uses.globals)
            imports.update(uses.imports)
    return _Uses(frozenset(names), frozenset(texts), sorted(read), sorted(imports))


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing the library: until it is imported, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _reads_any_global(uses: _Uses) -> bool:
    return bool({"globals", "eval", "exec"} & {*uses.globals}) or {"sys", "modules"} <= uses.names


def _definitions(module: Mapping[str, Any]) -> set[str]:
    """Return the names in a module's globals, but for those that differ between processes."""
    keys = _written(module)
    if module.get("__name__") in ("__main__", "__mp_main__"):  # Its variables hold results too.
        return {x for x in keys if x.isupper() or isinstance(module[x], types.FunctionType | type)}
    if "__path__" in module:  # A package gains each of its modules that anything imports.
        get_code = getattr(module.get("__loader__"), "get_code", None)
        named = get_code(module["__name__"]).co_names if get_code else ()
        return {x for x in keys if x in named or not isinstance(module[x], types.ModuleType)}
    return keys


def _may_be_data(package: str) -> bool:
    """The objects of the frameworks, and of most of the standard library, have their own rules."""
    is_known = package in (*FRAMEWORKS, "jaxlib") or package in sys.stdlib_module_names
    return package in ("random", "array") or not is_known


def _is_mutable(value: Any) -> bool:
    return isinstance(value, dict | list | set)


def _is_setting(value: Any) -> bool:
    """Such as an initialiser's scale. What else a library's function encloses may be state."""
    return is_plain(value) or (callable(value) and not isinstance(value, Mapping))


def _is_frozen(instance: Any) -> bool:
    return instance.__dataclass_params__.frozen


def _is_special_method(key: str, value: Any) -> bool:
    """Python calls these without naming them. Those that `dataclass` makes have no source file."""
    is_function = key.startswith("__") and isinstance(value, types.FunctionType)
    return is_function and (key == "__init__" or value.__code__.co_filename != "<string>")


def _written(attributes: Iterable[Any]) -> set[str]:
    """Leave out what Python and Flax add to an object."""
    return {x for x in attributes if isinstance(x, str) and not x.startswith(_ADDED_BY_LIBRARIES)}


def _attributes_of(value: Any) -> set[str]:
    with_slots = [vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    slots = [
        key
        for attributes in with_slots
        for key, member in attributes.items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return _written([*getattr(value, "__dict__", ()), *slots])


# The readers and writers of holders.


def _attributes_at(value: Any, keys: Sequence[str]) -> Sequence[Any]:
    return [getattr(value, key, None) for key in keys]


def _size(attributes: Mapping[str, Any]) -> Sequence[int]:
    return (len(attributes),)


def _metadata(variable: Any) -> Sequence[Any]:
    metadata = variable.get_metadata()
    return (*metadata.values(), *metadata)


def _raw_value(variable: Any) -> Sequence[Any]:
    return (variable.get_raw_value(),)


def _set_raw_value(variable: Any, _: str, value: Any) -> None:
    variable.set_raw_value(value)


def _contents(cells: Sequence[types.CellType]) -> Sequence[Any]:
    return tuple(map(_content, cells))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is not assigned yet.
        return None


def _set_cell(cells: Mapping[str, types.CellType], key: str, value: Any) -> None:
    cells[key].cell_contents = value


_method_parts = operator.attrgetter("__func__", "__self__")
