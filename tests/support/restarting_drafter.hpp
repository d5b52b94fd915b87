#pragma once

#include "dspark/drafter.hpp"
#include "dspark/restartable.hpp"

namespace dspark::test {

/// A drafter that restarts whenever its `incarnation` says so, and never when the worker asks.
class RestartingDrafter : public Drafter, private Restartable {
 public:
  Restartable* restartable() override { return this; }

 private:
  bool is_ready() override { return true; }
  std::string permanent_failure() override { return {}; }
  [[nodiscard]] std::uint64_t restart_count() const override { return 0; }
  [[nodiscard]] bool has_restarted() const override { return false; }
  void restart(const char* /*reason*/) override {}
};

}  // namespace dspark::test
