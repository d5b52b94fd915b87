#pragma once

#include "cli/flags.hpp"
#include "drafter/child/child_drafter.hpp"
#include "drafter/native/native_drafter.hpp"

namespace dspark::cli {

/// --drafter, and the flags that belong to one kind of drafter.
class DrafterChoice {
 public:
  struct Loaded {
    std::unique_ptr<Drafter> drafter;
    /// Null for a drafter in this process.
    child::Supervisor* supervisor = nullptr;
  };

  /// The folder or hub id in a value of --drafter, if its kind reads a checkpoint.
  static std::optional<std::string> checkpoint_in(std::string_view choice);

  void declare(Flags& flags);
  /// Throws ConfigError for what can be told without loading the model. Gives the spec, less its identity, if known.
  [[nodiscard]] std::optional<Spec> check(bool reload_beside) const;
  /// The given fields, with the most permissive value for each other one. If this is invalid, so is any drafter's spec.
  [[nodiscard]] Spec most_lenient_spec() const;
  /// After `check`. Throws ConfigError. A child takes its step timeout and spin from `supervision`.
  [[nodiscard]] Loaded load(child::ChildOptions supervision) const;

 private:
  struct Kind;
  /// The first is the default.
  static std::span<const Kind> kinds();
  static std::string forms();

  /// Throws ConfigError if the choice is of no kind.
  [[nodiscard]] const Kind& kind() const;
  [[nodiscard]] std::string_view source() const { return split_once(choice_, ':').second; }
  [[nodiscard]] checkpoint::Source files() const;
  void check_child(const Kind& chosen) const;
  void refuse_flags_of_other_kinds(const Kind& chosen, bool reload_beside) const;
  [[nodiscard]] std::vector<std::string> child_command() const;

  std::string choice_;
  std::vector<std::string> factory_options_;
  std::string target_;
  PartialSpec spec_;
  std::string python_;
  std::string device_;
  std::string dtype_;
  unsigned threads_ = 0;
  WeightFormat weights_ = WeightFormat::bf16;
  std::string instruction_set_;
  Duration load_timeout_ = child::ChildOptions{}.load_timeout;
  Duration idle_unload_{};
};

}  // namespace dspark::cli
