#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "drafter/checkpoint/json.hpp"
#include "drafter/checkpoint/model.hpp"

namespace dspark::checkpoint {

/// One way to write a setting.
struct Spelling {
  // NOLINTNEXTLINE(google-explicit-constructor): most spellings are a bare key.
  Spelling(const char* name, Json (*to_usual)(const Json&) = nullptr) : key(name), convert(to_usual) {}

  const char* key;
  /// Gives what the first spelling would hold. It leaves a value of the wrong type as it is.
  Json (*convert)(const Json&);
};

struct Bounds {
  std::size_t lowest = 1;
  std::size_t highest = kMaxSize;
  std::optional<std::size_t> if_absent = std::nullopt;
};

/// A setting as it was found. Each refusal is a ConfigError that shows its key and its value.
struct Setting {
  std::string key;
  Json written;
  /// Null if it is absent.
  Json value;

  [[nodiscard]] bool given() const { return !value.is_null(); }
  [[nodiscard]] std::size_t integer(const Bounds& bounds = {}) const;
  /// It fits float32.
  [[nodiscard]] double positive(std::optional<double> if_absent = std::nullopt) const;
  [[nodiscard]] bool flag(bool if_absent = false) const;
  [[noreturn]] void refuse(std::string_view expected) const;
};

/// The objects of a config in which a setting may stand. It refers to them, and copies nothing.
class Keys {
 public:
  explicit Keys(std::vector<const Json*> places) : places_(std::move(places)) {}

  /// Looks for each spelling in each place. Null counts as absent. Throws ConfigError if two of them disagree.
  Setting operator()(std::initializer_list<Spelling> spellings) const;
  Setting operator()(const char* key) const { return (*this)({Spelling(key)}); }

  [[nodiscard]] const std::vector<const Json*>& places() const { return places_; }

 private:
  std::vector<const Json*> places_;
};

}  // namespace dspark::checkpoint
