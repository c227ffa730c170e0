"""Run by test_sharding.py, as one of `processes`: compare all devices with one."""

import re
import sys

import jax
import numpy as np

port, process, processes = map(int, sys.argv[1:])
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4 // processes)
if processes > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, processes, process, coordinator_bind_address=address)

import diffrax  # noqa: E402

import jaxuq as uq  # noqa: E402


def field(t, y, x):
    return x[0] - x[1] * y + x[2] * y**2


def assert_same(split, whole, rtol=1e-12):
    for shard in split.addressable_shards:
        np.testing.assert_allclose(shard.data, np.asarray(whole)[shard.index], rtol, 1e-12)


key, one = jax.random.key(0), jax.local_devices()[:1]
model = uq.ODEModel(field, 1, [0.5, 1])
# A few nodes blow up, and a few are stiff.
prior = uq.Product(uq.Box(0, 1), uq.LogBox(0.1, 1e4), uq.Box(0, 1.5))
split = uq.push_forward(model, prior, 2000, key=key, max_dropped=0.2)
whole = uq.push_forward(model, prior, 2000, key=key, max_dropped=0.2, devices=one)
assert [len(shard.data) for shard in split.u.addressable_shards] == [500] * (4 // processes)
assert 0 < float(split.dropped_mass) == float(whole.dropped_mass)
for name in ("x", "u", "weights", "ok"):
    assert_same(getattr(split, name), getattr(whole, name), 1e-9)

fits = [uq.fit_moments(e, [0.5, 0.4], lam=1e-2) for e in (split, whole)]
assert fits[0].weights.sharding.is_equivalent_to(split.weights.sharding, 1)
assert_same(fits[0].weights, fits[1].weights, 1e-5)
assert_same(fits[0].mean(), fits[1].mean(), 1e-6)

uneven = uq.push_forward(jax.numpy.sin, prior, 1001, key=key)
assert_same(uneven.u, np.sin(prior.nodes(key, 1001)), 1e-9)

if processes == 1:
    # The fit exchanges gradients and Hessians, and nothing with a row for each node.
    program = jax.jit(lambda e: uq.fit_moments(e, [0.5, 0.4], lam=1e-2).mean()).lower(split)
    exchanges = re.findall(
        r"= (.*) (?:all-gather|all-reduce|all-to-all)\(", program.compile().as_text()
    )
    assert exchanges and not any(re.search(r"\b(500|2000)\b", shape) for shape in exchanges)

    decay = uq.ODEModel(lambda t, y, x: -x * y, 1, 1, solver=diffrax.Tsit5())

    def mean(upper):
        box = uq.Box(0, upper)
        return uq.push_forward(decay, box, 1024, key=key, devices=jax.devices()).u.mean()

    np.testing.assert_allclose(jax.jit(jax.grad(mean))(1.0), 2 / np.e - 1, atol=1e-4)
print("all match")
