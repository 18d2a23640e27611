import subprocess
import sys
from pathlib import Path

import jax
import psutil
import pytest

import nlg_jax as nlg
from nlg_jax.runtime import compilation_cache, memory
from tests import reference_decoders

CACHE_SCRIPT = """
import jax
from nlg_jax.runtime.compilation_cache import enable_compilation_cache
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
enable_compilation_cache()
jax.jit(lambda x: x + 1)(1)
print(jax.config.jax_persistent_cache_min_compile_time_secs)
print(jax.config.jax_compilation_cache_max_size)
"""


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_free_host_memory_obeys_a_cgroup_limit(membership, limit_path, tmp_path, monkeypatch):
    devices = jax.local_devices(backend="cpu")[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    (tmp_path / limit_path).parent.mkdir()
    (tmp_path / limit_path).write_text("max\n")
    assert memory.get_free_device_bytes([]) == psutil.virtual_memory().total
    (tmp_path / limit_path).write_text("5000\n")
    assert memory.get_free_device_bytes([jax.numpy.zeros(100, "float32")]) == 4600


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache on Linux.")
def test_the_compilation_cache_is_bounded_and_repairs_a_truncated_entry(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-W", "error::UserWarning", "-c", CACHE_SCRIPT]
    assert subprocess.check_output(command, text=True).split() == ["0.0", str(4 * 2**30)]
    [entry] = tmp_path.rglob("jit__lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    subprocess.check_output(command)
    assert entry.stat().st_size > 100


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits memory maps.")
@pytest.mark.parametrize("interface", ["generate", "score", "decode"])
def test_caches_are_cleared_before_the_memory_maps_run_out(interface, lm, monkeypatch):
    call = {
        "generate": lambda: lm.generate("a", "sample", max_new_tokens=2),
        "score": lambda: lm.score("a"),
        "decode": lambda: reference_decoders.run_decoder(
            reference_decoders.make_constant_model([0.5, 0.5]), [[0]], nlg.sample, max_new_tokens=1
        ),
    }[interface]
    clear_calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: clear_calls.append(interface))
    num_maps = len(Path("/proc/self/maps").read_text().splitlines())
    for limit, is_cleared in [(num_maps + 20_000, False), (num_maps // 2, True)]:
        monkeypatch.setattr(compilation_cache, "MAX_MEMORY_MAPS", limit)
        jax.jit(lambda x: x + 1)(1)  # The maps are counted only after a compilation.
        call()
        assert bool(clear_calls) == is_cleared
