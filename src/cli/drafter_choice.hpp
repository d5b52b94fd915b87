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

  void declare(Flags& flags);
  /// Throws ConfigError for what can be told without loading the model. Gives the spec if that can, less its identity.
  [[nodiscard]] std::optional<Spec> check(bool reload_beside) const;
  /// The given fields, and for the others what suits them best. If this spec is invalid, so is any drafter's.
  [[nodiscard]] Spec most_lenient_spec() const;
  /// After `check`. Throws ConfigError. A child takes its step timeout and spin from `supervision`.
  [[nodiscard]] Loaded load(child::ChildOptions supervision) const;

 private:
  [[nodiscard]] std::pair<std::string_view, std::string_view> kind_and_source() const;
  [[nodiscard]] checkpoint::Source files() const;
  void check_child(std::string_view kind, std::string_view source) const;
  void refuse_flags_of_other_kinds(std::string_view kind) const;
  [[nodiscard]] std::vector<std::string> python_command() const;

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
