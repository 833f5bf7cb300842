"""Ordinary JAX work. Small whole numbers keep it exact, whatever is autotuned. It knows nothing of vramp."""

import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def mix(state, weight):
    return jax.lax.fori_loop(0, 4, lambda _, x: jnp.matmul(x, weight, precision="highest") % 7, state)


@jax.jit
def spread(state):
    return jnp.tile(state.astype(jnp.int32), (16, 1)) + jnp.arange(16 * len(state))[:, None]


assert jax.default_backend() == "gpu"
numbers = np.random.default_rng(0)
state, weight = (jnp.asarray(numbers.integers(0, 7, (1024, 1024)).astype(np.float32)) for _ in range(2))
held, digests = [], []
for _ in range(10):
    state = mix(state, weight)
    held.append(spread(state))
    if len(held) > 5:
        digests.append(hashlib.sha256(np.asarray(held.pop(0)).tobytes()).hexdigest())
print(json.dumps(digests))
