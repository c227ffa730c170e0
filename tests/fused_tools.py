"""Run the CUDA build without a GPU: its source goes through the host's C++ compiler."""

import contextlib
import ctypes
import subprocess
import types

import numpy as np

_DEVICE = """
#include <cstring>
#include <math.h>
#define __global__
#define __device__ static
#define __constant__ static const
#define __launch_bounds__(threads, blocks)
static double __dmul_rn(double a, double b) { return a * b; }
static float __fmul_rn(float a, float b) { return a * b; }
static struct { long long x; } blockIdx, threadIdx;
static double __longlong_as_double(long long bits) {
  double value;
  std::memcpy(&value, &bits, 8);
  return value;
}
"""
_LAUNCH = """
extern "C" void launch(long long blocks, long long threads,
                       real* inputs, real* shared, real* outputs, real* status, long long count) {
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
      solve(inputs, shared, outputs, status, count);
}
"""


def cupy_on_the_host(folder):
    """A stand-in for CuPy: NumPy, and a `RawKernel` that runs its threads one after another."""

    class RawKernel:
        def __init__(self, source, name):
            self.source = source

        def compile(self):
            library = folder / f"{len(list(folder.iterdir()))}.so"
            command = ["g++", "-O0", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=_DEVICE + self.source + _LAUNCH, text=True, check=True)
            self.launch = ctypes.CDLL(str(library)).launch

        def __call__(self, grid, block, arguments):
            *arrays, count = arguments
            pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
            sizes = map(ctypes.c_longlong, (*grid, *block))
            self.launch(*sizes, *pointers, ctypes.c_longlong(count))

    class OnDevice(np.ndarray):
        device = contextlib.nullcontext()

    stream = types.SimpleNamespace(synchronize=lambda: None)
    module = types.ModuleType("cupy")
    module.__getattr__ = lambda name: getattr(np, name)
    module.RawKernel, module.asnumpy = RawKernel, np.asarray
    module.from_dlpack = lambda array: np.from_dlpack(array).view(OnDevice)
    module.cuda = types.SimpleNamespace(get_current_stream=lambda: stream)
    return module
