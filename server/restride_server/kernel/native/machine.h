// What this process may use of the machine. A function here throws std::invalid_argument for a setting that is wrong.
#pragma once

#include "simd/codec_kernels.h"
#include "simd/kernels.h"
#include "simd/line_kernels.h"

namespace restride {

// A smaller result may well stay in the last cache, with its source.
constexpr Index kNonTemporalBytes = 12 << 20;
// A smaller one may stay in the second. A kernel that keeps up with the memory gains nothing from the last cache.
constexpr Index kNonTemporalLineBytes = 1 << 20;

// A smaller job is taken to lie in a cache, from which the processor's own prefetch is the faster.
constexpr Index kColdBytes = 4 << 20;

enum class NonTemporal { kAuto, kAlways, kNever };

// What a copy is compiled for.
struct Machine {
  const Kernels& kernels;           // Those that RESTRIDE_KERNEL names, or else the fastest that this CPU runs.
  const LineKernels* line_kernels;  // Null on the portable path.
  const CodecKernels& codec_kernels;
  NonTemporal nontemporal;    // RESTRIDE_STREAM.
  bool has_slow_nontemporal;  // One core writes long runs faster with ordinary stores than with non-temporal ones.
  Index level_2_bytes;        // Of one core's second-level cache.

  // Whether a result of this size may get non-temporal stores, from a kernel that gains from `least_bytes` on.
  bool may_bypass_cache(Index bytes, Index least_bytes) const {
    return nontemporal == NonTemporal::kAlways || (nontemporal == NonTemporal::kAuto && bytes >= least_bytes);
  }
  // Whether a copy is better off with ordinary stores at any size, provided that its runs are long.
  bool prefers_cached_runs() const { return has_slow_nontemporal && nontemporal == NonTemporal::kAuto; }
};

Machine this_machine();

// RESTRIDE_THREADS, or else the CPUs that the calling thread's affinity and the cgroup's quota allow.
int thread_count();

// The CPUs that the quotas of a process's cgroup and its ancestors are worth, rounded up; 0 if there is no quota.
// `membership` is a file like /proc/self/cgroup, and `root` a folder like /sys/fs/cgroup.
int cgroup_cpus(const char* membership, const char* root);

}  // namespace restride
