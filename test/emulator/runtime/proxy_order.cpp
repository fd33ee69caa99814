#include "runtime/proxy_order.h"

#include <algorithm>

#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

uint32_t narrow_site(const void* site) { return reinterpret_cast<uintptr_t>(site); }
std::string name_of_site(uint32_t site) { return function_at(reinterpret_cast<const void*>(uintptr_t{site})); }

}  // namespace

ProxyOrder::ProxyOrder(int warps, uint32_t shared_bytes)
    : clocks_(warps), stores_(ceil_div(shared_bytes, 16u)), loads_(warps) {
  for (int warp = 0; warp < warps; ++warp) epoch(warp) = 1;
}

void ProxyOrder::load(int warp, uint32_t offset, uint32_t bytes, const void* site) {
  std::vector<Mark>& loads = loads_[warp];
  const uint32_t end = ceil_div(offset + bytes, 16u);
  if (loads.size() < end) loads.resize(end);
  std::fill(loads.begin() + offset / 16, loads.begin() + end, Mark{epoch(warp), narrow_site(site)});
}

void ProxyOrder::store(int warp, uint32_t offset, uint32_t bytes, const void* site) {
  const uint32_t end = ceil_div(offset + bytes, 16u);
  std::fill(stores_.begin() + offset / 16, stores_.begin() + end, Store{{epoch(warp), narrow_site(site)}, warp});
}

void ProxyOrder::fence(int warp) {
  for (Clock::Epochs& epochs : clocks_[warp].warps) epochs.stores_fenced = epochs.seen;
  clocks_[warp].warps[warp].loads_fenced = epoch(warp)++;
}

void ProxyOrder::arrive(int warp, Clock& barrier) {
  join(barrier, clocks_[warp]);
  ++epoch(warp);
}

void ProxyOrder::acquire(int warp, const Clock& barrier) { join(clocks_[warp], barrier); }

void ProxyOrder::join(Clock& to, const Clock& from) const {
  for (size_t warp = 0; warp < clocks_.size(); ++warp) {
    Clock::Epochs& known = to.warps[warp];
    known.seen = std::max(known.seen, from.warps[warp].seen);
    known.stores_fenced = std::max(known.stores_fenced, from.warps[warp].stores_fenced);
    known.loads_fenced = std::max(known.loads_fenced, from.warps[warp].loads_fenced);
  }
}

void ProxyOrder::check_store(int warp, uint32_t offset, const char* operation, const char* verb) const {
  const Store& store = stores_[offset / 16];
  if (store.epoch <= clocks_[warp].warps[store.warp].stores_fenced) return;
  fail("%s %s shared offset %u with no fence_async_shared() between it and warp %d's store in %s", operation, verb,
       offset, store.warp, name_of_site(store.site).c_str());
}

void ProxyOrder::check_async_read(int warp, uint32_t offset, const char* operation) const {
  check_store(warp, offset, operation, "reads");
}

void ProxyOrder::check_async_write(int warp, uint32_t offset, const char* operation) const {
  check_store(warp, offset, operation, "overwrites");
  for (int reader = 0; reader < std::ssize(loads_); ++reader) {
    if (offset / 16 >= loads_[reader].size()) continue;
    const Mark& load = loads_[reader][offset / 16];
    if (load.epoch <= clocks_[warp].warps[reader].loads_fenced) continue;
    fail("%s overwrites shared offset %u, which warp %d released with no fence_async_shared() after its load in %s",
         operation, offset, reader, name_of_site(load.site).c_str());
  }
}

}  // namespace sdpa_memeff::emulator
