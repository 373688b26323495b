// What this process may use of the machine. Both functions throw std::invalid_argument for a setting that is wrong.
#pragma once

#include "simd/kernels.h"

namespace restride {

// The kernels that RESTRIDE_KERNEL names, or else the fastest that this CPU runs.
const Kernels& chosen_kernels();

// RESTRIDE_THREADS, or else the CPUs that the calling thread's affinity and the cgroup's quota allow.
int thread_count();

// The CPUs that the quotas of a process's cgroup and its ancestors are worth, rounded up; 0 if there is no quota.
// `membership` is a file like /proc/self/cgroup, and `root` a folder like /sys/fs/cgroup.
int cgroup_cpus(const char* membership, const char* root);

}  // namespace restride
