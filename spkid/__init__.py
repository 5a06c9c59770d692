"""Speaker recognition experiments, from audio to TIC, EER and DET curves.

The public names are the imports of `spkid.api`. Each is imported on first access, so that start-up is fast.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from spkid.api import *  # noqa: F403
else:

    @cache
    def _read_api_modules() -> dict[str, str]:
        """Return the module of each public name, by parsing `spkid.api` without executing it."""
        import ast
        from importlib.util import find_spec

        source = find_spec("spkid.api").loader.get_source("spkid.api")
        imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
        return {alias.name: node.module for node in imports for alias in node.names}

    def __getattr__(name: str) -> Any:
        from importlib import import_module

        modules = _read_api_modules()
        if name == "__all__":
            return sorted(modules)
        if name not in modules:
            raise AttributeError(f"module 'spkid' has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    def __dir__() -> list[str]:
        return [*_read_api_modules(), "__version__"]
