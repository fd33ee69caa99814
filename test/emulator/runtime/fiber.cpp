#include "runtime/fiber.h"

#include <sys/mman.h>

#include <new>
#include <vector>

#ifndef __x86_64__
#error "The emulator's stack switch is written for x86-64."
#endif

// Pushes the callee-saved registers, stores the stack pointer, and pops another stack's.
extern "C" void sdpa_switch_stacks(void** save, void* restore);
asm(R"(
  .pushsection .text
  .type sdpa_switch_stacks, @function
sdpa_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

// Null unless the program is linked with AddressSanitizer.
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, size_t* size);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* begin, size_t size);

// Newer compilers turn this on. It moves locals to a second stack, which the switch below does not keep.
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0"; }

namespace sdpa_memeff::emulator {
namespace {

constexpr size_t kStackBytes = 256 * 1024;
constexpr size_t kGuardBytes = 4096;
constexpr int kSavedRegisters = 6;

std::vector<char*>& spare_stacks = *new std::vector<char*>;
Fiber* leaving;
Fiber* entering;

char* take_stack() {
  if (!spare_stacks.empty()) {
    char* stack = spare_stacks.back();
    spare_stacks.pop_back();
    return stack;
  }
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kGuardBytes, PROT_NONE);
  return static_cast<char*>(memory) + kGuardBytes;
}

}  // namespace

Fiber::~Fiber() {
  if (!own_stack_) return;
  // A fiber that a failure stopped still has the red zones of its frames.
  char* used = static_cast<char*>(stack_pointer_);
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(used, own_stack_ + kStackBytes - used);
  spare_stacks.push_back(own_stack_);
}

void Fiber::start(void (*entry)()) {
  entry_ = entry;
  stack_bottom_ = own_stack_ = take_stack();
  stack_size_ = kStackBytes;
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  static unsigned count;
  void** top = reinterpret_cast<void**>(own_stack_ + kStackBytes - ++count % 64 * 64);
  top[-1] = nullptr;  // Ends backtraces, and aligns the stack as a call would.
  top[-2] = reinterpret_cast<void*>(begin);
  for (int i = 0; i < kSavedRegisters; ++i) top[-3 - i] = nullptr;
  stack_pointer_ = top - 2 - kSavedRegisters;
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  entering = &next;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(nullptr, next.stack_bottom_, next.stack_size_);
  sdpa_switch_stacks(&stack_pointer_, next.stack_pointer_);
  finish_switch();
}

void Fiber::finish_switch() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &leaving->stack_bottom_, &leaving->stack_size_);
  }
}

void Fiber::begin() {
  entering->finish_switch();
  entering->entry_();
}

}  // namespace sdpa_memeff::emulator
