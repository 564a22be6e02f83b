"""Several hosts as one run. On a single host, each function does the obvious thing.

Every host runs the same program and must call these functions in the same order. The first host,
the leader, is the only one that shows its progress or, a sharded state aside, touches the workdir.
"""

import atexit
import contextlib
import os
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adv_core import display
from adv_core.errors import UserError

T = TypeVar("T")

_BYTES_PER_BROADCAST = 1 << 26
_HEARTBEAT_SECONDS = 30  # a host that is silent for so long counts as dead


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    """Joins the other hosts. `address` is "ADDRESS:PORT,HOSTS,INDEX", or "auto" to let JAX ask."""
    settings = {} if address == "auto" else _parse_address(address)
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        settings["local_device_ids"] = _own_gpus()
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the loop
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **settings)
    except ValueError:
        raise UserError(
            "--distributed found no TPU pod, Slurm job or MPI job. Name the hosts: "
            "--distributed=ADDRESS:PORT,HOSTS,INDEX."
        ) from None
    if not is_leader():
        display.silence()
    try:
        yield
        wait_for_all()
    except BaseException as error:
        # JAX's own exit would wait for the other hosts, while they wait for this one.
        atexit.register(os._exit, 2 if isinstance(error, UserError | OSError) else 1)
        raise


def is_leader() -> bool:
    """Whether this is the first host, or the only one."""
    return jax.process_index() == 0


def are_several() -> bool:
    """Whether the run has more than one host."""
    return jax.process_count() > 1


def wait_for_all() -> None:
    """Returns once every host has called it."""
    if are_several():
        multihost_utils.sync_global_devices("advtext")


def put(tree: Any, shardings: Any) -> Any:
    """`jax.device_put` for values that every host has. Each sends only its own devices' parts."""
    if not are_several():
        return jax.device_put(tree, shardings)

    def send(x: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(send(jax.random.key_data(x), sharding))
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    return jax.tree.map(send, tree, jax.tree.broadcast(shardings, tree))


def fetch(tree: Any) -> Any:
    """`jax.device_get`, also for arrays that are spread over hosts."""

    def whole(x: jax.Array) -> np.ndarray:
        if not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated:
            return np.asarray(x)
        is_stack = x.ndim > 2 and len(x.addressable_data(0)) == len(x)
        if is_stack:  # each device gets what is gathered, so that is one layer at a time
            return np.stack([whole(x[layer]) for layer in range(len(x))])
        return multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(whole, tree)


def on_leader(function: Callable[[], T]) -> T:
    """Calls a function on the leader alone, and gives every host its result."""
    if not are_several():
        return function()
    data = pickle.dumps(function()) if is_leader() else b""
    pieces: list[bytes] = []
    while not pieces or len(pieces[-1]) == _BYTES_PER_BROADCAST:
        start = len(pieces) * _BYTES_PER_BROADCAST
        pieces.append(_broadcast(data[start : start + _BYTES_PER_BROADCAST]))
    return pickle.loads(b"".join(pieces))


def arrays_on_leader(function: Callable[[], Any]) -> Any:
    """`on_leader` for a large tree. Its arrays go one by one, so no host holds it twice."""
    arrays, own = jax.tree.flatten(function() if is_leader() else None)
    structure, count = on_leader(lambda: (own, len(arrays)))
    sent = [on_leader(lambda: arrays.pop(0)) for _ in range(count)]
    return jax.tree.unflatten(structure, sent)


def on_all(holds: bool) -> bool:
    """Whether something holds on every host."""
    return bool(multihost_utils.process_allgather(holds).all()) if are_several() else holds


def check_same(facts: dict[str, Any]) -> None:
    """Refuses to go on if this host differs from the leader."""
    ours = {name: repr(value) for name, value in facts.items()}
    for name, theirs in on_leader(lambda: ours).items():
        if ours.get(name) != theirs:
            raise UserError(
                f"The hosts disagree: {name} is {ours.get(name)} on host {jax.process_index()}, "
                f"and {theirs} on host 0. Give every host the same command, code and data."
            )
    wait_for_all()


def ballot() -> Callable[[bool], bool]:
    """Makes a function that says whether any host has passed it True.

    On several hosts it answers a call late, so that the devices never wait for it.
    """
    if not are_several():
        return bool
    mesh = Mesh(np.array(jax.devices()), ("all",))
    count = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    earlier: Any = False

    def vote(yes: bool) -> bool:
        nonlocal earlier
        votes = put(np.full(mesh.size, yes, np.int32), NamedSharding(mesh, PartitionSpec("all")))
        answer, earlier = bool(earlier), count(votes)
        return answer

    return vote


def _broadcast(data: bytes) -> bytes:
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    padded = max(1024, 1 << (size - 1).bit_length())  # so that few sizes are compiled
    words = np.frombuffer(data.ljust(padded), np.uint32)
    return multihost_utils.broadcast_one_to_all(words).tobytes()[:size]


def _own_gpus() -> list[int]:
    """This process's share of the GPUs that it sees, by index. An empty list means all of them.

    Under Slurm or Open MPI, JAX's default is the one GPU with the process's index on its node. That
    leaves the others idle, and does not exist if the process sees only its own.
    """
    env = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # first, since mpirun may run inside a Slurm job
        counts, index = env["OMPI_COMM_WORLD_LOCAL_SIZE"], env["OMPI_COMM_WORLD_LOCAL_RANK"]
    else:
        counts, index = env.get("SLURM_STEP_TASKS_PER_NODE", "1"), env.get("SLURM_LOCALID", "0")
    # Slurm writes "2(x3),1". The fullest node sets the share, so that all shares are equal.
    processes = max(int(count.partition("(")[0]) for count in counts.split(","))
    if processes == 1:
        return []
    if not env.get("CUDA_VISIBLE_DEVICES"):  # so the number of GPUs is unknown
        return [int(index)]
    visible = len(env["CUDA_VISIBLE_DEVICES"].split(","))
    asked = re.fullmatch(r"(?:[^:,]+:)?(\d+)", env.get("SLURM_GPUS_PER_TASK", ""))
    if asked:
        share = int(asked[1])
    else:
        share = max(1, int(env.get("SLURM_GPUS_ON_NODE", visible)) // processes)
    return [] if visible <= share else [int(index) * share + i for i in range(share)]


def _parse_address(address: str) -> dict[str, Any]:
    match = re.fullmatch(r"(\S+:\d+),(\d+),(\d+)", address)
    if not match or int(match[3]) >= int(match[2]):
        raise UserError(
            "--distributed takes the first host's ADDRESS:PORT, the number of hosts, and this "
            f"host's index from 0, such as 10.0.0.1:7000,4,0; not {address}."
        )
    return {
        "coordinator_address": match[1],
        "num_processes": int(match[2]),
        "process_id": int(match[3]),
        "cluster_detection_method": "deactivate",
    }
