#pragma once

// For functions that files built with wide instruction sets also call. Internal linkage stops the
// linker from giving a wide copy to baseline code.
#ifdef __CUDACC__
#define SLANTILE_LOCAL static __host__ __device__ __forceinline__
#else
#define SLANTILE_LOCAL [[gnu::always_inline]] static inline
#endif

#define SLANTILE_UNROLL _Pragma("GCC unroll 32")
#define SLANTILE_NO_UNROLL _Pragma("GCC unroll 1")
