#pragma once

// For functions that files built with wide instruction sets also call. Internal linkage stops the
// linker from giving a wide copy to baseline code.
#define SLANTILE_LOCAL [[gnu::always_inline]] static inline

#define SLANTILE_UNROLL _Pragma("GCC unroll 32")
#define SLANTILE_NO_UNROLL _Pragma("GCC unroll 1")
