"""Finds the source code of nlg_jax and of user-defined classes, for cache keys."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INSTALLED_DIRECTORIES = {"site-packages", "dist-packages"}
_LIBRARY_PACKAGES = {"nlg_jax", "jax", "jaxlib", "flax", "numpy", *sys.stdlib_module_names}


@functools.cache
def hash_package_source() -> str:
    """Returns a digest of every module of nlg_jax, which changes with any metric's definition."""
    hasher = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


def is_user_class(cls: type) -> bool:
    """Returns whether `cls` is defined outside nlg_jax, JAX, Flax, NumPy and Python itself."""
    return cls.__module__.partition(".")[0] not in _LIBRARY_PACKAGES


def read_class_source(cls: type) -> list[object]:
    """Collects the code on which the methods of a user-defined class can depend.

    Args:
        cls: Its user-defined base classes are included.

    Returns:
        For each method, its whole source file, bytecode and constants, followed by the source of
        the user modules that those files import. The bytecode is needed because a file can be
        edited while its old code still runs. A method without a source file is returned itself.
    """
    code_parts: list[object] = []
    packages: dict[str, str | None] = {}  # By the source text of each defining module.
    for base in filter(is_user_class, cls.__mro__):
        for name, member in vars(base).items():
            method = inspect.unwrap(getattr(member, "fget", member))
            if not inspect.isfunction(method) or (name.startswith("__") and name != "__call__"):
                continue
            code = method.__code__
            linecache.checkcache(code.co_filename)
            source = "".join(linecache.getlines(code.co_filename))
            constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
            code_parts.append((source or method, code.co_code, repr(constants)))
            packages[source] = method.__globals__.get("__package__")
    for source, package in packages.items():
        code_parts += _read_imported_sources(source, package)
    return code_parts


def _read_imported_sources(source: str, package: str | None) -> list[bytes]:
    """Returns the source of the user's modules that `source` imports, directly or indirectly.

    Installed packages, the standard library and nlg_jax are excluded.

    Args:
        source: The text of a module.
        package: The package against which its relative imports resolve.
    """
    sources: dict[Path, bytes] = {}
    pending: list[tuple[str | bytes, str | None]] = [(source, package)]
    while pending:
        for name in _list_imports(*pending.pop()):
            for path, parent in _find_user_modules(name):
                if path not in sources:
                    sources[path] = path.read_bytes()
                    pending.append((sources[path], parent))
    return list(sources.values())


def _list_imports(source: str | bytes, package: str | None) -> list[str]:
    """Returns absolute module names. `from a import b` gives "a.b", even if b is no module."""
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ImportError):  # A notebook cell need not be valid Python.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return names


def _find_user_modules(name: str) -> Iterator[tuple[Path, str | None]]:
    """Yields the file and the package of module `name` and of each of its parent packages."""
    parts = name.split(".")
    if parts[0] in {"nlg_jax", *sys.stdlib_module_names}:
        return
    for depth in range(1, len(parts) + 1):
        try:
            spec = importlib.util.find_spec(".".join(parts[:depth]))
        except ImportError, ValueError:
            return
        if spec is None:
            return
        locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
        if any(_INSTALLED_DIRECTORIES.intersection(Path(path).parts) for path in locations):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin), spec.parent
        if spec.submodule_search_locations is None:
            return
