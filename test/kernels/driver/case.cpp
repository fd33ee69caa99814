#include "driver/case.h"

#include <algorithm>
#include <cfloat>
#include <sstream>
#include <stdexcept>

namespace sdpa_memeff::check {

const char* const kCaseHelp = R"(A case is a line of key=value, and d=64,128 stands for two cases. Defaults come first.

  dtype=f16|bf16|f32   b=1  h=1  kh=h  q=128  k=q  d=64  dv=d  scale=1/sqrt(d)
  layout=bhsd|bshd|padded        padded has NaN between rows and between heads
  shared_kv=|b|h|bh              the dimensions of K and V with stride 0
  latent=0|1                     V is the first channels of K
  causal=0|1  before=N  after=N  bottom_right=0|1
  packed=N+N..  packed_k=packed  key_counts=N+N..  spare=0 (rows after the last sequence)  lead=0 (before the first)
  page=N                         K and V lie in pages of so many rows, with key_counts or packed_k for lengths
  bad_page=B                     the last page of sample B is outside the cache
  ranges=documents|causal_documents|prefix|random  shared_ranges=0|1
  softcap=0  alibi=|h|bh  sinks=N (their mean)
  invariant=0|1  q_from=0        batch invariance; query i gets the numbers of query q_from + i
  digest=N                       prints a hash of sample 0's output and logsumexp for query N, counted from -q_from
  max_q=N  max_k=N               unverified longest lengths of packed sequences, which may be wrong
  mask=PATTERN  mask_shape=bqk  mask_order=dense|aligned|transposed|heads  mask_offset=0
  bits=0|1                       both passes get the mask as pack_mask leaves it
  bias=normal|zero  bias_shape=hqk  bias_order=aligned  bias_offset=0  bias_dtype=dtype
  bias_hides=PATTERN  bias_fill=-inf|min|NUMBER
    PATTERN is causal, window, padding, left_padding, prefix, documents, random, tiles, rows, all or nothing
  span=k/4                       the size of a window, a prefix, a document or a tile in a PATTERN
  unwritten=N                    K and V are NaN from N keys after the last one that any query sees
  dropout=0  captured=0|1        captured keeps the seed and offset on the device, as in a CUDA graph
  grads=qkv                      any of q, k, v, b (the bias), s (the sinks) and l (through the logsumexp), or none
  lse=1|0  lse_multiple=32       whether the logsumexp is saved, and its padding; packed_lse=0|1
  empty_lse=-inf|0               the logsumexp of a row that sees no key
  seed=0  magnitude=1 (of the scores)  shift=0 (of the scores)  v_scale=1  grad_scale=1
  skew=0                         scales the channels of Q by up to 2^+-N, and K's inversely
  family=auto|portable  deterministic=0|1  tf32=0|1
  tiles=0|1                      small calls run on the kernels meant for large ones
  kernel=NAME[:ROW]              forces a kernel where it can run, such as decode or hopper_forward:8
  sm=90|80|86|120                the emulated GPU; on a real one, the portable family within its shared memory
  multiprocessors=N              3 in the emulator
  schedule=0                     seeds the order of blocks and warps in the emulator
  repeat=1                       runs; results that are promised to repeat are compared (2 when deterministic)
  exact=0|1                      no margins around allocations, for a sanitizer
  op=attention|uniforms|copy|pack    fill_dropout_uniforms, copy_scores on the mask or the bias, or pack_mask
  time=0|1                       on a GPU: measure instead of checking
)";

namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

// Hands out each value once, so that what is left over is a misspelt key.
struct Reader {
  Pairs pairs;

  bool has(const std::string& key) const { return std::ranges::count(pairs, key, &Pairs::value_type::first); }

  std::string text(const std::string& key, const std::string& fallback = "") {
    const auto found = std::find_if(pairs.begin(), pairs.end(), [&](const auto& pair) { return pair.first == key; });
    if (found == pairs.end()) return fallback;
    const std::string value = found->second;
    pairs.erase(found);
    return value;
  }

  static double to_number(const std::string& key, const std::string& value) {
    char* end;
    const double number = std::strtod(value.c_str(), &end);
    if (*end) throw std::invalid_argument(key + "=" + value + " is not a number");
    return number;
  }

