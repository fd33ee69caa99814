#include "ops/recomputation.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/hash.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>

#include <deque>
#include <mutex>
#include <ranges>

#include "ops/backend.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// Time as autograd counts it: each thread numbers its nodes. A node's moment is its own number, and any other event's
// is the number of the next node.
struct Moment {
  uint64_t thread;
  uint64_t number;

  static Moment now() { return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()}; }
  bool operator==(const Moment&) const = default;
};

// The node that this thread is running in a backward pass.
std::optional<Moment> running_node() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(Moment{node->thread_id(), node->sequence_nr()}) : std::nullopt;
}

struct CallNote {
  Moment moment;
  uint64_t fingerprint;
  bool ours;
  bool in_function;  // In the forward() of an autograd.Function, as under a reentrant checkpoint.
};

struct SwitchNote {
  Moment moment;
  bool enabled;
  std::optional<Moment> running_node;
};

class History {
 public:
  // Never destroyed, because other threads may still be calling attention while the process exits.
  static History& get() {
    static History& history = *new History;
    return history;
  }

  void add(const CallNote& note) {
    if (!running_node()) has_seen_forward_pass_ = true;
    add_to(calls_, note);
  }
  void add(const SwitchNote& note) { add_to(switches_, note); }
  void add_invariance(const SwitchNote& note) { add_to(invariance_, note); }

  bool was_batch_invariant(Moment node) {
    const std::lock_guard lock(mutex_);
    const SwitchNote* change = first_switch_since(invariance_, node);
    return change ? !change->enabled : switches.batch_invariant.load();
  }

  Precedent precedent(Moment node, std::optional<uint64_t> fingerprint) {
    const std::lock_guard lock(mutex_);
    const SwitchNote* change = first_switch_since(switches_, node);
    const CallNote* call = fingerprint ? find_call(node, *fingerprint, change) : nullptr;
    // Calls are noted from the first enable() on. If another thread made that one, only the lack of notes dates the
    // node.
    const bool predates_us =
        fingerprint && !has_seen_forward_pass_ && !switches_.empty() && switches_.front().moment.thread != node.thread;
    return {.enabled = change ? !change->enabled : is_enabled() && !predates_us,
            .ours = call ? std::optional(call->ours) : std::nullopt};
  }

 private:
  // A call whose note has gone still follows the switch as it was when its node was made.
  static constexpr size_t kCapacity = 1 << 14;

  // A forked child must not inherit the lock from a thread that it lacks.
  History() {
    pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); }, [] { mutex_.unlock(); });
  }

  template <class Note>
  void add_to(std::deque<Note>& notes, const Note& note) {
    const std::lock_guard lock(mutex_);
    if (notes.size() == kCapacity) notes.pop_front();
    notes.push_back(note);
  }

  // Null if the recomputation has itself set the switch, which then stands as it did in the forward pass.
  static const SwitchNote* first_switch_since(const std::deque<SwitchNote>& notes, Moment node) {
    if (notes.empty() || notes.back().running_node == node) return nullptr;
    const SwitchNote* first = nullptr;
    for (const SwitchNote& note : std::views::reverse(notes)) {
      if (note.moment.thread != node.thread) continue;
      if (note.moment.number <= node.number) break;
      first = &note;
    }
    return first;
  }

  // A program that reseeds repeats its fingerprints, so time has to choose among them. The node of a reentrant
  // checkpoint is made just before its calls. Any other checkpoint is recomputed for a node that follows them.
  const CallNote* find_call(Moment node, uint64_t fingerprint, const SwitchNote* change) const {
    const CallNote* later = nullptr;
    const auto is_inside_node = [&] { return later && !(change && change->moment.number < later->moment.number); };
    for (const CallNote& note : std::views::reverse(calls_)) {
      if (note.moment.thread != node.thread) continue;
      const bool precedes_node = note.moment.number <= node.number;
      if (precedes_node && is_inside_node()) break;
      if (note.fingerprint != fingerprint) continue;
      if (precedes_node) return &note;
      if (note.in_function) later = &note;
    }
    return later;
  }

  static inline std::mutex mutex_;
  std::atomic<bool> has_seen_forward_pass_ = false;
  std::deque<CallNote> calls_;
  std::deque<SwitchNote> switches_;
  std::deque<SwitchNote> invariance_;
};

}  // namespace

NotedCall::NotedCall(const at::Tensor& query, const at::Tensor& key, bool draws) {
  if (!draws || is_tracing() || c10::InferenceMode::is_enabled()) return;
  const std::optional<uint64_t> state = OnDevice(query.device())->generator_fingerprint();
  const auto elements = [](const at::Tensor& t) { return t.sym_numel().maybe_as_int().value_or(0); };
  if (state) fingerprint_ = c10::hash_combine(*state, c10::get_hash(elements(query), elements(key)));
}

Precedent NotedCall::precedent() const {
  const std::optional<Moment> node = running_node();
  return node ? History::get().precedent(*node, fingerprint_) : Precedent{is_enabled()};
}

void NotedCall::note(bool ours, bool has_node) const {
  if (!fingerprint_) return;
  Moment moment = Moment::now();
  if (has_node && moment.number > 0) --moment.number;
  // Function.apply() switches forward mode off, which torch.no_grad() does not.
  const bool in_function = !c10::AutogradState::get_tls_state().get_fw_grad_mode();
  History::get().add(CallNote{moment, *fingerprint_, ours, in_function});
}

void note_switch(bool enabled) { History::get().add(SwitchNote{Moment::now(), enabled, running_node()}); }
void note_invariance(bool on) { History::get().add_invariance({Moment::now(), on, running_node()}); }

bool is_batch_invariant() {
  const std::optional<Moment> node = running_node();
  return node ? History::get().was_batch_invariant(*node) : switches.batch_invariant.load(std::memory_order_relaxed);
}

}  // namespace sdpa_memeff::ops
