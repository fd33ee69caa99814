// A stack of its own, and a switch between stacks that makes no system call.
#pragma once

#include <cstddef>

namespace sdpa_memeff::emulator {

class Fiber {
 public:
  Fiber() = default;  // Stands for the caller's own stack until start() is called.
  Fiber(const Fiber&) = delete;
  ~Fiber();

  // The next switch to this fiber calls `entry`, which must not return.
  void start(void (*entry)());

  // Leaves this fiber, which is the one running, until something switches back.
  void switch_to(Fiber& next);

 private:
  static void begin();
  void finish_switch();

  void (*entry_)() = nullptr;
  char* own_stack_ = nullptr;
  void* stack_pointer_ = nullptr;
  const void* stack_bottom_ = nullptr;  // For AddressSanitizer.
  size_t stack_size_ = 0;
};

}  // namespace sdpa_memeff::emulator
