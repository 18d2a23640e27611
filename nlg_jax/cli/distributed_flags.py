"""The flags that initialize `jax.distributed` for `train` and `compare`."""

import os

from absl import flags

from nlg_jax.core.errors import InputError

FLAGS = flags.FLAGS


def define_distributed_flags() -> None:
    """Defines --distributed, --coordinator, --num_processes and --process_id."""
    flags.DEFINE_bool(
        "distributed", False, "Run on all hosts of a TPU slice or Slurm job, by auto-detection."
    )
    flags.DEFINE_string(
        "coordinator", None, "HOST:PORT of process 0, for a cluster without auto-detection."
    )
    flags.DEFINE_integer(
        "num_processes", None, "With --coordinator: the number of processes.", lower_bound=1
    )
    flags.DEFINE_integer(
        "process_id", None, "With --coordinator: this process's index, from 0.", lower_bound=0
    )


def initialize_distributed() -> bool:
    """Initializes `jax.distributed` if the flags request it.

    Returns:
        Whether this is process 0, which prints the command's result.

    Raises:
        InputError: The flags are incomplete or contradictory.
    """
    # Imported here, so that --help does not import JAX.
    import jax

    from nlg_jax.runtime.multihost import restore_sigterm_handler

    manual_options = (FLAGS.coordinator, FLAGS.num_processes, FLAGS.process_id)
    if any(option is not None for option in manual_options):
        if None in manual_options or FLAGS.distributed or FLAGS.process_id >= FLAGS.num_processes:
            raise InputError(
                "Give --distributed alone, or all of --coordinator, --num_processes and a "
                "--process_id below that number."
            )
        # By default, JAX would listen on every network interface.
        bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or FLAGS.coordinator
        jax.distributed.initialize(
            *manual_options,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bind_address,
        )
    elif FLAGS.distributed:
        jax.distributed.initialize()
    restore_sigterm_handler()
    return jax.process_index() == 0
