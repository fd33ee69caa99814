// The words of a report: which function, and what each warp of a deadlocked block is waiting for.
#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>

#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

std::string describe(const Block& block, const Wait& wait) {
  switch (wait.kind) {
    case Wait::warp:
      return "wait for the rest of their warp";
    case Wait::named_barrier: {
      const NamedBarrier& barrier = block.named_barriers[wait.which];
      return format("wait at barrier %d, where %d of %d threads have arrived", wait.which, barrier.arrived,
                    barrier.expected ? barrier.expected : block.alive);
    }
    case Wait::mbarrier: {
      const MBarrierState& barrier = block.mbarriers.at(wait.which);
      return format(
          "wait for phase %u of the mbarrier at shared offset %u, which lacks %d of %d arrivals and %ld bytes",
          barrier.phase, wait.which - SharedMemory::kBase, barrier.missing_arrivals, barrier.arrivals,
          barrier.missing_bytes);
    }
    case Wait::wgmma:
      return "wait for a wgmma that the rest of their warpgroup has not issued";
    case Wait::registers:
      return format("wait for %d registers each, but the block has only %d to spare", wait.value,
                    block.spare_registers);
    case Wait::global_flag:
      return format("wait for a global flag to reach %d", wait.value);
    default:
      return "have exited";
  }
}

}  // namespace

std::string format(const char* format_string, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format_string);
  vsnprintf(text, sizeof text, format_string, arguments);
  va_end(arguments);
  return text;
}

std::string function_at(const void* code) {
  Dl_info symbol;
  if (!dladdr(code, &symbol) || !symbol.dli_sname) return format("the function at %p (see addr2line -Cf)", code);
  char* readable = abi::__cxa_demangle(symbol.dli_sname, nullptr, nullptr, nullptr);
  const std::string name = readable ? readable : symbol.dli_sname;
  std::free(readable);
  return name;
}

std::string describe_waits(const Block& block) {
  std::string report;
  for (size_t first = 0, end; first < block.threads.size(); first = end) {
    const Wait& wait = block.threads[first].wait;
    for (end = first; end < block.threads.size() && block.threads[end].wait == wait;) ++end;
    report += format("\n  block %u, threads %zu-%zu (warps %zu-%zu) ", block.index, first, end - 1, first / 32,
                     (end - 1) / 32);
    report += describe(block, wait);
  }
  return report;
}

}  // namespace sdpa_memeff::emulator
