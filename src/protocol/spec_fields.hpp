// The one list of a spec's fields. Its JSON, its flags and every comparison of two specs are made from it.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "dspark/spec.hpp"

namespace dspark::protocol {

/// How a client's value must relate to the worker's.
enum class Agreement {
  equal,
  at_most,
  /// `at_most` if the worker accepts a smaller window, and else `equal`.
  window
};

template <typename Owner, typename T>
struct Field {
  static constexpr bool kInGeometry = std::is_same_v<Owner, Geometry>;

  const char* name;
  T Owner::*member;
  std::optional<T> PartialSpec::*given;
  Agreement agreement;
  const char* meaning;

  /// `spec` is a Spec, const or not.
  template <typename AnySpec>
  [[nodiscard]] auto& in(AnySpec& spec) const {
    if constexpr (kInGeometry) {
      return spec.geometry.*member;
    } else {
      return spec.*member;
    }
  }
};

template <typename Visit>
void for_each_field(Visit visit) {
  constexpr Agreement equal = Agreement::equal, at_most = Agreement::at_most;
  using Given = PartialSpec;
  const auto field = [&]<typename Owner, typename T>(const char* name, T Owner::*member, std::optional<T> Given::*given,
                                                     Agreement agreement, const char* meaning) {
    visit(Field<Owner, T>{name, member, given, agreement, meaning});
  };
  field("hidden", &Geometry::hidden, &Given::hidden, equal, "The target's hidden size");
  field("taps", &Geometry::taps, &Given::taps, equal, "The target's layers that make a row, or none");
  field("window", &Geometry::window, &Given::window, Agreement::window, "Positions that the drafter sees");
  field("num_spec", &Geometry::num_spec, &Given::num_spec, equal, "Drafts per request and round");
  field("vocab_size", &Geometry::vocab_size, &Given::vocab_size, equal, "Tokens in the vocabulary");
  field("noise_token", &Geometry::noise_token, &Given::noise_token, equal, "The drafter's mask token");
  field("max_slots", &Geometry::max_slots, &Given::max_slots, at_most, "Requests at once, up to 256");
  field("max_rows", &Geometry::max_rows, &Given::max_rows, at_most, "Rows in one step");
  field("reads_tokens", &Geometry::reads_tokens, &Given::reads_tokens, equal, "Each row comes with its token id");
  field("max_model_len", &Spec::max_model_len, &Given::max_model_len, at_most, "The highest position");
  field("identity", &Spec::identity, &Given::identity, equal, "The drafter's identity: 64 hex digits");
  field("markov_identity", &Spec::markov_identity, &Given::markov_identity, equal, "The Markov head's identity");
}

/// A field's value as a person would write it.
std::string to_text(bool flag);
std::string to_text(std::uint32_t number);
std::string to_text(const std::vector<std::int32_t>& taps);
std::string to_text(const Identity& identity);

/// The names of the fields that were given.
std::vector<std::string> given_names(const PartialSpec& given);

/// `base` with every given field put in.
Spec overlay(const PartialSpec& given, Spec base = {});

/// A drafter's own spec under the operator's identities and position limit. Throws ConfigError if a given field
/// contradicts its geometry or exceeds its position limit.
Spec reconcile(const PartialSpec& given, const Spec& declared);

}  // namespace dspark::protocol
