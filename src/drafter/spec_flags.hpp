#pragma once

#include <optional>

#include "dspark/spec.hpp"

namespace dspark {

/// The parts of a spec that the operator gave. A checkpoint supplies the rest, so "not given" must stay visible.
struct SpecFlags {
  std::optional<std::uint32_t> hidden;
  std::optional<std::vector<std::int32_t>> taps;
  std::optional<std::uint32_t> window;
  std::optional<std::uint32_t> num_spec;
  std::optional<std::uint32_t> vocab_size;
  std::optional<std::uint32_t> noise_token;
  std::optional<std::uint32_t> max_slots;
  std::optional<std::uint32_t> max_rows;
  std::optional<std::uint32_t> max_model_len;
  std::optional<Identity> identity;
  std::optional<Identity> markov_identity;

  /// The names of those that were given.
  [[nodiscard]] std::vector<std::string> given() const;

  /// `base` with every given flag put in.
  [[nodiscard]] Spec over(Spec base) const;

  /// A drafter's own spec under the operator's identities and position limit. Throws ConfigError if a flag
  /// contradicts its geometry or exceeds its position limit.
  [[nodiscard]] Spec reconcile(const Spec& declared) const;
};

}  // namespace dspark
