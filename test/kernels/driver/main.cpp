// kernel_check: runs the CUDA back end on a list of cases, in the emulator or on a GPU, without torch.
#include <fstream>
#include <iostream>

#include "driver/verdict.h"

namespace sdpa_memeff::check {
namespace {

constexpr const char* kUsage = R"(usage: kernel_check [--list] [--launched] [FILE | -]... [KEY=VALUE]...

Runs each line of the files, with the command line's values over the line's own, or with no file the command line
alone. Prints each result's relative rms error against float64, and the share of its limit that it used. Exits with 1
if a case failed, and with 2 if one could not be read. --list prints the cases instead. In the emulator,
--launched ends with the addresses of the kernels that ran.

)";

std::vector<std::string> read_lines(const std::string& path) {
  std::ifstream file(path == "-" ? "/dev/stdin" : path);
  if (!file) throw std::invalid_argument("cannot read " + path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    line = line.substr(0, line.find('#'));
    if (line.find_first_not_of(' ') != std::string::npos) lines.push_back(line);
  }
  return lines;
}

Verdict judge(const Case& c, Call& call) {
#ifndef SDPA_EMULATED
  if (c.timed) return measure(c, call);
#endif
  if (c.timed) throw std::runtime_error("time=1 needs a GPU");
  return c.operation == "attention" ? verify(c, call) : verify_utility(c, call);
}

// Each as NAME:ROW.
std::string kernels_in(const std::string& plans) {
  constexpr std::string_view kName = "\"kernel\": \"", kRow = "\", \"variant\": ";
  std::string names;
  for (size_t at = plans.find(kName); at != std::string::npos; at = plans.find(kName, at)) {
    at += kName.size();
    const size_t end = plans.find(kRow, at);
    names += " " + plans.substr(at, end - at) + ":" + std::to_string(std::stoi(plans.substr(end + kRow.size())));
  }
  return names;
}

// The case is printed first, so that a crash or a hang has a name.
bool run(const Case& c) {
  std::cout << c.text << " |" << std::flush;
  Verdict verdict;
  try {
    Call call(c);
    std::cout << kernels_in(call.describe()) << " |" << std::flush;
    verdict = judge(c, call);
  } catch (const std::exception& error) {
    verdict.faults = std::string("\n  ") + error.what();
  }
  std::cout << verdict.figures << (verdict.faults.empty() ? " | ok" : " | FAIL") << verdict.faults << std::endl;
  return verdict.faults.empty();
}

int main(const std::vector<std::string>& arguments) {
  std::vector<std::string> lines;
  std::string overrides;
  bool has_files = false, list = false;
  [[maybe_unused]] bool launched = false;
  for (const std::string& argument : arguments) {
    if (argument == "--help" || argument == "-h") return std::cout << kUsage << kCaseHelp, 0;
    if (argument == "--list") {
      list = true;
    } else if (argument == "--launched") {
      launched = true;
    } else if (argument.find('=') != std::string::npos) {
      overrides += " " + argument;
    } else {
      has_files = true;
      for (const std::string& line : read_lines(argument)) lines.push_back(line);
    }
  }
  if (!has_files) lines.emplace_back();
  std::vector<Case> cases;
  for (const std::string& line : lines) {
    for (const Case& c : parse_cases(line + overrides)) cases.push_back(c);
  }
  if (list) {
    for (const Case& c : cases) std::cout << c.text << "\n";
    return 0;
  }
  int passed = 0;
  for (const Case& c : cases) passed += run(c);
#ifdef SDPA_EMULATED
  if (launched) emulator::print_launched_kernels();
#endif
  std::cout << passed << " passed, " << cases.size() - passed << " failed\n";
  return passed < std::ssize(cases);
}

}  // namespace
}  // namespace sdpa_memeff::check

int main(int count, char** arguments) {
  try {
    return sdpa_memeff::check::main({arguments + 1, arguments + count});
  } catch (const std::invalid_argument& error) {
    std::cerr << "kernel_check: " << error.what() << "\n";
    return 2;
  }
}
