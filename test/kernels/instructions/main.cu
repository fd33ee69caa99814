// instruction_check [--list | TEST...]: the tests of the wrappers in cuda/ptx. On a GPU they check the wrappers and
// our reading of the manual; in the emulator they check the twins.
#include <iostream>
#include <map>

#include "instructions/harness.cuh"

namespace sdpa_memeff::check {

static std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

bool add_test(const char* name, void (*test)()) { return tests().emplace(name, test).second; }

}  // namespace sdpa_memeff::check

int main(int count, char** arguments) {
  const auto& tests = sdpa_memeff::check::tests();
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names == std::vector<std::string>{"--list"}) {
    for (const auto& [name, test] : tests) std::cout << name << "\n";
    return 0;
  }
  if (names.empty()) {
    for (const auto& [name, test] : tests) names.push_back(name);
  }
  int failed = 0;
  for (const std::string& name : names) {
    std::cout << name << " |" << std::flush;
    try {
      if (!tests.contains(name)) throw std::invalid_argument("there is no such test");
      tests.at(name)();
      std::cout << " ok" << std::endl;
    } catch (const std::exception& error) {
      std::cout << " FAIL\n  " << error.what() << std::endl;
      ++failed;
    }
  }
  std::cout << names.size() - failed << " passed, " << failed << " failed\n";
  return failed > 0;
}
