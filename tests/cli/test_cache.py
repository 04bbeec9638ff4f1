import os
import subprocess
import sys

import pytest

from tests.helpers import SLOW_TO_COMPILE


@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder is set in another way")
@pytest.mark.parametrize("enabled", [True, False])
@SLOW_TO_COMPILE
def test_commands_keep_compiled_programs_unless_told_not_to(tmp_path, enabled):
    env = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": str(enabled)}
    command = [sys.executable, "-m", "jaxstruct", "classes", "riverswim-3", "--json"]
    subprocess.run(command, env=env, check=True, capture_output=True)
    assert any(tmp_path.glob("jaxstruct/*/*")) == enabled


def test_importing_loads_no_library_for_files_or_tables():
    script = "import sys, jaxstruct; jaxstruct.simulate, jaxstruct.c_ucrl; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "jax" in loaded
    assert not {"matplotlib", "msgspec", "optax", "tabulate", "tqdm", "xarray"} & set(loaded)
    others = ("_bandits", "_colme", "_gradients", "_io", "_live", "_report", "_study", "_teams")
    assert not {"chex", "scipy", *(f"jaxstruct.{x}" for x in others)} & set(loaded)
