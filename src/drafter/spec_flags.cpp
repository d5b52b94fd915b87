#include "drafter/spec_flags.hpp"

#include <fmt/format.h>

#include "dspark/error.hpp"

namespace dspark {
namespace {

template <typename T>
void require_same(std::string_view flag, const T& given, const T& actual) {
  if (given == actual) return;
  throw ConfigError(fmt::format("{0} {1} contradicts the drafter, which has {2}; leave {0} out", flag, given, actual));
}

std::string joined(const std::vector<std::int32_t>& taps) { return fmt::format("{}", fmt::join(taps, ",")); }

}  // namespace

std::vector<std::string> SpecFlags::given() const {
  std::vector<std::string> names;
  const auto note = [&](const char* name, const auto& flag) {
    if (flag) names.emplace_back(name);
  };
  note("hidden", hidden);
  note("taps", taps);
  note("window", window);
  note("num_spec", num_spec);
  note("vocab_size", vocab_size);
  note("noise_token", noise_token);
  note("max_slots", max_slots);
  note("max_rows", max_rows);
  note("max_model_len", max_model_len);
  note("identity", identity);
  note("markov_identity", markov_identity);
  return names;
}

Spec SpecFlags::over(Spec base) const {
  Geometry& geometry = base.geometry;
  geometry.hidden = hidden.value_or(geometry.hidden);
  geometry.taps = taps.value_or(geometry.taps);
  geometry.window = window.value_or(geometry.window);
  geometry.num_spec = num_spec.value_or(geometry.num_spec);
  geometry.vocab_size = vocab_size.value_or(geometry.vocab_size);
  geometry.noise_token = noise_token.value_or(geometry.noise_token);
  geometry.max_slots = max_slots.value_or(geometry.max_slots);
  geometry.max_rows = max_rows.value_or(geometry.max_rows);
  base.max_model_len = max_model_len.value_or(base.max_model_len);
  base.identity = identity.value_or(base.identity);
  base.markov_identity = markov_identity.value_or(base.markov_identity);
  return base;
}

Spec SpecFlags::reconcile(const Spec& declared) const {
  Spec spec = over(declared);
  const Geometry& given = spec.geometry;
  const Geometry& actual = declared.geometry;
  require_same("--hidden", given.hidden, actual.hidden);
  require_same("--taps", joined(given.taps), joined(actual.taps));
  require_same("--window", given.window, actual.window);
  require_same("--num-spec", given.num_spec, actual.num_spec);
  require_same("--vocab-size", given.vocab_size, actual.vocab_size);
  require_same("--noise-token", given.noise_token, actual.noise_token);
  require_same("--max-slots", given.max_slots, actual.max_slots);
  require_same("--max-rows", given.max_rows, actual.max_rows);
  if (spec.max_model_len > declared.max_model_len) {
    throw ConfigError(fmt::format("--max-model-len {} is above the drafter's limit; give at most {}",
                                  spec.max_model_len, declared.max_model_len));
  }
  return spec;
}

}  // namespace dspark
