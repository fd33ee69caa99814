// What can be done with a case.
#pragma once

#include <cstdio>

#include "driver/call.h"

namespace sdpa_memeff::check {

struct Verdict {
  std::string figures;
  std::string faults;  // A line for each.
};

Verdict verify(const Case& c, Call& call);
Verdict verify_utility(const Case& c, Call& call);
Verdict measure(const Case& c, Call& call);  // On a GPU only.

template <class... Values>
std::string format(const char* pattern, Values... values) {
  char text[256];
  std::snprintf(text, sizeof text, pattern, values...);
  return text;
}

}  // namespace sdpa_memeff::check
