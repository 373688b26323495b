#include "machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "axes.h"

namespace restride {
namespace {

constexpr long kMostThreads = 1024;

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Fastest first.
std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> runnable;
#ifdef RESTRIDE_X86_PATHS
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    runnable.push_back(&avx512_kernels);
  // These also use F16C, which every processor with AVX2 has, and which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2")) runnable.push_back(&avx2_kernels);
#endif
  runnable.push_back(&portable_kernels);
  return runnable;
}

const Kernels& choose_kernels() {
  const std::string wanted = setting("RESTRIDE_KERNEL");
#ifdef __aarch64__
  if (wanted == "neon") return portable_kernels;  // That is what they are compiled to.
#endif
  std::string names;
  for (const Kernels* kernels : runnable_kernels()) {
    if (wanted.empty() || wanted == kernels->name) return *kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw std::invalid_argument("RESTRIDE_KERNEL is '" + wanted + "', but this CPU runs only: " + names);
}

const LineKernels* line_kernels_beside([[maybe_unused]] const Kernels& kernels) {
#ifdef RESTRIDE_X86_PATHS
  if (&kernels == &avx512_kernels && __builtin_cpu_supports("avx512vbmi")) return &avx512_line_kernels;
  if (&kernels != &portable_kernels) return &avx2_line_kernels;
#endif
  return nullptr;
}

const CodecKernels& codec_kernels_beside([[maybe_unused]] const Kernels& kernels) {
#ifdef RESTRIDE_X86_PATHS
  if (&kernels != &portable_kernels) return &kernels == &avx512_kernels ? avx512_codec_kernels : avx2_codec_kernels;
#endif
  return portable_codec_kernels;
}

NonTemporal choose_nontemporal() {
  const std::string wanted = setting("RESTRIDE_STREAM");
  if (wanted.empty() || wanted == "auto") return NonTemporal::kAuto;
  if (wanted == "always") return NonTemporal::kAlways;
  if (wanted == "never") return NonTemporal::kNever;
  throw std::invalid_argument("RESTRIDE_STREAM is '" + wanted + "', but must be auto, always or never");
}

// On the Xeons of the Skylake family, a non-temporal store holds one of the core's ten fill buffers all the way to the
// memory. They are the ones with AVX-512 but without its byte permutes.
bool has_slow_nontemporal() {
#ifdef RESTRIDE_X86_PATHS
  return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512bw") && !__builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

Index level_2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE); reported > 0) return reported;
#endif
  return 512 << 10;
}

int configured_threads() {
  const std::string text = setting("RESTRIDE_THREADS");
  if (text.empty()) return 0;
  char* end = nullptr;
  const long count = std::strtol(text.c_str(), &end, 10);
  if (*end || count < 1 || count > kMostThreads) {
    throw std::invalid_argument("RESTRIDE_THREADS is '" + text + "', but must be a whole number from 1 to " +
                                std::to_string(kMostThreads));
  }
  return int(count);
}

int affinity_cpus() {
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1, int(std::thread::hardware_concurrency()));
}

// None, if the file cannot be read.
std::vector<std::string> lines_of(const std::string& path) {
  std::vector<std::string> lines;
  if (std::FILE* file = std::fopen(path.c_str(), "r")) {
    for (char line[4096]; std::fscanf(file, " %4095[^\n]", line) == 1;) lines.emplace_back(line);
    std::fclose(file);
  }
  return lines;
}

// Version 2 keeps the quota and the period in one file, and version 1 in two. No quota is "max" or -1.
int quota_cpus(const std::string& folder) {
  std::string text;
  for (const char* name : {"/cpu.max", "/cpu.cfs_quota_us", "/cpu.cfs_period_us"}) {
    for (const std::string& line : lines_of(folder + name)) text += line + " ";
  }
  long long quota = 0, period = 0;
  if (std::sscanf(text.c_str(), "%lld %lld", &quota, &period) != 2 || quota <= 0 || period <= 0) return 0;
  return int(std::min<Index>(divide_up(quota, period), kMostThreads));
}

// A static that a call initialises has a lock, which stays taken in a child that is forked meanwhile.
template <auto kFind>
Index found_once() {
  static std::atomic<Index> found{-1};
  if (found < 0) found = kFind();
  return found;
}

int own_quota_cpus() { return cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup"); }

}  // namespace

Machine this_machine() {
  const Kernels& kernels = choose_kernels();
  return {kernels,
          line_kernels_beside(kernels),
          codec_kernels_beside(kernels),
          choose_nontemporal(),
          has_slow_nontemporal(),
          found_once<level_2_bytes>()};
}

int thread_count() {
  if (const Index configured = found_once<configured_threads>()) return int(configured);
  const int quota = int(found_once<own_quota_cpus>());
  return quota ? std::min(quota, affinity_cpus()) : affinity_cpus();
}

int cgroup_cpus(const char* membership, const char* root) {
  int fewest = 0;
  for (const std::string& line : lines_of(membership)) {  // id:controllers:path
    const std::size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + std::string(controllers.empty() ? "" : "/cpu");
    // A container sees its own group at the mount's top, whatever the path says, and the walk ends there.
    for (std::string path = line.substr(second + 1);; path.erase(path.rfind('/'))) {
      const int cpus = quota_cpus(mount + path);
      if (cpus && (!fewest || cpus < fewest)) fewest = cpus;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return fewest;
}

}  // namespace restride
