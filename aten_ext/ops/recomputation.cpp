#include "ops/recomputation.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/hash.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>
#include <mutex>
#include <ranges>
#include <set>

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

// Compiled autograd runs a backward pass without saying which node it is at. This is the oldest that it may be.
std::optional<Moment> oldest_node_of_pass() {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!nodes || nodes->empty()) return std::nullopt;
  static thread_local int pass = -1;
  static thread_local Moment oldest;
  if (const int now = torch::autograd::get_current_graph_task_id(); std::exchange(pass, now) != now) {
    const auto* node = std::ranges::min(*nodes, {}, [](const auto* each) { return each->sequence_nr(); });
    oldest = {node->thread_id(), node->sequence_nr()};
  }
  return oldest;
}

struct CallNote {
  Moment moment;
  std::optional<uint64_t> fingerprint;
  bool enabled;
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
    if (!running_node() && has_been_enabled_) has_seen_forward_pass_ = true;
    add_to(calls_, note);
  }
  void add(const SwitchNote& note) {
    has_been_enabled_ = true;
    add_to(switches_, note);
  }
  void add_invariance(const SwitchNote& note) { add_to(invariance_, note); }

  bool was_batch_invariant(Moment node) {
    const std::lock_guard lock(mutex_);
    const SwitchNote* change = first_switch_since(invariance_, node);
    return change ? !change->enabled : switches.batch_invariant.load();
  }

  Precedent precedent(Moment node, bool draws, std::optional<uint64_t> fingerprint, Question question) {
    const std::lock_guard lock(mutex_);
    const SwitchNote* change = first_switch_since(switches_, node);
    const CallNote* call = fingerprint ? find_call(node, fingerprint, change) : nullptr;
    // A graph with a mask object leaves no note, so one from before the node may be that of an earlier, reseeded step.
    if (call && question == Question::structure && call->moment.number <= node.number) call = nullptr;
    const bool unless_changed = draws ? switch_that_calls_saw(node) : is_enabled();
    return {.enabled = change ? !change->enabled : unless_changed,
            .ours = call && call->fingerprint ? std::optional(call->ours) : std::nullopt};
  }

  // For a call with dropout at any node from `oldest` on. The notes that may be its own have to agree.
  Precedent precedent_since(Moment oldest, std::optional<uint64_t> fingerprint) {
    const std::lock_guard lock(mutex_);
    std::set<std::pair<bool, bool>> of_the_fingerprint;
    std::set<bool> of_any_call;
    for (const CallNote& note : std::views::reverse(calls_)) {
      if (note.moment.thread == oldest.thread && note.moment.number < oldest.number) break;
      if (fingerprint && note.fingerprint == fingerprint) of_the_fingerprint.emplace(note.enabled, note.ours);
      of_any_call.insert(note.enabled);
    }
    if (of_the_fingerprint.size() == 1) return std::make_from_tuple<Precedent>(*of_the_fingerprint.begin());
    TORCH_CHECK(of_any_call.size() <= 1,
                "sdpa_memeff: the backend was switched on or off between forward passes with dropout, and under "
                "compiled autograd their recomputations cannot be told apart. Run each backward pass before switching");
    if (!of_any_call.empty()) return {*of_any_call.begin()};
    const SwitchNote* change = first_switch_since(switches_, oldest);
    return {change ? !change->enabled : is_enabled()};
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

  // For a node whose own thread has not switched since. Another thread's switch cannot be dated against it.
  bool switch_that_calls_saw(Moment node) const {
    if (switches_.empty() || switches_.back().running_node == node) return is_enabled();
    const bool switched_elsewhere = switches_.back().moment.thread != node.thread;
    if (const CallNote* nearest = switched_elsewhere ? find_call(node, std::nullopt, nullptr) : nullptr) {
      return nearest->enabled;
    }
    // Calls are noted from the first enable() on, so the lack of notes dates the node.
    return is_enabled() && (has_seen_forward_pass_ || switches_.front().moment.thread == node.thread);
  }

  // A program that reseeds repeats its fingerprints, so time has to choose among them. The node of a reentrant
  // checkpoint is made just before its calls. Any other checkpoint is recomputed for a node that follows them.
  // Without a fingerprint any call will do, and a graph may have made any call.
  const CallNote* find_call(Moment node, std::optional<uint64_t> fingerprint, const SwitchNote* change) const {
    const CallNote* later = nullptr;
    const auto is_inside_node = [&] { return later && !(change && change->moment.number < later->moment.number); };
    for (const CallNote& note : std::views::reverse(calls_)) {
      if (note.moment.thread != node.thread) continue;
      const bool precedes_node = note.moment.number <= node.number;
      if (precedes_node && is_inside_node()) break;
      if (fingerprint && note.fingerprint && note.fingerprint != fingerprint) continue;
      if (precedes_node) return &note;
      if (note.in_function) later = &note;
    }
    return later;
  }

  static inline std::mutex mutex_;
  std::atomic<bool> has_been_enabled_ = false;
  std::atomic<bool> has_seen_forward_pass_ = false;
  std::deque<CallNote> calls_;
  std::deque<SwitchNote> switches_;
  std::deque<SwitchNote> invariance_;
};

}  // namespace

NotedCall::NotedCall(const at::Tensor& query, const at::Tensor& key, bool draws, Question question)
    : draws_(draws), question_(question) {
  if (!draws || is_tracing() || c10::InferenceMode::is_enabled()) return;
  const std::optional<uint64_t> state = OnDevice(query.device())->generator_fingerprint();
  const auto elements = [](const at::Tensor& t) { return t.sym_numel().maybe_as_int().value_or(0); };
  if (state) fingerprint_ = c10::hash_combine(*state, c10::get_hash(elements(query), elements(key), question));
}

Precedent NotedCall::precedent() const {
  if (const auto node = running_node()) return History::get().precedent(*node, draws_, fingerprint_, question_);
  const std::optional<Moment> oldest = draws_ ? oldest_node_of_pass() : std::nullopt;
  return oldest ? History::get().precedent_since(*oldest, fingerprint_) : Precedent{is_enabled()};
}

void NotedCall::note(bool enabled, bool ours, bool has_node) const {
  if (!draws_ || c10::InferenceMode::is_enabled()) return;
  Moment moment = Moment::now();
  if (has_node && moment.number > 0) --moment.number;
  // Function.apply() switches forward mode off, which torch.no_grad() does not.
  const bool in_function = !c10::AutogradState::get_tls_state().get_fw_grad_mode();
  History::get().add(CallNote{moment, fingerprint_, enabled, ours, in_function});
}

void note_switch(bool enabled) { History::get().add(SwitchNote{Moment::now(), enabled, running_node()}); }
void note_invariance(bool on) { History::get().add_invariance({Moment::now(), on, running_node()}); }

bool was_enabled() {
  const std::optional<Moment> node = running_node();
  return node ? History::get().precedent(*node, /*draws=*/false, std::nullopt, Question::backend).enabled
              : is_enabled();
}

bool is_batch_invariant() {
  const std::optional<Moment> node = running_node();
  return node ? History::get().was_batch_invariant(*node) : switches.batch_invariant.load(std::memory_order_relaxed);
}

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def("was_enabled() -> bool", &was_enabled);
  // The guard of a graph with dropout asks this before each run.
  library.def("switch_for_dropout() -> bool", [] {
    const NotedCall graph;
    const bool enabled = graph.precedent().enabled;
    graph.note(enabled, /*ours=*/enabled, /*has_node=*/false);
    return enabled;
  });
}

}  // namespace sdpa_memeff::ops
