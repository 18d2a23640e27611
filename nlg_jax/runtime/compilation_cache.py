"""Configures JAX's persistent compilation cache, and bounds the executables in memory."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache import compilation_cache

MAX_CACHE_BYTES = 4 * 2**30  # JAX evicts the least recently used entries beyond this size.
MIN_COMPILE_SECONDS = 0.2
JAX_MIN_COMPILE_SECONDS = 1.0
MAX_MEMORY_MAPS = 45_000
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"

_counts = {"compiled": 0, "checked": 0}


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache in the user's cache directory, unless JAX has a directory.

    With several processes it stays off. Only process 0 writes to it, so hosts that do not share the
    directory would diverge: one would load an executable while the others wait for it to autotune.
    """
    _install_cache_repair()
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or jax.process_count() > 1:
        return
    if settings["jax_persistent_cache_min_compile_time_secs"] == JAX_MIN_COMPILE_SECONDS:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
    if settings["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    compilation_cache.set_cache_dir(str(platformdirs.user_cache_path("nlg_jax") / "compiled"))
    compilation_cache.reset_cache()  # An earlier compilation may have found the cache turned off.


@functools.cache
def _install_cache_repair() -> None:
    """Deletes an entry that cannot be read. JAX never overwrites one, and has no hook for this."""
    read_entry = jax_cache.get_executable_and_time

    def read_or_delete_entry(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read_entry(cache_key, *arguments, **options)
        except Exception:
            path = Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache")
            if not path.is_file():
                raise
            path.unlink(missing_ok=True)
            return None, None  # A cache miss, after which JAX writes the entry again.

    jax_cache.get_executable_and_time = read_or_delete_entry


def get_compilation_count() -> int:
    """Returns how many executables this process has compiled or loaded from disk."""
    return _counts["compiled"]


def clear_caches_near_map_limit() -> None:
    """Clears JAX's in-memory caches before Linux's limit of 65,530 memory maps aborts the process.

    A CPU executable takes 500 or more maps, so a long sweep can reach the limit. Those that are
    needed again are loaded from the persistent cache.
    """
    if _counts["checked"] == _counts["compiled"]:  # Counting the maps takes milliseconds.
        return
    _counts["checked"] = _counts["compiled"]
    with contextlib.suppress(OSError):  # Other systems have neither the file nor the limit.
        if Path("/proc/self/maps").read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
            jax.clear_caches()


def _count_compilation(event: str, duration_secs: float, **_: Any) -> None:
    if event == COMPILE_EVENT:
        _counts["compiled"] += 1


jax.monitoring.register_event_duration_secs_listener(_count_compilation)
