// Which of the builds in setup.py this CPU can run.
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#if defined(__x86_64__)
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

// Linux saves AMX's registers only for a process that has asked it to.
bool enable_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

}  // namespace

// Ask the portable build, which runs anywhere. A process must have asked about "amx" before it runs that build.
extern "C" __attribute__((visibility("default"))) int fastdecode_supports(const char* variant) {
  const auto is = [&](const char* name) { return !std::strcmp(variant, name); };
#if defined(__x86_64__)
  const Features first(0), second(1);  // older compilers have no names for the newer features
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && first.ecx >> 11 & 1, bf16 = vnni && second.eax >> 5 & 1;
  if (is("avx2")) return avx2;
  if (is("avxvnni")) return avx2 && second.eax >> 4 & 1;
  if (is("avx512")) return avx512;
  if (is("avx512vnni")) return vnni;
  if (is("avx512bf16")) return bf16;
  if (is("amx")) return bf16 && first.edx >> 22 & 1 && first.edx >> 24 & 1 && enable_amx();
#elif defined(__aarch64__)
  if (is("neon")) return 1;
#if defined(__linux__)
  if (is("neondot")) return getauxval(AT_HWCAP) >> 20 & 1;
#elif defined(__APPLE__)
  if (is("neondot")) return 1;
#endif
#endif
  return is("portable");
}
