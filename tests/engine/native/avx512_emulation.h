// Stands in for <immintrin.h>, so that the AVX-512 kernels run unchanged on a CPU that has only AVX2.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe lacks the streaming store. Like the real one, this faults on an address that is not aligned.
#undef _mm512_stream_si512
#define _mm512_stream_si512(to, v) \
  (reinterpret_cast<std::uintptr_t>(to) % 64 ? __builtin_trap() : _mm512_storeu_si512(to, v))
