#include "slantile/runtime.hpp"

#include "cpu/dispatch.hpp"
#include "runtime/cpu_info.hpp"
#include "runtime/threads.hpp"
#include "slantile/cuda.hpp"
#include "tune/plan_cache.hpp"

namespace slantile {

Info info() {
  const cpu::CpuInfo& machine = cpu::cpu_info();
  return {.version = SLANTILE_VERSION,
          .cpu = machine.name,
          .isa = std::string(cpu::active_isa().name),
          .isas = cpu::runnable_isas(),
          .threads = cpu::thread_count(),
          .cuda = cuda::is_built(),
          .l1_bytes = machine.l1_bytes,
          .l2_bytes = machine.l2_bytes,
          .l3_bytes = machine.l3_bytes,
          .cache_dir = tuning::cache_dir()};
}

void set_num_threads(int64_t count) { cpu::set_thread_count(count); }
int64_t get_num_threads() { return cpu::thread_count(); }
void set_isa(std::string_view name) { cpu::cap_isa(name); }

}  // namespace slantile
