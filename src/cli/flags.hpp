// A subcommand's flags as plain data, which the command line and the config file both fill in.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "base/text.hpp"
#include "dspark/error.hpp"

namespace dspark::cli {

struct Flag {
  enum class Kind { value, repeatable, toggle };

  /// "--name" or "--name,--alias". Without dashes it is a positional argument.
  std::string names;
  std::string value_name;
  /// Empty hides the flag.
  std::string help;
  /// Throws ConfigError with what it expected. A toggle gets "true" or "false".
  std::function<void(const std::string& value)> set;
  Kind kind = Kind::value;
  /// Unless there is a config file, which may stand in for it.
  bool required = false;
};

template <typename T>
T number_between(std::string_view text, T lowest, T highest) {
  const auto value = parse_number<T>(text);
  if (value && *value >= lowest && *value <= highest) return *value;
  throw ConfigError(fmt::format("give a number from {} to {}", lowest, highest));
}

/// The items between commas, without the spaces around them.
std::vector<std::string> split_list(std::string_view text);

/// "--max-rows" for the setting "max_rows", in either case.
std::string flag_for(std::string_view setting);

/// Each target must outlive the flags, and holds the default.
class Flags {
 public:
  Flag& add(Flag flag) { return all_.emplace_back(std::move(flag)); }

  Flag& text(std::string names, std::string value_name, std::string& target, const std::string& help);
  /// Given at least once, it replaces the default.
  void list(std::string names, std::string value_name, std::vector<std::string>& target, const std::string& help);
  void toggle(std::string names, bool& target, std::string help);

  template <typename T>
  void number(std::string names, T& target, const std::string& help, std::type_identity_t<T> lowest = 0,
              std::type_identity_t<T> highest = std::numeric_limits<T>::max()) {
    add({std::move(names), "N", with_default(help, fmt::format("{}", target)),
         [=, &target](const std::string& value) { target = number_between(value, lowest, highest); }});
  }

  template <typename T>
  void number(std::string names, std::optional<T>& target, std::string help, std::type_identity_t<T> lowest = 0,
              std::type_identity_t<T> highest = std::numeric_limits<T>::max()) {
    add({std::move(names), "N", std::move(help),
         [=, &target](const std::string& value) { target = number_between(value, lowest, highest); }});
  }

  /// The value is in `Unit`, may have a fraction, and is at most a day.
  template <typename Unit, typename Span>
  void duration(std::string names, Span& target, const std::string& help, double lowest = 0) {
    using Fractional = std::chrono::duration<double, typename Unit::period>;
    add({std::move(names), "N", with_default(help, fmt::format("{}", Fractional(target).count())),
         [lowest, &target](const std::string& value) {
           const double highest = Fractional(std::chrono::hours{24}).count();
           target = std::chrono::ceil<Span>(Fractional(number_between(value, lowest, highest)));
         }});
  }

  template <typename T>
  void choice(std::string names, T& target, std::map<std::string, T> choices, const std::string& help) {
    std::string listed;
    std::string current;
    for (const auto& [name, value] : choices) {
      listed += (listed.empty() ? "" : "|") + name;
      if (value == target) current = name;
    }
    add({std::move(names), listed, with_default(help, current),
         [listed, choices = std::move(choices), &target](const std::string& value) {
           if (!choices.contains(value)) throw ConfigError("give one of " + listed);
           target = choices.at(value);
         }});
  }

  /// By any of its names. Null if there is none.
  [[nodiscard]] const Flag* find(const std::string& name) const;
  [[nodiscard]] const std::vector<Flag>& all() const { return all_; }

 private:
  static std::string with_default(const std::string& help, const std::string& value);

  std::vector<Flag> all_;
};

}  // namespace dspark::cli