  double number(const std::string& key, double fallback = 0) {
    const std::string value = text(key);
    return value.empty() ? fallback : to_number(key, value);
  }

  std::vector<int> lengths(const std::string& key) {
    std::vector<int> values;
    for (const std::string& part : split(text(key), '+')) values.push_back(to_number(key, part));
    return values;
  }

  std::string choice(const std::string& key, const std::string& fallback, const std::string& choices) {
    const std::string value = text(key, fallback);
    if (value != fallback && (" " + choices + " ").find(" " + value + " ") == std::string::npos) {
      throw std::invalid_argument(key + "=" + value + " is not one of: " + choices);
    }
    return value;
  }

  DType dtype(const std::string& key, DType fallback) {
    const std::string name = choice(key, "", "f16 bf16 f32");
    return name.empty() ? fallback : name == "f16" ? DType::f16 : name == "bf16" ? DType::bf16 : DType::f32;
  }

  std::string pattern(const std::string& key) {
    return choice(key, "", "causal window padding left_padding prefix documents random tiles rows all nothing");
  }

  ScoreLayout layout(const std::string& name, const std::string& shape, const std::string& order) {
    return {text(name + "_shape", shape), choice(name + "_order", order, "dense aligned transposed heads"),
            static_cast<int>(number(name + "_offset"))};
  }
};

void read_sizes(Reader& read, Case& c) {
  c.dtype = read.dtype("dtype", DType::f16);
  c.packed_queries = read.lengths("packed");
  c.packed_keys = read.lengths("packed_k");
  c.key_counts = read.lengths("key_counts");
  c.spare_rows = read.number("spare");
  c.leading_rows = read.number("lead");
  c.page = read.number("page");
  c.bad_page = read.number("bad_page", -1);
  if (c.packed()) {
    if (c.packed_keys.empty()) c.packed_keys = c.packed_queries;
    c.batch = c.packed_queries.size();
    if (std::ssize(c.packed_keys) != c.batch || (!c.key_counts.empty() && std::ssize(c.key_counts) != c.batch)) {
      throw std::invalid_argument("packed, packed_k and key_counts must be equally long");
    }
    c.unverified = read.has("max_q") || read.has("max_k");
    c.queries = read.number("max_q", std::ranges::max(c.packed_queries));
    c.keys = read.number("max_k", std::ranges::max(c.packed_keys));
  } else {
    c.batch = read.number("b", c.key_counts.empty() ? 1 : c.key_counts.size());
    c.queries = read.number("q", 128);
    c.keys = read.number("k", c.key_counts.empty() ? c.queries : std::ranges::max(c.key_counts));
  }
  if (c.page) c.keys = round_up(c.keys, c.page);
  c.heads = read.number("h", 1);
  c.key_heads = read.number("kh", c.heads);
  c.head_dim = read.number("d", 64);
  c.value_dim = read.number("dv", c.head_dim);
  if (std::min({c.batch, c.heads, c.key_heads, c.queries, c.keys, c.head_dim, c.value_dim}) < 1 ||
      c.heads % c.key_heads || (c.head_dim | c.value_dim) * size_of(c.dtype) % 16) {
    throw std::invalid_argument("sizes must be positive, h a multiple of kh, and d and dv multiples of 16 bytes");
  }
  c.layout = read.choice("layout", "bhsd", "bhsd bshd padded");
  c.shared_keys = read.choice("shared_kv", "", "b h bh");
  c.latent = read.number("latent");
}

