import os
import subprocess
import sys


def test_the_parallel_schedule_is_sharded_over_devices():
    script = """
import jax, numpy as np
from jaxstruct import bandits
from jaxstruct._bandits.simulate import SIMULATOR, make_job
from jaxstruct._runtime import batch
batch._ACCELERATOR_LANES = 2
job = make_job(jax.random.key(0), bandits.gaussian([0, 1]), bandits.ucb(), 99, checkpoints=1)
work = SIMULATOR.work(job, "parallel")
sharded = batch.Batch(work, 7)
assert len(jax.tree.leaves(sharded._program.output_shardings)[0].device_set) == 3
with jax.default_device(jax.devices()[1]):
    alone = batch.Batch(work, 7).run()
np.testing.assert_allclose(sharded.run().regret, alone.regret, atol=1e-4)
assert len(np.unique(alone.regret)) == 7
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
