"""The method classes by name: the built-in ones, and those of the user's plug-ins."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from spkid.core.method import Method, MethodClasses, Step, Vector
from spkid.core.settings import Config
from spkid.errors import SpkidError

ENTRY_POINT_GROUP = "spkid.methods"
PLUGIN_PATHS_VARIABLE = "SPKID_PLUGINS"
MethodRegistry = dict[str, type[Method[Any]]]

_built_in_methods: MethodRegistry = {}


def register_built_in_methods(methods: Iterable[type[Method[Any]]]) -> None:
    """Register spkid's own methods. Importing `spkid.systems` calls this."""
    _built_in_methods.update((method.name, method) for method in methods)


def get_built_in_methods() -> MethodRegistry:
    """Return the built-in methods, without importing any plug-in."""
    if not _built_in_methods:
        raise RuntimeError("No methods are registered: import spkid.systems first.")
    return _built_in_methods


@cache
def load_registry() -> MethodRegistry:
    """Import the plug-ins, and return all methods.

    Only the environment decides which plug-ins are imported: no config, archive or model file does.
    """
    registry = dict(get_built_in_methods())
    for module in _import_plugins():
        _register_module_methods(module, registry)
    _check_output_columns(registry)
    return registry


def make_registry_initializer() -> Callable[[], None]:
    """Return a picklable function that gives another process the same registry as this one.

    A worker or a cluster job calls it before it unpickles a task, which may refer to a plug-in's classes.
    """
    return partial(_initialize_registry, tuple(_built_in_methods.values()))


def get_method_class[M: Method[Any]](base_class: type[M], name: str) -> type[M]:
    """Return the subclass of `base_class` called `name`, which comes from a validated config."""
    return cast(type[M], get_built_in_methods().get(name) or load_registry()[name])


def list_method_names(base_class: type[Method[Any]]) -> list[str]:
    """Return the sorted names of the registered subclasses of `base_class`."""
    return sorted(name for name, method in load_registry().items() if issubclass(method, base_class))


def _initialize_registry(built_in_methods: MethodClasses) -> None:
    if built_in_methods:
        register_built_in_methods(built_in_methods)
        load_registry()


def _import_file(path: str) -> ModuleType:
    spec = util.spec_from_file_location(f"spkid_plugin_{Path(path).stem}", path)
    if not (spec and spec.loader):
        raise ImportError("it is not a .py file")
    module = util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _import_plugins() -> Iterator[ModuleType]:
    from importlib.metadata import entry_points

    importers: dict[str, Callable[[], ModuleType]] = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        importers[entry_point.name] = partial(import_module, entry_point.module)
    for path in filter(None, os.environ.get(PLUGIN_PATHS_VARIABLE, "").split(os.pathsep)):
        importers[path] = partial(_import_file, path)
    for name, import_plugin in importers.items():
        try:
            yield import_plugin()
        except Exception as error:
            raise SpkidError(
                f"The plug-in {name} cannot be loaded. {type(error).__name__}: {error}"
            ) from error


def _register_module_methods(module: ModuleType, registry: MethodRegistry) -> None:
    for member in vars(module).values():
        is_method = isinstance(member, type) and issubclass(member, Method) and "name" in vars(member)
        if is_method and registry.setdefault(member.name, member) is not member:
            raise SpkidError(f"{module.__file__}: there is a method named {member.name} already. Rename it.")


def _check_output_columns(registry: MethodRegistry) -> None:
    """Require a new column name from each plug-in's step. All embedding extractors write `raw`."""
    writer_by_column: dict[str, str] = {}
    for name, method_class in registry.items():
        if not issubclass(method_class, Step) or issubclass(method_class, Vector):
            continue
        for column in method_class(Config()).writes:
            writer = writer_by_column.setdefault(column, name)
            if writer != name and name not in get_built_in_methods():
                raise SpkidError(f"{name} writes {column}, as {writer} does. Give its column a new name.")
