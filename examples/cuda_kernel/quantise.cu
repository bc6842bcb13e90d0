// FP8 quantisation of BF16 rows. Each warp takes one block of 128 values, four to a lane.
// It includes none of torch's headers, so it compiles in seconds.

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "warp.cuh"

constexpr int kBlock = 128, kThreads = 256;

struct alignas(8) Four {
  __nv_bfloat162 low, high;
};

__global__ void quantise(const __nv_bfloat16* x, __nv_fp8x4_e4m3* codes, float* scales, int64_t m,
                         int64_t blocks, int64_t pitch) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t warp = thread / kWarp, row = warp / blocks, block = warp % blocks;
  const int lane = threadIdx.x % kWarp;
  if (row >= m) return;  // The whole warp leaves together.

  const Four four = reinterpret_cast<const Four*>(x + row * pitch + block * kBlock)[lane];
  const float2 a = __bfloat1622float2(four.low), b = __bfloat1622float2(four.high);
  const float amax = warp_max(fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(b.x), fabsf(b.y))));
  const float scale = fmaxf(amax, 1e-10f) / 448.0f, inverse = 1.0f / scale;

  codes[thread] =
      __nv_fp8x4_e4m3(make_float4(a.x * inverse, a.y * inverse, b.x * inverse, b.y * inverse));
  if (lane == 0) scales[block * m + row] = scale;  // Column-major.
}

// Gives null, or CUDA's words for why the launch failed.
extern "C" const char* launch(const __nv_bfloat16* x, __nv_fp8x4_e4m3* codes, float* scales,
                              int64_t m, int64_t k, int64_t pitch, cudaStream_t stream) {
  const int64_t blocks = k / kBlock;
  const unsigned grid = (m * blocks * kWarp + kThreads - 1) / kThreads;
  quantise<<<grid, kThreads, 0, stream>>>(x, codes, scales, m, blocks, pitch);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