void read_scores(Reader& read, Case& c) {
  c.scale = read.number("scale", 1 / std::sqrt(c.head_dim));
  c.softcap = read.number("softcap");
  c.alibi = read.choice("alibi", "", "h bh");
  if (read.has("sinks")) c.sinks = read.number("sinks");
  c.ranges = read.choice("ranges", "", "documents causal_documents prefix random");
  c.shares_ranges = read.number("shared_ranges");
  c.batch_invariant = read.number("invariant");
  c.first_query = read.number("q_from");
  c.digest = read.number("digest", -1);
  c.band.before = read.number("before", Band::kUnbounded);
  c.band.after = read.number("after", read.number("causal") ? 0 : Band::kUnbounded);
  c.band.bottom_right = read.number("bottom_right");
  c.mask = read.pattern("mask");
  c.mask_layout = read.layout("mask", "bqk", "dense");
  c.mask_in_bits = read.number("bits");
  c.bias_hides = read.pattern("bias_hides");
  c.bias = read.choice("bias", c.bias_hides.empty() ? "" : "normal", "normal zero");
  c.bias_layout = read.layout("bias", "hqk", "aligned");
  c.bias_dtype = read.dtype("bias_dtype", c.dtype);
  const std::string fill = read.text("bias_fill", "-inf");
  const float lowest = c.bias_dtype == DType::f16 ? -65504.f : c.bias_dtype == DType::bf16 ? -0x1.fep127f : -FLT_MAX;
  c.bias_fill = fill == "min" ? lowest : Reader::to_number("bias_fill", fill);
  c.span = read.number("span", ceil_div(c.keys, 4));
  c.unwritten_after = read.number("unwritten", -1);
  c.dropout = read.number("dropout");
  c.captured = read.number("captured");
}

void read_run(Reader& read, Case& c) {
  c.operation = read.choice("op", "attention", "attention uniforms copy pack");
  c.saves_logsumexp = read.number("lse", 1);
  c.logsumexp_multiple = read.number("lse_multiple", 32);
  c.empty_logsumexp = read.number("empty_lse", -INFINITY);
  c.packs_logsumexp = read.number("packed_lse") && c.packed();
  c.gradients = read.text("grads", !c.saves_logsumexp || c.page ? "none" : c.sinks ? "qkvs" : "qkv");
  if (c.gradients == "none") c.gradients.clear();
  if (c.gradients.find_first_not_of(std::string("qkvl") + (c.bias.empty() ? "" : "b") + (c.sinks ? "s" : "")) !=
          std::string::npos ||
      (!c.saves_logsumexp && !c.gradients.empty())) {
    throw std::invalid_argument("grads takes q, k, v, l, b with a bias and s with sinks, and needs lse=1");
  }
  c.seed = read.number("seed");
  c.magnitude = read.number("magnitude", 1);
  c.shift = read.number("shift");
  c.value_scale = read.number("v_scale", 1);
  c.grad_scale = read.number("grad_scale", 1);
  c.skew = read.number("skew");
  c.portable = read.choice("family", "auto", "auto portable") == "portable";
  c.tiles = read.number("tiles");
  c.forced = plan::Forced::parse(read.text("kernel"));
  c.deterministic = read.number("deterministic");
  c.tf32 = read.number("tf32");
  c.compute_capability = std::stoi(read.choice("sm", "90", "80 86 90 120"));
  c.multiprocessors = read.number("multiprocessors");
  c.schedule = read.number("schedule");
  c.repeats = read.number("repeat", c.deterministic ? 2 : 1);
  c.exact = read.number("exact");
  c.timed = read.number("time");
}

Case make_case(const Pairs& pairs) {
  Case c{};
  for (const auto& [key, value] : pairs) c.text += (c.text.empty() ? "" : " ") + key + "=" + value;
  Reader read{pairs};
  try {
    read_sizes(read, c);
    read_scores(read, c);
    read_run(read, c);
    if (!read.pairs.empty()) throw std::invalid_argument(read.pairs[0].first + " is not a key here");
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(c.text + ": " + error.what());
  }
  return c;
}

}  // namespace

std::vector<Case> parse_cases(const std::string& line) {
  Pairs written;
  for (const std::string& word : split(line, ' ')) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos || equals + 1 == word.size()) throw std::invalid_argument(word + " has no value");
    std::erase_if(written, [&](const auto& pair) { return pair.first == word.substr(0, equals); });
    written.emplace_back(word.substr(0, equals), word.substr(equals + 1));
  }
  std::vector<Pairs> combinations(1);
  for (const auto& [key, values] : written) {
    std::vector<Pairs> longer;
    for (const Pairs& start : combinations) {
      for (const std::string& value : split(values, ',')) longer.emplace_back(start).emplace_back(key, value);
    }
    combinations = std::move(longer);
  }
  std::vector<Case> cases;
  for (const Pairs& pairs : combinations) cases.push_back(make_case(pairs));
  return cases;
}

}  // namespace sdpa_memeff::check
