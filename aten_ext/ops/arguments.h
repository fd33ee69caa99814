// An op's boxed arguments by name, and the structs of call.h to and from them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

#include "ops/call.h"

namespace sdpa_memeff::ops {

inline const at::Tensor& tensor_of(const c10::IValue& value) { return value.isNone() ? kUndefined : value.toTensor(); }

inline c10::OperatorHandle find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

template <auto kBoxedKernel>
void implement(torch::Library& library, const char* name, std::initializer_list<c10::DispatchKey> keys) {
  for (const c10::DispatchKey key : keys) {
    library.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<kBoxedKernel>()));
  }
}

// Valid until the stack changes.
class Arguments : public std::span<c10::IValue> {
 public:
  Arguments(const c10::OperatorHandle& op, c10::Stack& stack)
      : span(stack.end() - std::ssize(op.schema().arguments()), stack.end()), declared_(op.schema().arguments()) {}

  bool has(std::string_view name) const { return place(name) < size(); }

  c10::IValue& operator[](std::string_view name) const {
    const size_t found = place(name);
    TORCH_INTERNAL_ASSERT(found < size(), "sdpa_memeff: an op has no argument named ", name);
    return data()[found];
  }
  const at::Tensor& tensor(std::string_view name) const { return tensor_of((*this)[name]); }

  template <class Predicate>
  bool any_tensor(Predicate predicate) const {
    return std::any_of(begin(), end(), [&](const c10::IValue& argument) {
      return argument.isTensor() && argument.toTensor().defined() && predicate(argument.toTensor());
    });
  }
  bool want_tangent() const { return any_tensor(has_tangent); }
  bool want_gradient() const { return any_tensor(needs_gradient); }
  bool want_any_derivative() const { return want_gradient() || want_tangent(); }

 private:
  size_t place(std::string_view name) const {
    return std::ranges::find(declared_, name, &c10::Argument::name) - declared_.begin();
  }

  const std::vector<c10::Argument>& declared_;
};

template <class Struct, class Visit>
void for_each_field(Visit visit) {
  std::apply([&](const auto&... field) { (visit(field), ...); }, Struct::kFields);
}

// The part of a schema that declares the struct's arguments.
template <class Struct>
std::string declare() {
  std::string text;
  for_each_field<Struct>([&](const auto& field) { text += c10::str(text.empty() ? "" : ", ", field.declaration); });
  return text;
}

// Reads the struct's arguments, from its first on.
template <class Struct>
Struct unbox(const c10::IValue& first) {
  Struct result;
  const c10::IValue* next = &first;
  for_each_field<Struct>([&]<class Value>(const Field<Struct, Value>& field) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      result.*field.member = tensor_of(*next++);
    } else {
      result.*field.member = (next++)->to<Value>();
    }
  });
  return result;
}

inline Call unbox_call(const Arguments& arguments) { return unbox<Call>(arguments["query"]); }

template <class Struct>
void box(c10::Stack& stack, const Struct& from) {
  for_each_field<Struct>([&]<class Value>(const Field<Struct, Value>& field) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      stack.emplace_back(if_defined(from.*field.member));
    } else {
      stack.emplace_back(from.*field.member);
    }
  });
}

// Replaces an op's arguments by its results.
template <class... Results>
void give_results(const Arguments& arguments, c10::Stack& stack, Results&&... results) {
  torch::jit::drop(stack, arguments.size());
  torch::jit::push(stack, std::forward<Results>(results)...);
}

template <class Results>
void push_all(c10::Stack& stack, const Results& results) {
  stack.insert(stack.end(), results.begin(), results.end());
}

template <class Results = FourTensors>
Results pop_results(c10::Stack& stack) {
  Results results;
  std::ranges::transform(torch::jit::last(stack, results.size()), results.begin(), tensor_of);
  torch::jit::drop(stack, results.size());
  return results;
}

template <class Results = FourTensors>
Results call_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack) {
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
  return pop_results<Results>(stack);
}

}  // namespace sdpa_memeff::ops
